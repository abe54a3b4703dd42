"""Datasets, samplers and collate functions that draw from every kind of generator."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, default_collate, get_worker_info

from safeckpt.data.host import NoManager
from safeckpt.data.loader import attach


class Rank(NoManager):
    def __init__(self, rank, size):
        self.world = lambda: (rank, size)


def on_rank(loader, rank, size):
    attach([loader], Rank(rank, size))
    return loader


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    """One draw from each global generator. A lone normal leaves a spare one in two of them."""
    return [random.gauss(0, 1), np.random.standard_normal(), torch.rand(()).item()]


def plain(batch):
    if isinstance(batch, torch.Tensor):
        return batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return [plain(part) for part in batch] if isinstance(batch, list | tuple) else batch


def read(loader):
    return [plain(batch) for batch in loader]


def ids(batches):
    """The sample numbers in batches of the datasets here."""
    return [int(row[0]) for batch in batches for row in plain(batch)]


class Jitter:
    """A transform with unseeded generators of its own."""

    def __init__(self):
        self.torch = torch.Generator()
        self.numpy = np.random.default_rng()
        self.python = random.Random()

    def __call__(self):
        tensor = torch.rand((), generator=self.torch, dtype=torch.float64)
        return [tensor.item(), self.numpy.random(), self.python.random()]


def augmented(index, transforms):
    return torch.tensor([index, *draws(), *transforms[0]()], dtype=torch.float64)


class Noisy(Dataset):
    def __init__(self, length=10):
        self.length, self.transforms = length, [Jitter()]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return augmented(index, self.transforms)


def share(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class Buffered(IterableDataset):
    """A shuffle buffer with no state of its own."""

    def __init__(self, length=10):
        self.length, self.transforms = length, [Jitter()]

    def __iter__(self):
        buffer = []
        for index in share(range(self.length)):
            buffer.append(index)
            if len(buffer) == 3:
                yield augmented(buffer.pop(random.randrange(3)), self.transforms)
        random.shuffle(buffer)
        yield from (augmented(index, self.transforms) for index in buffer)


class Restarting(IterableDataset):
    """Starts from the top unless a state was loaded just before."""

    def __init__(self, length=10, ballast=0):
        self.length, self.ballast, self.transforms = length, ballast, [Jitter()]
        self.at = self.start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for index in share(range(self.length))[self.at :]:
            self.at += 1
            yield augmented(index, self.transforms)

    def state_dict(self):
        return {"at": self.at, "ballast": bytes(self.ballast)}

    def load_state_dict(self, state):
        self.start = state["at"]


class Continuing(IterableDataset):
    """Goes on where it was left, and counts the passes that it has finished."""

    def __init__(self, length=10):
        self.length, self.transforms = length, [Jitter()]
        self.at = self.rounds = 0

    def __iter__(self):
        order = share(random.Random(self.rounds).sample(range(self.length), self.length))
        while self.at < len(order):
            self.at += 1
            yield augmented(order[self.at - 1], self.transforms)
        self.at, self.rounds = 0, self.rounds + 1

    def state_dict(self):
        return {"at": self.at, "rounds": self.rounds}

    def load_state_dict(self, state):
        self.at, self.rounds = state["at"], state["rounds"]


class Lazy(Sampler):
    """Draws each index when it is asked for, from global generators and from its own."""

    def __init__(self, length):
        self.length, self.own = length, np.random.default_rng()

    def __len__(self):
        return self.length

    def __iter__(self):
        for _ in range(self.length):
            yield int(1000 * (sum(draws()) + self.own.random())) % self.length


class Buckets(Sampler):
    """Batches of many sizes, shuffled in place as many batch samplers do it."""

    def __init__(self, length):
        cuts = [cut for cut in (0, 1, 4, 6, 7, 10) if cut < length] + [length]
        self.batches = [list(range(*span)) for span in itertools.pairwise(cuts)]
        self.calls = 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.calls += 1
        random.shuffle(self.batches)
        for batch in self.batches:
            random.Random(self.calls).shuffle(batch)
        return iter(self.batches)


def mixup(samples):
    return default_collate(samples) + torch.tensor([0.0, *draws(), 0, 0, 0]) * 1e-3
