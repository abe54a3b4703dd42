"""Whether each framework resumes exactly, and what safeckpt costs it. Each job is a new process."""

import itertools
import multiprocessing
import os
import shutil
import signal
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.frameworks.runs import FRAMEWORKS, Job, run
from benchmarks.measure import spread, table

ROUNDS = 7


def in_a_process(name, job, after=0):
    """Its result, or None; and its exit status."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work():
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1), os.dup2(nowhere.fileno(), 2)
        sender.send(run(name, job, after))

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else None, process.exitcode


def is_exact(name, job, signal_number, after):
    whole, _ = in_a_process(name, replace(job, folder=job.folder / "whole"))
    job = replace(job, folder=job.folder / "broken")
    _, status = in_a_process(name, replace(job, stop_with=signal_number), after)
    resumed, _ = in_a_process(name, job)
    return resumed is not None and resumed[0] == whole[0] and len(resumed[1]) < len(
        whole[1]
    ), status


def exactness(scratch):
    rows = []
    for name, is_safe in itertools.product(FRAMEWORKS, (False, True)):
        counts = []
        for batches in (12, 8):  # an epoch has 8
            grid = itertools.product((False, True), (0, 2), (1, 2))
            jobs = (Job(scratch(), is_safe, *case, save_at=batches // case[2]) for case in grid)
            counts.append(sum(is_exact(name, j, signal.SIGKILL, j.save_at)[0] for j in jobs))
        saved, status = is_exact(name, Job(scratch(), is_safe, augment=True), signal.SIGTERM, 11)
        label = f"{name}, {'safeckpt' if is_safe else 'stock'}"
        rows.append([label, *counts, f"{'exact' if saved else 'no save'}, status {status}"])
    table("Exact resumes, of 8", ["", "in mid-epoch", "at an epoch's end", "SIGTERM"], rows)


def cost(scratch):
    def gaps(name, **options):
        """For stock and for safeckpt, the times from each batch to the next."""
        order = [False, True] if next(turns) % 2 else [True, False]
        found = {safe: in_a_process(name, Job(scratch(), safe, **options))[0] for safe in order}
        for each in scratch().parent.iterdir():
            shutil.rmtree(each)
        return [np.diff(found[safe][1]) for safe in (False, True)]

    def save(times):  # a later one, since the first also warms up
        return max(times[4:7]) - statistics.median(times)

    rows, turns = [], itertools.count()
    for name in FRAMEWORKS:
        steps = [gaps(name, width=1536, batch=64, samples=1024) for _ in range(ROUNDS)]
        saves = [gaps(name, width=4096, samples=16, save_at=3) for _ in range(ROUNDS)]
        ratios = [
            [sum(ours) / sum(stock) for stock, ours in steps],
            [save(b) / save(a) for a, b in saves],
        ]
        rows.append([name, f"{statistics.median(steps[0][0]) * 1000:.0f}", *map(spread, ratios)])
    table("Over stock", ["", "ms a step", "training [1.02]", "a save of 200 MB [1]"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)  # a fork hangs once OpenMP has started threads
    with tempfile.TemporaryDirectory() as warm:  # so that no fork imports what they import late
        for framework in FRAMEWORKS:
            run(framework, Job(Path(warm, framework), True))
    for part in (exactness, cost):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
                part(lambda: Path(tempfile.mkdtemp(dir=home)))
