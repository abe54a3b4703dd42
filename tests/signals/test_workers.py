"""Loader workers outlive a signal to the whole group, and nothing else."""

import os
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU

import pytest

import safeckpt
from tests.signals import jobs
from tests.signals.launcher import living, until

# One worker where each has to import torch.
SPAWN = {"multiprocessing_context": "spawn", "num_workers": 1}
FORKSERVER = {"multiprocessing_context": "forkserver", "num_workers": 1}
FORK = {"multiprocessing_context": "fork"}
EARLY = {"early": True, "persistent_workers": True}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"kind": "safeckpt", **FORK}, id="fork"),
        pytest.param({"kind": "safeckpt", **SPAWN}, id="spawn"),
        pytest.param({"kind": "safeckpt", **FORKSERVER}, id="forkserver"),
        pytest.param({"kind": "safeckpt", **FORK, **EARLY}, id="fork, before the block"),
        pytest.param({"kind": "safeckpt", **SPAWN, **EARLY}, id="spawn, before the block"),
        pytest.param(
            {"kind": "safeckpt", **FORK, **EARLY, "knows_sender": False}, id="as on macOS"
        ),
        pytest.param({"kind": "torch", **FORK}, id="plain torch"),
        pytest.param({"kind": "torchdata", **FORK}, id="torchdata"),
        pytest.param({"kind": "torch", **FORK, "persistent_workers": True}, id="plain, persistent"),
    ],
)
def test_workers_outlive_repeated_signals_to_the_group(start, tmp_path, options):
    job = start(jobs.read_through_signals, **options)
    job.signal_at("starting", SIGTERM)
    job.signal_at("reading", SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGTERM)

    assert (job.finish(), job.output) == (143, "")
    assert job.said("read") == [[16, False, True]]  # all of it, by workers, with the flag set
    assert [one.step for one in safeckpt.checkpoints(tmp_path / "run")] == [1]


@pytest.mark.parametrize("kind", ["safeckpt", "torch"])
def test_workers_outlive_a_signal_of_the_users_choice(start, kind):
    job = start(jobs.read_through_signals, kind=kind, signals=["XCPU"], **FORK)
    job.signal_at("starting")
    job.signal_at("reading", SIGXCPU)
    assert (job.finish(), job.output) == (128 + SIGXCPU, "")


@pytest.mark.parametrize(
    ("kind", "loading"),
    [("safeckpt", FORK), ("safeckpt", FORKSERVER), ("torch", FORK)],
    ids=["fork", "forkserver", "plain torch"],
)
def test_even_a_stuck_worker_goes_when_its_parent_is_killed(start, kind, loading):
    job = start(jobs.hold_workers, kind=kind, stick_at=2, **loading)
    job.wait_for("stuck")
    assert set(job.wait_for("holding")) < living(job.pid)
    os.kill(job.pid, SIGKILL)
    assert job.finish() == -SIGKILL


@pytest.mark.parametrize("kind", ["safeckpt", "torch"])
def test_even_a_stuck_worker_goes_when_its_parent_closes_it(start, kind):
    job = start(jobs.hold_workers, kind=kind, stick_at=2, **FORK)
    job.wait_for("stuck")
    assert set(job.wait_for("holding")) < living(job.pid)
    job.release("holding")
    job.wait_for("dropped")
    until(lambda: living(job.pid) == {job.pid}, "the workers to end")
    job.release("dropped")
    assert (job.finish(), job.output) == (0, "")


@pytest.mark.parametrize(("block", "number"), [("never", SIGTERM), ("after", SIGUSR1)])
def test_outside_a_block_a_worker_dies_of_a_signal_as_in_torch(start, block, number):
    job = start(jobs.hold_workers, block=block, **FORK)
    worker = job.wait_for("holding")[0]
    os.kill(worker, number)
    assert job.finish() == 1
    assert f"DataLoader worker (pid {worker}) is killed by signal" in job.output


def test_without_a_block_ctrl_c_ends_the_job_as_in_torch(start):
    job = start(jobs.hold_workers, block="never", **FORK)
    job.wait_for("holding")
    os.killpg(job.pid, SIGINT)
    assert job.finish() == -SIGINT
    assert job.output.rstrip().endswith("KeyboardInterrupt")


def test_a_workers_own_sigterm_handler_runs_when_its_parent_closes_it(start):
    job = start(jobs.exit_with_workers_that_clean_up)
    assert (job.finish(), job.output) == (0, "")
    assert sorted(job.said("cleaned up")) == [0, 1]


@pytest.mark.parametrize(("method", "children"), [("fork", 4), ("forkserver", 3)])
def test_the_users_other_children_stay_killable(start, method, children):
    job = start(jobs.terminate_own_children, method=method)
    assert (job.finish(), job.output) == (0, "")
    assert job.said("status") == [-SIGTERM] * children
    assert job.said("mask") == [[]]
