"""What metadata costs one rank and the coordinator in a job too large to run here.

    python -m benchmarks.plan [--ranks 1024] [--tensors 2000]

Ranks 0 and 1 are real: two processes that save and restore DTensors of a few bytes a shard, on a
mesh of torch's fake backend. Every other rank is a copy of rank 1: the coordinator unpickles its
messages once for each, and finds a link to its table under each one's name. The network is not
simulated; the bytes that would cross it are counted.
"""

import argparse
import os
import pickle
import tempfile
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import safeckpt
from benchmarks import workloads
from benchmarks.measure import table
from safeckpt.distributed.divide import _dealt
from safeckpt.distributed.group import Group, first
from safeckpt.distributed.tiers import peers
from safeckpt.format import stored
from safeckpt.storage.root import rank_file


class Simulated(Group):
    def __init__(self, rank, size, pipe, root):
        self.rank, self.size, self.ranks = rank, size, list(range(size))
        self.pipe, self.root = pipe, root
        self.received = self.staging = 0

    def agree(self, what, work, decide):
        result = work()
        if self.rank:
            self.pipe.send(result)
            self.received += len(verdict := self.pipe.recv_bytes())
            return pickle.loads(verdict)
        report = self.pipe.recv_bytes()
        self.link_tables()
        reports = [bytearray(report) for _ in range(self.size - 1)]
        self.received += 0 if result is None else len(report) * len(reports)
        verdict = pickle.dumps(decide([result, *map(pickle.loads, reports)]))
        self.pipe.send_bytes(verdict)
        return pickle.loads(verdict)

    def everywhere(self, what, work):
        mine = []
        self.agree(what, lambda: mine.append(work()), first)
        return mine[0]

    def link_tables(self):
        started = time.process_time()
        for source in self.root.glob(f"*/{rank_file(1)}"):
            for rank in () if source.with_name(rank_file(2)).exists() else range(2, self.size):
                os.link(source, source.with_name(rank_file(rank)))
        self.staging += time.process_time() - started


def measure(group, action):
    """The time and the traffic of one call, and the memory of a second, which is traced."""
    action()
    group.received = group.staging = 0
    with mock.patch.object(stored, "parse_table", wraps=stored.parse_table) as parsed:
        started = time.process_time()
        action()
        seconds = time.process_time() - started - group.staging
    received = group.received
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [f"{seconds:.2f}", f"{peak / 1e6:.1f}", f"{received / 1e6:.2f}", parsed.call_count]


def on_rank(rank, pipes, root, options):
    dist.init_process_group("fake", rank=rank, world_size=options.ranks, store=FakeStore())
    mesh, model = init_device_mesh("cpu", (options.ranks,)), torch.nn.ParameterDict()
    for index in range(options.tensors):
        shard = DTensor.from_local(torch.rand(2, 4), mesh, [Shard(0)])
        model[f"layer_{index}_attention_weight"] = torch.nn.Parameter(shard)
    group = Simulated(rank, options.ranks, pipes[rank], root)
    with mock.patch("safeckpt.engine.checkpointer.join", return_value=group):
        ckpt = safeckpt.CheckpointManager(root, model=model)
    who = "any other rank" if rank else "the coordinator"
    rows = [
        [f"{call.__name__}, {who}", *measure(group, call)] for call in (ckpt.save, ckpt.restore)
    ]
    if rank:
        group.pipe.send(rows)
        return
    rows = [row for pair in zip(rows, group.pipe.recv(), strict=True) for row in pair]
    header = ["", "CPU seconds", "peak Python MB", "MB received", "ranks' tables parsed"]
    table(f"Metadata of {options.tensors:,} tensors on {options.ranks:,} ranks", header, rows)
    directory = Path(safeckpt.open_checkpoint(root).path)
    manifest, own = ((directory / name).stat().st_size for name in ("manifest.json", rank_file(1)))
    print(f"\nThe manifest has {manifest / 1e3:.0f} kB, and each rank's table {own / 1e3:.0f} kB.")


def replicas(ranks):
    """For GPT-2 with AdamW under DDP, from the code that deals tensors and connects ranks."""
    with torch.device("meta"), mock.patch.object(workloads, "DEVICE", "meta"):
        sizes = [each.nbytes for each in workloads._transformer(768).parameters()]
    payloads = [
        SimpleNamespace(name=f"{k}/{at}", size=n) for k in "wmv" for at, n in enumerate(sizes)
    ]
    rows = []
    for size in (8, 64, ranks):
        shares = [_dealt(payloads, rank, range(size)) for rank in range(size)]
        files = sum(len({each.name[0] == "w" for each in share}) for share in shares)
        rows.append(
            [size, sum(map(bool, shares)), files, 2 * max(peers(r, size) for r in range(size))]
        )
    header = [
        "ranks",
        "that write",
        "groups of files that each restores from",
        "most sockets of a rank",
    ]
    table("Replicas", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--tensors", type=int, default=2000)
    options = parser.parse_args()
    replicas(options.ranks)
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        pipes = torch.multiprocessing.Pipe()
        torch.multiprocessing.spawn(on_rank, (pipes, Path(directory), options), 2)


if __name__ == "__main__":
    main()
