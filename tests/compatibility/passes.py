"""Passes that release 0.1.0 saved under rules that were corrected later, and some that were not.

``python -m tests.compatibility.passes DIRECTORY`` wrote them under that release, each with the
batches that it gave after resuming from it. Those in v1/passes are never written again.
"""

import json
import random
import sys
from pathlib import Path

import torch
from torch.utils import data

import safeckpt

EPOCHS = 3
MOST = 6  # batches in an epoch, since some passes never ended
SAVED_AT = 1, 2  # the epoch and the position


class Rewinding:
    """Its ``__iter__`` starts another order and returns itself."""

    def __init__(self, size=None):
        self.size, self.rounds = size, 0

    def __iter__(self):
        self.rounds += 1
        self.left = random.Random(self.rounds).sample(range(8), 8)
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return [self.left.pop() for _ in range(self.size)] if self.size else self.left.pop()


class RewindingStream(Rewinding, data.IterableDataset):
    pass


class Counting(data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(8), 8))


class Resumable(data.IterableDataset):
    def __init__(self):
        self.at = self.start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 8:
            self.at += 1
            yield 10 * self.at + random.getrandbits(3)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Queue:
    """No sample comes again until all have come."""

    def __init__(self):
        self.left, self.refills = [], 0

    def __iter__(self):
        for _ in range(8):
            if not self.left:
                self.left = random.Random(self.refills).sample(range(22), 22)
                self.refills += 1
            yield self.left.pop()

    def state_dict(self):
        return {"left": list(self.left), "refills": self.refills}

    def load_state_dict(self, state):
        self.left, self.refills = list(state["left"]), state["refills"]


class InPlace:
    def __init__(self):
        self.order = list(range(8))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def sharded(rank):
    from accelerate.data_loader import BatchSamplerShard

    sampler = data.RandomSampler(range(16), generator=torch.Generator().manual_seed(0))
    batches = BatchSamplerShard(data.BatchSampler(sampler, 2, False), 2, rank)
    return safeckpt.DataLoader(range(16), batch_sampler=batches, seed=rank)


def over(sampler, batch_size=2):
    return safeckpt.DataLoader(range(22), batch_size, sampler=sampler)


def generator():
    return torch.Generator().manual_seed(1)


CORRECTED = {
    "rewinding-stream": lambda: safeckpt.DataLoader(RewindingStream(), 2),
    "rewinding-sampler": lambda: over(Rewinding(), None),
    "rewinding-batch-sampler": lambda: safeckpt.DataLoader(range(8), batch_sampler=Rewinding(2)),
    "counting-stream": lambda: safeckpt.DataLoader(Counting(), 2),
    "counting-worker": lambda: safeckpt.DataLoader(
        Counting(), 2, num_workers=1, persistent_workers=True
    ),
    "queue": lambda: over(Queue()),
    "shard-0": lambda: sharded(0),
    "shard-1": lambda: sharded(1),
}
UNCHANGED = {
    "in-place": lambda: over(InPlace()),
    "resumable": lambda: safeckpt.DataLoader(Resumable(), 2),
    "resumable-worker": lambda: safeckpt.DataLoader(
        Resumable(), 2, num_workers=1, persistent_workers=True
    ),
    "replacement": lambda: over(data.RandomSampler(range(22), True, 10)),
    "generator": lambda: over(data.RandomSampler(range(10), generator=generator())),
    "subset": lambda: over(data.SubsetRandomSampler(range(5, 15))),
    "weighted": lambda: over(data.WeightedRandomSampler(range(1, 23), 10, generator=generator())),
    "nested": lambda: safeckpt.DataLoader(
        torch.arange(10), None, sampler=data.BatchSampler(data.RandomSampler(range(10)), 2, False)
    ),
}


def read(loader, save=None):
    """The batches of each epoch that is left."""
    epochs = []
    for epoch in loader.epochs(EPOCHS):
        epochs.append([])
        for batch in loader:
            if loader.position > MOST:
                break
            epochs[-1].append(torch.as_tensor(batch).tolist())
            if save and (epoch, loader.position) == SAVED_AT:
                save(loader.state_dict())
    return epochs


def write(directory):
    directory.mkdir()
    batches = {}
    for name, build in {**CORRECTED, **UNCHANGED}.items():
        file = directory / f"{name}.safetensors"
        whole = read(build(), lambda state, file=file: safeckpt.save(state, file))
        resumed = build()
        resumed.load_state_dict(safeckpt.load(file))
        batches[name] = {"unbroken": whole, "resumed": read(resumed)}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in batches.items())
    (directory / "batches.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
