"""Real kills, and resumes in new processes."""

import functools

import pytest

import safeckpt
from tests.integrations.support import KILLED, PREEMPTED, flip_a_bit


@pytest.fixture
def train(job):
    return functools.partial(job, "training.train")


def assert_ends_like(resumed, whole, start):
    assert (resumed.outcome, resumed.seen) == (whole.outcome, whole.seen[start:])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 2, "accumulation": 3},
        {"stream": True, "accumulation": 2},
        {"stream": True, "accumulation": 3, "dispatch_batches": False},
        {"use_seedable_sampler": True, "precision": "bf16"},
    ],
    ids=str,
)
def test_a_run_killed_in_mid_epoch_and_at_its_end_ends_like_one_that_was_not(
    train, tmp_path, options
):
    for seed, step in enumerate([2, 6, 7, 11]):
        train(tmp_path / "run", seed=seed, fault=(step,), status=KILLED, **options)
    resumed = train(tmp_path / "run", seed=9, **options)
    assert_ends_like(resumed, train(tmp_path / "whole", **options), 11)
    if not options:  # after the fingerprint, it reads no skipped batch
        assert resumed.read[4:] == [index for batch in resumed.seen for index in batch]


def test_sigterm_a_kill_in_a_save_and_a_flipped_bit(train, tmp_path):
    train(tmp_path / "run", fault=(4, "SIGTERM"), status=PREEMPTED)
    train(tmp_path / "run", seed=1, fault=(10, "fsync"), status=KILLED)
    flip_a_bit(safeckpt.open_checkpoint(tmp_path / "run").path)
    resumed = train(tmp_path / "run", seed=2, warns="step-000000010")
    assert_ends_like(resumed, train(tmp_path / "whole"), 9)


@pytest.mark.parametrize("stream", [False, True])
def test_two_ranks_resume_exactly_and_see_each_sample_once(train, tmp_path, stream):
    options = {"ranks": 2, "stream": stream, "accumulation": 3}
    whole = train(tmp_path / "whole", **options)
    train(tmp_path / "run", fault=(1, "SIGTERM", 1), status=PREEMPTED, **options)
    train(tmp_path / "run", seed=2, fault=(10,), status=KILLED, **options)
    for resumed, before in zip(train(tmp_path / "run", seed=4, **options), whole, strict=True):
        assert_ends_like(resumed, before, 10)
    assert sorted(index for batch in whole[0].seen[:4] for index in batch) == list(range(28))


def test_a_loader_that_accelerate_prepared_is_refused_with_the_fix(job, tmp_path):
    job("training.register_its_own_loader", tmp_path)


def test_a_crash_loses_one_accumulation_and_every_prepared_loader_goes_on(job, tmp_path):
    run = functools.partial(job, "training.evaluate_and_crash")
    run(tmp_path / "run", 10)
    assert run(tmp_path / "run") == (9, run(tmp_path / "whole")[1])


def test_a_prepared_loader_brings_its_accelerator_and_that_every_model(job, tmp_path):
    job("training.distil", tmp_path / "run", 1, status=PREEMPTED)
    assert job("training.distil", tmp_path / "run") == job("training.distil", tmp_path / "whole")
    assert len(safeckpt.open_checkpoint(tmp_path / "run").load("accelerator")["members"]) == 1


def test_an_accelerator_or_a_model_that_is_left_out_is_warned_of(job, tmp_path):
    job("training.leave_things_out", tmp_path)


def test_a_step_at_every_batch_is_warned_of_if_the_ranks_may_get_unequally_many(job, tmp_path):
    job("training.step_on_uneven_batches", tmp_path, ranks=2)
