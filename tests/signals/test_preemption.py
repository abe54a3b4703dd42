"""Real jobs, with loader workers, under real signals to their whole process group."""

import contextlib
import os
import random
import time
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2

import pytest

import safeckpt
from tests.signals import jobs

both_ways = pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])


@pytest.fixture(scope="module")
def calm_weights(launcher, tmp_path_factory):
    """The digest of the weights of a job that was never stopped."""
    job = launcher.start(tmp_path_factory.mktemp("calm") / "job", jobs.train, {})
    assert job.finish() == 0, job.output
    return job.wait_for("weights")


@pytest.fixture
def saved(tmp_path):
    """The steps of the checkpoints in the jobs' root, each verified."""

    def steps(root="run"):
        found = safeckpt.checkpoints(tmp_path / root)
        for checkpoint in found:
            checkpoint.verify()
        return [checkpoint.step for checkpoint in found]

    return steps


@pytest.mark.parametrize("number", [SIGTERM, SIGHUP, SIGUSR1, SIGUSR2], ids=lambda n: n.name)
def test_a_signal_lets_the_step_end_then_saves_and_exits_quietly(start, saved, number):
    job = start(jobs.train, pause_at=3)
    job.signal_at("mid-step", number)
    assert (job.finish(), job.output) == (128 + number, "")
    assert (job.said("step"), saved()) == ([1, 2, 3], [3])


@both_ways
def test_a_job_preempted_three_times_repeats_no_step_and_ends_with_the_same_bits(
    start, calm_weights, background
):
    options = {"background": background, "save_every": 2, "keep_last": 1}
    options["loading"] = {"persistent_workers": True}
    steps = []
    # In mid-epoch, on an epoch's last batch, and on the first step of the next start.
    for seed, pause_at in enumerate([5, 2 * jobs.BATCHES, 2 * jobs.BATCHES + 1]):
        job = start(jobs.train, pause_at=pause_at, seed=seed, **options)
        job.signal_at("mid-step", SIGTERM, SIGTERM)
        assert (job.finish(), job.output) == (143, "")
        steps += job.said("step")
    job = start(jobs.train, seed=3, **options)
    assert (job.finish(), job.output) == (0, "")

    assert steps + job.said("step") == list(range(1, jobs.EPOCHS * jobs.BATCHES + 1))
    assert job.wait_for("weights") == calm_weights


@both_ways
def test_storms_of_signals_at_random_moments_repeat_no_step(start, calm_weights, background):
    moments, steps = random.Random(0), []
    while True:  # each start takes a step, unless the run is finished
        job = start(jobs.train, seed=len(steps), background=background, save_every=3, keep_last=1)
        job.wait_for("restored")
        time.sleep(moments.uniform(0, 0.15))
        while not job.has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, SIGTERM)
            time.sleep(0.002)
        # One that lands after the handlers are put back kills, but the save is durable by then.
        assert job.finish() in (0, 143, -SIGTERM), job.output
        if not job.said("step") or job.said("weights"):
            break
        steps += job.said("step")
    steps += job.said("step")
    job = start(jobs.train)
    assert job.finish() == 0, job.output

    assert steps + job.said("step") == list(range(1, jobs.EPOCHS * jobs.BATCHES + 1))
    assert job.wait_for("weights") == calm_weights


@both_ways
def test_more_signals_during_the_save_change_nothing(start, saved, background):
    job = start(jobs.train, pause_at=3, gated=True, background=background)
    job.signal_at("mid-step", SIGUSR1)
    job.signal_at("saving", SIGTERM, SIGHUP, SIGTERM)
    assert (job.finish(), job.output, saved()) == (128 + SIGUSR1, "", [3])


@both_ways
def test_a_signal_during_a_scheduled_save_loses_no_step(start, saved, background):
    job = start(jobs.train, pause_at=4, gated=True, save_every=4, background=background)
    job.signal_at("mid-step")
    job.signal_at("saving", SIGTERM)
    assert (job.finish(), job.output) == (143, "")
    assert saved()[-1] == job.said("step")[-1] <= 5


def test_more_signals_after_the_save_change_nothing(start, saved):
    job = start(jobs.slow_to_exit)
    for moment in "mid-step", "unwinding", "exiting":
        job.signal_at(moment, SIGTERM)
    assert (job.finish(), job.output, saved()) == (143, "", [1])
    assert job.said("readers") == [2]


def test_ctrl_c_saves_and_then_interrupts(start, saved):
    job = start(jobs.train, pause_at=3)
    job.signal_at("mid-step", SIGINT)
    assert (job.finish(), saved()) == (-SIGINT, [3])
    assert job.output.count("Traceback") == 1
    assert job.output.rstrip().endswith("KeyboardInterrupt")


def test_a_second_ctrl_c_stops_the_save_and_harms_no_checkpoint(start, saved):
    job = start(jobs.train, pause_at=3, gated=True, save_every=2, keep_last=1)
    job.signal_at("mid-step", SIGINT)
    job.wait_for("saving")
    os.killpg(job.pid, SIGINT)  # and the save is never released
    assert (job.finish(), saved()) == (-SIGINT, [2])


@pytest.mark.parametrize(("own_status", "status"), [(None, 143), (7, 7)])
def test_an_earlier_handler_runs_after_the_save_and_is_put_back(start, own_status, status):
    job = start(jobs.with_own_handler, status=own_status)
    job.signal_at("mid-step", SIGTERM)
    assert (job.finish(), job.output) == (status, "")
    assert (job.said("handler saw"), job.said("put back")) == ([[1]], [True])


@both_ways
def test_a_signal_after_the_last_step_is_honoured_at_the_end_of_the_block(start, saved, background):
    job = start(jobs.after_the_last_step, then="nothing", background=background)
    job.signal_at("validating", SIGTERM)
    assert (job.finish(), job.output, saved()) == (143, "", [1])
    assert not job.said("left the block")


@pytest.mark.parametrize("call", ["save", "async_save"])
def test_an_explicit_save_keeps_its_metrics_and_then_stops(start, tmp_path, call):
    job = start(jobs.after_the_last_step, then=call)
    job.signal_at("validating", SIGTERM)
    assert (job.finish(), job.output) == (143, "")
    assert safeckpt.open_checkpoint(tmp_path / "run").metrics == {"loss": 0.5}
    assert not job.said("went on")


def test_an_error_after_a_signal_is_not_hidden_and_saves_nothing(start, saved):
    job = start(jobs.after_the_last_step, then="fail")
    job.signal_at("validating", SIGTERM)
    assert (job.finish(), saved()) == (1, [])
    assert job.output.rstrip().endswith("ZeroDivisionError")


def test_an_outer_manager_still_saves_after_an_inner_block_has_ended(start, saved):
    job = start(jobs.nested)
    job.signal_at("between", SIGTERM)
    assert (job.finish(), job.output, saved("outer")) == (143, "", [1])


def test_with_signals_off_sigterm_kills_as_usual(start, saved):
    job = start(jobs.train, pause_at=3, signals=None)
    job.signal_at("mid-step", SIGTERM)
    assert (job.finish(), saved()) == (-SIGTERM, [])


def test_after_the_block_sigterm_kills_as_usual(start):
    job = start(jobs.outside_the_block)
    job.signal_at("outside", SIGTERM)
    assert job.finish() == -SIGTERM
