"""The diagnosis over made-up recordings, and the digests that real ones are made of."""

import json

import numpy as np
import pytest
import torch

from safeckpt.audit.diagnosis.verdict import diagnose
from safeckpt.audit.processes.tail import tail
from safeckpt.audit.records import Batches, Moment, Recording, Status, Tally, Value
from safeckpt.cli import audit_report as report
from safeckpt.state.digests import text_of


def rank(batches="abc", live=None, **state):
    """Steps 8, 9 and 10. Each argument has one character a step, and is named after its kind."""
    tally = Tally(root="root", scratch="root", steps=True)
    moments = [
        Moment(
            step=8 + at,
            batches={"loader": Batches([f"#{batches[at]}"])},
            state={f"a {kind}": Value(kind, texts[at]) for kind, texts in state.items()},
            live={name: Value(kind, texts[at]) for name, (kind, texts) in (live or {}).items()},
        )
        for at in range(3)
    ]
    return Recording(Status(managers=[tally], lead=0, saved_at=7), moments)


def verdict_of(*runs, **options):
    """Every run must be asked for, and no other."""
    first, *resumes = (run if isinstance(run, dict) else {0: run} for run in runs)
    verdict = diagnose(first, lambda alike: resumes.pop(0), lambda names: None, **options)
    assert not resumes
    return verdict


def test_an_exact_script_costs_one_resume():
    verdict = verdict_of(rank(tensor="123"), rank(tensor="123"))
    assert report.verdict_text(verdict).startswith("Exact: resumed from step 7")


def test_the_earliest_step_comes_first_and_within_it_the_cause():
    first = {0: rank(tensor="123", rate="123"), 1: rank(tensor="123", rate="123")}
    resume = {0: rank("abx", tensor="1xx", rate="123"), 1: rank(tensor="1xx", rate="1xx")}
    verdict = verdict_of(first, resume, resume)
    found = verdict.difference
    assert (found.step, found.rank, found.name) == (9, 1, "a rate")
    assert "Diverged at step 9 on rank 1" in report.verdict_text(verdict)
    assert "2 in the first run, x in the resume" in report.verdict_text(verdict)
    assert json.loads(report.verdict_json(verdict))["difference"]["resumed"] == "x"


def test_resumes_that_differ_from_each_other_are_nondeterministic():
    runs = [rank(tensor=texts) for texts in ("123", "1ab", "1cd", "1ef")]
    assert verdict_of(*runs).cause == "nondeterministic"


def test_resumes_that_agree_up_to_the_fault_mean_missing_state():
    runs = [rank(tensor=texts) for texts in ("123", "xab", "xcd")]
    assert verdict_of(*runs).cause == "missing-state"


def test_missing_state_behind_the_order_of_a_set_is_not_called_nondeterministic():
    runs = [rank(tensor=texts) for texts in ("123", "abc", "xyz", "xyz")]
    assert verdict_of(*runs).cause == "missing-state"


@pytest.mark.parametrize(("vary", "cause"), [(True, "hash-order"), (False, "nondeterministic")])
def test_a_set_is_blamed_only_if_its_order_could_change(vary, cause):
    runs = rank(tensor="123"), rank(tensor="xyz"), rank(tensor="123")
    assert verdict_of(*runs, hashes_vary=vary).cause == cause


def test_a_clock_in_extra_is_left_out_but_hides_nothing():
    runs = [rank(value=texts, tensor="123") for texts in ("abc", "def", "ghi")]
    verdict = verdict_of(*runs)
    assert (verdict.difference, verdict.notes) == (None, {"clock": ["a value"]})
    runs[1:] = [rank(value=texts, tensor="12x") for texts in ("def", "ghi")]
    assert verdict_of(*runs).difference.name == "a tensor"


@pytest.mark.parametrize(
    ("kind", "runs", "is_noted"),
    [
        ("count", ("789", "123", "123"), True),
        ("count", ("789", "123", "456"), False),  # a time
        ("count", ("000", "777"), False),  # the step that the run started at
        ("module", ("789", "123", "456"), True),  # an average of unseeded weights
        ("module", ("111", "222", "333"), False),  # unseeded, frozen, and of no effect
        ("scheduler", ("111", "000", "000"), True),
    ],
)
def test_an_unregistered_variable_of_no_effect_is_at_most_a_note(kind, runs, is_noted):
    verdict = verdict_of(*(rank(live={"variable": (kind, texts)}) for texts in runs))
    assert verdict.difference is None
    assert verdict.notes.get("restarts", []) == ["variable"] * is_noted


@pytest.mark.parametrize("culprit", "abcdefgh")
def test_the_variable_that_matters_is_found_in_a_few_resumes(culprit):
    def run(texts):
        return {0: rank(tensor=texts, live=dict.fromkeys("abcdefgh", ("count", texts)))}

    def put_back(names):
        tried.append(names)
        return run("x23" if culprit in names else "xyz")

    tried = []
    assert diagnose(run("123"), lambda _: run("xyz"), put_back).suspects == {culprit: "count"}
    assert len(tried) <= 5


def test_names_from_the_script_are_printed_as_text():
    runs = [rank(live={"\x1b[2J": ("count", texts)}) for texts in ("789", "123", "123")]
    text = report.verdict_text(verdict_of(*runs))
    assert "\\x1b[2J" in text
    assert "\x1b" not in text


def test_the_tail_shows_the_error_of_the_rank_that_failed_first(tmp_path):
    lines = ["[rank1]: Traceback (most recent call last):", "[rank1]: ValueError: the cause"]
    lines += ["[rank0]: Traceback (most recent call last):", *["[rank0]:   a frame"] * 50]
    lines += ["[rank0]: MismatchError: the effect", "failed (exitcode: 1)", *["a report"] * 50]
    (tmp_path / "output").write_text("\n".join(lines))
    shown = tail(tmp_path / "output").split("\n")
    assert (shown[1], shown[-1]) == (lines[1], "[rank0]: MismatchError: the effect")


def test_the_tail_shows_a_progress_bar_once(tmp_path):
    (tmp_path / "output").write_bytes(b"start\r\n1%\r2%\r3%\nKilled \xff\n")
    assert tail(tmp_path / "output") == "start\n3%\nKilled \ufffd"


class Graph:
    def __init__(self, edges):
        self.edges = edges


@pytest.mark.parametrize(
    "build",
    [
        lambda t: t,
        lambda t: t.t(),
        lambda t: t.bfloat16(),
        lambda t: t.to(torch.complex64).conj(),
        lambda t: t.to_sparse(),
        lambda t: t[-1, -1],
        lambda t: t.numpy().T,
        lambda t: np.array(t.tolist(), dtype=object),
        lambda t: {"x": [t, None], "names": set(map(str, t.flatten().tolist()))},
        lambda t: 7**9000 + int(t.sum()),
        Graph,
    ],
)
def test_digests_are_equal_just_when_the_values_are(build):
    one, other = torch.arange(6.0).view(2, 3), torch.tensor([[0.0, 1, 2], [3, 4, 6]])
    assert text_of(build(one)) == text_of(build(one.clone())) != text_of(build(other))


def test_digests_hold_no_address_and_read_no_missing_memory():
    def odd():
        return [object(), torch.empty(3, device="meta"), torch.nn.UninitializedParameter()]

    kept = odd()
    assert text_of(kept) == text_of(odd())
