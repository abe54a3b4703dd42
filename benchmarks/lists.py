"""Long lists in a manager's ``extra``, beside ``torch.save`` and ``torch.load``."""

import collections
import random

import numpy as np
import torch

import safeckpt
from benchmarks.measure import Contender, race


def transitions(count):
    """A replay buffer as DQN keeps one. Each array is an object of its own."""
    states = np.random.default_rng(0).random((count, 2, 4), "f")
    rows = (
        (a.copy(), n % 4, random.random(), b.copy(), n % 200 == 0)
        for n, (a, b) in enumerate(states)
    )
    return collections.deque(rows, count)


def floats(count):
    return [random.random() for _ in range(count)]


def save_and_restore(value, home, rounds):
    """``torch.load`` has ``weights_only=False``: its default is slower, and refuses arrays."""
    saver = safeckpt.CheckpointManager(home / "ours", keep_last=1, progress=False)
    saver.extra["value"] = value
    saves = {
        "safeckpt": Contender(saver.save),
        "torch.save": Contender(lambda: torch.save(value, home / "torch")),
    }
    race(saves, rounds)
    saver.close()
    with safeckpt.CheckpointManager(home / "ours", progress=False) as ours:
        loads = {
            "safeckpt": Contender(ours.restore, ours.extra.clear),
            "torch.load": Contender(lambda: torch.load(home / "torch", weights_only=False)),
        }
        return saves, race(loads, rounds)
