"""Under the real torchrun. job.py has what the ranks do."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

import safeckpt
from tests.distributed.job import STOP
from tests.distributed.launcher import LOOPBACK, until
from tests.distributed.training import Run, same

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"
PATIENCE = 400


@contextlib.contextmanager
def torchrun(home, ranks, *arguments, status=0):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # Without the first, init_process_group() after a restart may find the dead ranks' addresses.
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", **os.environ, **LOOPBACK}
    agent = subprocess.Popen(
        [*command, *arguments], cwd=home, env=environment, start_new_session=True
    )
    try:
        yield agent
        assert agent.wait(PATIENCE) == status
    finally:
        agent.terminate()  # which it passes on to its ranks
        agent.wait()


def job(home, ranks, name, *options, status=0):
    return torchrun(home, ranks, *options, "-m", "tests.distributed.job", name, status=status)


def finish(launch):
    with launch:
        pass


def noted(home, name, ranks):
    return [torch.load(home / f"{name}-{ranks}-{rank}.pt") for rank in range(ranks)]


def assert_exact(home, name, kind, ranks, start):
    expected = [(start, end) for _, end in noted(home, f"whole-{kind}", ranks)]
    assert noted(home, name, ranks) == expected, name


def test_runs_resume_exactly_and_reshard_after_a_kill_and_after_a_sigterm(tmp_path):
    finish(job(tmp_path, 4, "four", "--max-restarts=1"))
    assert noted(tmp_path, "left", 4)[0] == [2]
    assert_exact(tmp_path, "restarted", "fsdp", 4, start=2)
    assert len(list(tmp_path.glob("killed/step-*"))) == 3  # the torn one is gone

    with job(tmp_path, 2, "two", status=1) as agent:  # torchrun's status after any signal
        until(lambda: agent.poll() or len(list(tmp_path.glob("waiting-*"))) == 2, "both ranks")
        agent.send_signal(signal.SIGTERM)
    assert noted(tmp_path, "status", 2) == [143, 143]
    (last,) = safeckpt.checkpoints(tmp_path / "preempted")
    assert last.step in (4, 5)
    finish(job(tmp_path, 2, "two_again"))
    assert_exact(tmp_path, "continued", "fsdp", 2, start=last.step)

    for ranks in (2, 4):
        for kind in ("ddp", "gan", "fsdp"):
            assert_exact(tmp_path, f"resumed-{kind}", kind, ranks, start=STOP)

    finish(job(tmp_path, 3, "three"))
    same(noted(tmp_path, "from-4", 2), noted(tmp_path, "shards", 4)[:2])
    shards = noted(tmp_path, "shards", 2)
    same(noted(tmp_path, "from-2", 3), [*shards, shards[0]])
    alone = Run("plain", 1)
    alone.manager(tmp_path / "shards-2").restore()
    same(alone.state(), shards[0])


def test_the_example_goes_on_in_another_layout_on_other_ranks(tmp_path, capfd):
    finish(torchrun(tmp_path, 2, EXAMPLE, "run", "--fsdp", "--epochs=1"))
    finish(torchrun(tmp_path, 1, EXAMPLE, "run", "--epochs=2"))

    lines = [line for line in capfd.readouterr().out.splitlines() if line.startswith("epoch")]
    assert [line.split(",")[0] for line in lines] == ["epoch 0: step 24", "epoch 1: step 72"]
    safeckpt.open_checkpoint(tmp_path / "run").verify()
