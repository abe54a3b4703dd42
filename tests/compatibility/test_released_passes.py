"""A pass that 0.1.0 saved finishes under its rules, and a correction begins with the next."""

import json
import warnings
from pathlib import Path

import pytest

import safeckpt
from tests.compatibility import passes

STORED = Path(__file__).parent / "v1" / "passes"
BATCHES = json.loads((STORED / "batches.json").read_text())
NOT_WRONG = ["rewinding-batch-sampler"]  # in the pass that was saved


def resume(build, state):
    """The batches, the warnings, and the state after one more batch."""
    loader, later = build(), build()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", safeckpt.CheckpointWarning)
        loader.load_state_dict(state)
        batches = passes.read(loader)
        said = [str(each.message) for each in caught if "safeckpt" in str(each.message)]
        later.load_state_dict(state)
        for _ in later.epochs(passes.EPOCHS):
            for _ in later:
                return batches, said, later.state_dict()
    raise AssertionError("no batch was left")


def stored(name):
    return safeckpt.load(STORED / f"{name}.safetensors")


@pytest.mark.parametrize("name", passes.UNCHANGED)
def test_a_run_whose_order_was_right_finishes_with_its_own_batches(name):
    batches, said, _ = resume(passes.UNCHANGED[name], stored(name))
    _, saved_in, last = BATCHES[name]["unbroken"]
    assert (batches, said) == ([saved_in[passes.SAVED_AT[1] :], last], [])


@pytest.mark.slow
@pytest.mark.parametrize("name", passes.CORRECTED)
def test_a_pass_under_a_corrected_rule_finishes_as_it_began(name):
    build = passes.CORRECTED[name]
    (rest, _), said, later = resume(build, stored(name))
    assert rest == BATCHES[name]["resumed"][0]
    assert len(said) == (name not in NOT_WRONG)
    assert all("0.1.0 saved this pass" in text for text in said)
    if "rewinding" not in name:  # whose order, under the old rules, moved with each resume
        assert resume(build, later)[0][0] == rest[1:]


@pytest.mark.slow
def test_the_next_pass_is_right():
    def last(name):
        batches = resume(passes.CORRECTED[name], stored(name))[0][-1]
        return [index for batch in batches for index in batch]

    assert sorted(last("rewinding-stream")) == list(range(8))
    assert sorted(last("shard-0") + last("shard-1")) == list(range(16))
    first_order = [index for batch in BATCHES["counting-worker"]["unbroken"][0] for index in batch]
    assert last("counting-worker") != first_order


def test_a_state_is_of_version_1_unless_it_holds_something_new():
    def version(build):
        states = []
        passes.read(build(), states.append)
        return states[0]["version"]

    assert [version(passes.UNCHANGED[name]) for name in ("in-place", "weighted")] == [1, 1]
    assert [version(passes.CORRECTED[name]) for name in ("queue", "counting-stream")] == [2, 2]
