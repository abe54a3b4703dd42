"""Readers, pins and scores against retention."""

import contextlib
import itertools
import json
import subprocess
import sys
import time

import pytest
import torch

import safeckpt
from safeckpt.format import notes
from safeckpt.storage.local import LocalStore
from tests.history.support import BEST, Run, found, shapes
from tests.storage.jobs import litter
from tests.storage.places import S3, on

OPERATIONS = (
    "names",
    "size",
    "open",
    "write",
    "publish",
    "duplicate",
    "remove",
    "remove_directory",
)


@contextlib.contextmanager
def interrupting(number, action):
    """Does the action before that operation of the block. Gives a list that then has its result."""
    count, outcome = itertools.count(), []

    def watched(operation):
        def call(*arguments):
            if next(count) == number:
                outcome.append(action())
            return operation(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "threads", 1)
        patch.setattr(notes, "PATIENCE", 0)
        for name in OPERATIONS:
            patch.setattr(LocalStore, name, watched(getattr(LocalStore, name)))
        yield outcome


def succeeds(action):
    with contextlib.suppress(safeckpt.CheckpointNotFoundError):
        action()
        return True
    return False


@pytest.mark.parametrize("inside", ["retention", "note"])
@pytest.mark.parametrize("rule", ["keep_last", "keep_full", "prune"])
@pytest.mark.parametrize("kind", ["pin", "score"])
def test_a_note_raises_or_holds_whenever_it_comes(tmp_path, cli, monkeypatch, inside, rule, kind):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    seen = set()
    for number in itertools.count():
        root = tmp_path / str(number)
        rules = {"keep_last": {}, "keep_full": {"keep_full": 1}, "prune": {}}[rule]
        run = Run(root, **BEST, **rules, keep_every=None if rule == "keep_last" else 1)
        first = run.save(1, loss=5)
        if rule == "prune":
            run.save(2, loss=1)

        def retention(root=root, run=run):
            return (
                cli("prune", root, "--keep-best", 1, "--yes")
                if rule == "prune"
                else run.save(2, loss=1)
            )

        def note(first=first):
            return succeeds(first.pin if kind == "pin" else lambda: first.add_metrics({"loss": 0}))

        with interrupting(number, note if inside == "retention" else retention) as outcome:
            result = (retention if inside == "retention" else note)()
        if not outcome:
            break
        seen.add(took := outcome[0] if inside == "retention" else result)
        if took and kind == "pin":
            assert shapes(root) == "1 2" and found(root)[1].pinned, number
        elif took:
            assert found(root)[1].metrics == {"loss": 0}, number
        assert all((each / "manifest.json").exists() for each in root.glob("step-*")), number
        assert not list(root.glob("*/.*")), number
    assert True in seen and (False in seen or (rule, kind) == ("keep_full", "score"))


READERS = {
    "load_weights": lambda run, first: safeckpt.load_weights(
        torch.nn.Linear(30, 20), first, strict=False
    ),
    "load": lambda run, first: first.load("model"),
    "average": lambda run, first: safeckpt.average([first, first]),
}


@pytest.mark.parametrize("rule", ["keep_last", "keep_full"])
@pytest.mark.parametrize("reader", READERS)
def test_a_checkpoint_that_goes_while_it_is_read_is_never_called_corrupt(tmp_path, rule, reader):
    for number in itertools.count():
        run = Run(tmp_path / str(number), **{rule: 1})
        first = run.save(1)
        with interrupting(number, lambda: run.save(2)) as outcome:  # noqa: B023
            was_read = succeeds(lambda: READERS[reader](run, first))  # noqa: B023
        assert was_read or rule == "keep_last"
        if not outcome:
            break
    assert number > 4


def test_nor_is_one_that_goes_while_it_is_restored(tmp_path):
    run, other = Run(tmp_path / "a", keep_last=1), Run(tmp_path / "b")
    first, opener = run.save(1), LocalStore.open
    with pytest.MonkeyPatch.context() as patch:

        def overtaken(store, path):
            if path.endswith(".safetensors"):
                patch.undo()
                run.save(2)
            return opener(store, path)

        patch.setattr(LocalStore, "open", overtaken)
        with pytest.raises(safeckpt.CheckpointNotFoundError, match="deleted"):
            other.manager.restore(first)


EVALUATOR = """
import json, os, sys, safeckpt
root, options, stop = json.loads(sys.argv[1])
while not os.path.exists(stop):
    for each in safeckpt.checkpoints(root, storage_options=options):
        try:
            if "loss" not in each.metrics:
                each.add_metrics({"loss": each.step * 7 % 23})
                print(each.step, flush=True)
        except safeckpt.CheckpointNotFoundError:
            pass
"""


@on("disk", *S3[-1:])
def test_an_evaluator_in_another_process_loses_no_score_and_leaves_nothing(place, tmp_path):
    run = Run.at(place, keep_last=2, keep_full=1, **{**BEST, "keep_best": 3})
    run.save(1)
    arguments = json.dumps([place.url(), place.options, str(tmp_path / "stop")])
    with subprocess.Popen(
        [sys.executable, "-c", EVALUATOR, arguments], stdout=subprocess.PIPE
    ) as other:
        try:
            scored = [int(other.stdout.readline())]
            for step in range(2, 23):
                run.save(step)
                time.sleep(step % 3 * 0.01)
        finally:
            (tmp_path / "stop").touch()
        scored += map(int, other.stdout)
    assert other.returncode == 0 and len(scored) > 3
    run.save(23), run.save(24)
    left = found(place.url(), place.options)
    assert set(sorted(scored, key=lambda step: step * 7 % 23)[:3]) <= set(left)
    assert all(left[step].metrics == {"loss": step * 7 % 23} for step in left.keys() & scored)
    assert litter(place) == []
