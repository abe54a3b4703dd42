"""The audit's verdicts beside real kills at every save: ``python -m benchmarks.audit``."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import safeckpt
from benchmarks.measure import table
from safeckpt.audit.runs import audit
from tests.audit.scripts import loops


class Kill(safeckpt.Callback):
    def __init__(self, at):
        self._left = at

    def on_save(self, manager, checkpoint):
        self._left -= 1
        if not self._left:
            os.kill(os.getpid(), signal.SIGKILL)


def job(name, root, kill_at=0):
    """In a process of its own. None if it was killed."""

    def work():
        warnings.simplefilter("ignore")
        loops.CALLBACKS.append(Kill(kill_at))
        result.put(loops.train(name, root))

    context = multiprocessing.get_context("fork")
    result, process = context.SimpleQueue(), context.Process(target=work)
    process.start(), process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return None if process.exitcode else result.get()


def row(name):
    torch.optim.SGD([torch.zeros(1)])  # so that no fork has to import what this does
    with tempfile.TemporaryDirectory() as folder:
        whole, exact = job(name, Path(folder, "whole")), []
        for at in itertools.count(1):
            if job(name, root := Path(folder, str(at)), at):
                break
            exact.append(job(name, root) == whole)
        verdict = audit([sys.executable, loops.__file__, name, str(root)], None, 99, lambda _: None)
    cause, suspect = loops.FAULTS.get(name, (None, ""))
    is_named = verdict.cause == cause and suspect in next(iter(verdict.suspects), "")
    agrees = all(exact) == (verdict.difference is None)
    found = f"{verdict.cause}: {', '.join(verdict.suspects)}" if verdict.cause else "exact"
    return [name, f"{sum(exact)} of {len(exact)}", found, "yes" if agrees and is_named else "NO"]


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        rows = list(pool.map(row, sys.argv[1:] or [*loops.FAULTS, *loops.SOUND]))
    table("The audit", ["loop", "exact after a kill", "the audit", "agrees"], rows)
