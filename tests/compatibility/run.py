"""The runs that the stored checkpoints come from. Their arithmetic is exact on any machine.

``python -m tests.compatibility.run DIRECTORY`` wrote the checkpoints of format version 1, and
under ``torchrun --nproc-per-node 2`` its sharded one. Those that are here are never written again.
"""

import collections
import datetime as dt
import os
import random
import sys
from argparse import Namespace
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

import safeckpt

STOP = 7


def values():
    tied = torch.arange(4.0)
    return {
        "plain": [None, True, 1, 2**70, 0.5, float("inf"), 1j, "é", "\ud800", b"b", b"x" * 5000],
        "containers": [(1,), {2}, frozenset([3]), {4: 5}, collections.deque([6], 2), range(7)],
        "mappings": [collections.Counter(a=1), collections.defaultdict(list), Namespace(a=1)],
        "others": [SimpleNamespace(a=1), slice(2), bytearray(b"a"), PurePosixPath("a/b")],
        "times": [dt.datetime(2020, 1, 2, tzinfo=dt.timezone.utc), dt.date.min, dt.timedelta(1)],
        "numpy": [np.arange(6).reshape(2, 3).T, np.float32(1), np.array(["a"]), np.dtype("i2")],
        "torch": [torch.Size([1]), torch.device("cpu"), torch.int8],
        "tensors": [tied, tied, tied.view(2, 2).T, tied.bfloat16(), tied.to(torch.complex128)],
        "parameter": torch.nn.Parameter(torch.ones(1)),
        "state_dict": torch.nn.BatchNorm1d(1).state_dict(),
    }


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + random.getrandbits(2) + np.random.randint(4) + torch.randint(4, ())


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (index + random.getrandbits(2) for index in range(10))


class Tally:
    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def linear():
    model = torch.nn.Linear(2, 3)
    model.load_state_dict({"weight": torch.arange(6.0).view(3, 2), "bias": torch.zeros(3)})
    return model


def train(root, stop=None):
    """Three epochs with accumulation, or a save at ``stop``. Returns what the run ends with."""
    model, tally, offset = linear(), Tally(), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), offset], lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], gamma=0.5)
    loader = safeckpt.DataLoader(Noisy(), batch_size=2, shuffle=True)
    stream, generator = safeckpt.DataLoader(Stream(), batch_size=2), torch.Generator()
    manager = safeckpt.CheckpointManager(
        root,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        scaler=torch.amp.GradScaler("cpu"),
        loader=loader,
        objects={"stream": stream, "more": {"tally": tally, "n": 1}, "generator": generator},
        config={"lr": 1},
        monitor="loss",
        mode="min",
    )
    manager.restore()
    for _ in loader.epochs(3):
        manager.extra["epochs"] = manager.extra.get("epochs", 0) + 1
        for x, y in zip(loader, stream, strict=False):
            noise = torch.randint(4, ()) + torch.randint(4, (), generator=generator)
            (model((x + y + noise).float()) + offset).sum().backward()
            tally.total += random.getrandbits(8) + int(np.random.randint(8))
            if manager.global_step % 2:
                optimizer.step()
                optimizer.zero_grad()
            manager.step()
            if manager.global_step == stop:
                manager.save(metrics={"loss": 0.25})
        scheduler.step()
    return [model.weight.tolist(), offset.item(), tally.total, manager.extra["epochs"]]


def write(directory):
    if "RANK" not in os.environ:
        ending = train(directory / "root", STOP)
        safeckpt.save(values(), directory / "values.safetensors")
        (directory / "ending.json").write_text(f"{ending}\n")
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = fully_shard(linear(), mesh=init_device_mesh("cpu", (2,)))
    with safeckpt.CheckpointManager(directory / "sharded", model=model) as manager:
        manager.extra["rank"] = dist.get_rank()
        manager.save(1)
    dist.destroy_process_group()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
