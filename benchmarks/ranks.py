"""FSDP2 on four ranks beside torch.distributed.checkpoint (DCP), and what step() costs there.

    python -m benchmarks.ranks [--rounds 5] [--width 768] [--dir /dev/shm]

The exit status is 1 if a median misses its target.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safeckpt
from benchmarks import workloads
from benchmarks.measure import Contender, race, ratios, spread, table

RANKS = 4
STEP_SECONDS, STEPS = 0.05, 40


def together(run, after=lambda: None):
    """A contender that has finished when the last rank has."""
    return Contender(lambda: (run(), dist.barrier()), lambda: (after(), dist.barrier()))


def sharded(width):
    mesh, model = init_device_mesh("cpu", (RANKS,)), torch.nn.Module()
    model.layers = workloads._transformer(width).cpu()
    return workloads._trained(fully_shard(model, mesh=mesh))


def checkpoints(home, width, rounds):
    warnings.filterwarnings("ignore", ".* has lost its latest checkpoint")  # to clear()
    job = sharded(width)
    ckpt = safeckpt.CheckpointManager(home / "ours", model=job.model, optimizer=job.optimizer)

    def state():
        return dict(zip(("model", "optim"), get_state_dict(job.model, job.optimizer), strict=True))

    def dcp_save():
        dcp.save(state(), checkpoint_id=home / "dcp")

    def dcp_load():
        dcp.load(loaded := state(), checkpoint_id=home / "dcp")
        parts = {f"{key}_state_dict": value for key, value in loaded.items()}
        set_state_dict(job.model, job.optimizer, **parts)

    def clear():
        if dist.get_rank() == 0:
            for directory in [*home.glob("ours/step-*"), *home.glob("dcp")]:
                shutil.rmtree(directory)

    saves = race({"ours": together(ckpt.save, clear), "dcp": together(dcp_save, clear)}, rounds)
    size = ckpt.save()._summary.size
    dcp_save()
    loads = race({"ours": together(ckpt.restore), "dcp": together(dcp_load)}, rounds)
    ckpt.close()
    return size, {"save": saves, "restore": loads}


def stepping(home, rounds):
    """A step sleeps, as a host does while its accelerator works, and ends in an all-reduce."""
    inside, gradient = [], torch.zeros(256)

    def loop(step):
        spent = 0
        for _ in range(STEPS):
            time.sleep(STEP_SECONDS)
            dist.all_reduce(gradient)
            start = time.perf_counter()
            step()
            spent += time.perf_counter() - start
        return spent / STEPS

    with safeckpt.CheckpointManager(home / "steps", save_every="1h") as ckpt:
        ours = together(lambda: inside.append(loop(ckpt.step)))
        loops = race({"with": ours, "without": together(lambda: loop(int))}, rounds)
    return inside[1:], [100 * (each - 1) for each in ratios(*loops.values())]


def on_rank(rank, home, options):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "DTensor random operators")
    dist.init_process_group("gloo", (home / "store").as_uri(), rank=rank, world_size=RANKS)
    size, races = checkpoints(home, options.width, options.rounds)
    inside, added = stepping(home, options.rounds)
    dist.destroy_process_group()
    if rank:
        return
    rows = [
        [what, *(spread(each.seconds) for each in pair.values()), spread(ratios(*pair.values()))]
        for what, pair in races.items()
    ]
    title = f"FSDP2 on {RANKS} ranks, {size / 1e9:.2f} GB"
    table(title, ["", "safeckpt, seconds", "DCP, seconds", "safeckpt over DCP (target: 1)"], rows)
    row = [spread([1e6 * each for each in inside]), spread(added)]
    header = ["µs in step()", "% added to the loop (target: 1)"]
    table(f"step() on {RANKS} ranks, in steps of {1000 * STEP_SECONDS:.0f} ms", header, [row])
    figures = [added, *(ratios(*pair.values()) for pair in races.values())]
    if max(map(statistics.median, figures)) > 1:
        (home / "missed").touch()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--width", type=int, default=768, help="768 is GPT-2 small")
    parser.add_argument("--dir", default=".", help="where the checkpoints go")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="bench-") as directory:
        home = Path(directory).resolve()
        torch.multiprocessing.spawn(on_rank, (home, options), RANKS)
        return int((home / "missed").exists())


if __name__ == "__main__":
    sys.exit(main())
