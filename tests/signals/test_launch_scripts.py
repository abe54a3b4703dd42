"""The shell scripts in examples/: under the real torchrun, and with stand-ins for SLURM."""

import os
import subprocess
import sys
from pathlib import Path
from signal import SIGTERM, SIGUSR1

import pytest

import safeckpt
from tests.signals.launcher import PATIENCE, heard, kill_session, until

EXAMPLES = Path(__file__).parents[2] / "examples"
SLURM = {
    "srun": 'echo $$ > task; exec "$@"',
    "scancel": 'echo "scancel $*" >> calls; kill -USR1 "$(cat task)"',
    "scontrol": 'echo "scontrol $*" >> calls',
}
REQUEUED = ["scancel --signal=USR1 42", "scontrol requeue 42"]


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(script, *arguments):
        path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = {**os.environ, "PATH": path, "SLURM_JOB_ID": "42"}
        command = [EXAMPLES / script, *arguments]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)
        )
        return started[-1]

    yield launch
    for job in started:
        kill_session(job.pid)
        job.wait()


@pytest.mark.parametrize(
    ("number", "status", "calls"),
    [
        pytest.param(SIGUSR1, 138, REQUEUED, id="out of time"),
        pytest.param(SIGUSR1, 1, REQUEUED, id="out of time under torchrun"),
        pytest.param(SIGUSR1, 0, REQUEUED[:1], id="finished just in time"),
        pytest.param(SIGTERM, 143, [], id="preempted or cancelled"),
    ],
)
def test_the_slurm_script_waits_for_the_save_and_requeues_only_when_out_of_time(
    launch, tmp_path, number, status, calls
):
    (tmp_path / "calls").touch()
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    save = f"sleep 0.2; touch saved; exit {status}"
    task = f"trap '{save}' USR1 TERM; touch ready; while :; do sleep 0.02; done"
    job = launch("slurm_requeue.sh", "sh", "-c", task)
    until((tmp_path / "ready").exists, "the task to start")

    (os.killpg if number == SIGTERM else os.kill)(job.pid, number)

    assert job.wait(PATIENCE) == status
    assert (tmp_path / "saved").exists()
    assert (tmp_path / "calls").read_text().splitlines() == calls


def test_sigusr1_to_torchrun_makes_every_rank_save_the_same_step(launch, tmp_path):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = launch(
        "torchrun_signals.sh", *rendezvous, "--nproc-per-node=2", "-m", "tests.signals.ranks"
    )
    until(lambda: len(heard(tmp_path, "ready")) == 2 or job.poll() is not None, "both ranks")

    job.send_signal(SIGUSR1)

    assert job.wait(PATIENCE) == 1  # torchrun's status after any signal
    (checkpoint,) = safeckpt.checkpoints(tmp_path / "run")
    checkpoint.verify()
    assert heard(tmp_path, "stopped") == [[checkpoint.step, 128 + SIGUSR1]] * 2
