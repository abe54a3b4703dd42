"""What slimming saves, and what notes cost: ``python -m benchmarks.history``. It needs 14 GB."""

import contextlib
import io
import tempfile
from pathlib import Path

import safeckpt
from benchmarks import workloads
from safeckpt.cli import main as command
from tests.history.support import BEST, Run
from tests.storage.test_scale import counting


def size(folder):
    return sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file())


def space(root):
    work = workloads.gpt2()
    manager = safeckpt.CheckpointManager(
        root, model=work.model, optimizer=work.optimizer, keep_full=2
    )
    last = [manager.save(step) for step in range(20)][-1]
    print(f"20 with keep_full=2, over 20 full ones: {size(root) / size(last.path) / 20:.3f}")


def operations(root):
    run = Run(root, keep_every=1, keep_full=2, **BEST)
    for step in range(1, 1001):
        with counting() as save:
            saved = run.save(step)
        saved.add_metrics({"loss": step})
        if step in (100, 1000):
            with counting() as listing, contextlib.redirect_stdout(io.StringIO()):
                command(["list", root])
            print(f"{step} checkpoints: a save {save.total()}, list {listing.total()} operations")


if __name__ == "__main__":
    for measure in (space, operations):
        with tempfile.TemporaryDirectory() as folder:
            measure(folder)
