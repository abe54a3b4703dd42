"""Reading a loader for something other than training: before the loop, above it, or a copy."""

import copy
import pickle
import random
from contextlib import suppress

import pytest
import torch

import safeckpt

STEPS = 6


class Stopped(Exception):
    pass


def batches(loader):
    return [batch.tolist() for batch in loader]


def make(seed=0):
    return safeckpt.DataLoader(range(6), 2, shuffle=True, seed=seed)


class ShufflesInPlace:
    def __init__(self):
        self.order = list(range(6))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def make_drifting(seed):
    return safeckpt.DataLoader(range(6), 2, sampler=ShufflesInPlace(), seed=seed)


def run(root, make, look, where, seed, stop=None):
    """What each step trained on, beside what the script saw when it looked."""
    loader, other = make(seed=seed), make(seed=seed + 1)
    model = torch.nn.Linear(1, 1)
    with safeckpt.CheckpointManager(
        root, model=model, loader=loader, objects={"other": other}, save_every=stop
    ) as ckpt:
        ckpt.restore()
        if where == "before":
            seen = look(loader), look(other)
        for _ in loader.epochs(2):
            if where == "above":
                seen = look(loader)
            for x, y in zip(loader, other, strict=False):
                ckpt.extra.setdefault("log", []).append((x.tolist(), y.tolist(), seen))
                ckpt.step()
                if ckpt.global_step == stop:
                    raise Stopped
    return ckpt.extra["log"]


def peek(loader):
    return next(iter(loader)).tolist()


@pytest.mark.parametrize("where", ["before", "above"])
@pytest.mark.parametrize("look", [peek, batches])
@pytest.mark.parametrize("make", [make, make_drifting])
def test_a_look_sees_the_same_batches_after_a_resume_from_any_step(tmp_path, make, look, where):
    expected = run(tmp_path / "whole", make, look, where, 0)
    assert len(expected) == STEPS
    for stop in range(1, STEPS + 1):
        with suppress(Stopped):
            run(tmp_path / "stopped", make, look, where, stop - 1, stop)
        assert safeckpt.open_checkpoint(tmp_path / "stopped").step == stop
    assert run(tmp_path / "stopped", make, look, where, 99) == expected


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_makes_whole_passes_and_leaves_the_original_alone(tmp_path, duplicate):
    reference = make()
    first, second = batches(reference), batches(reference)
    loader = make()
    with safeckpt.CheckpointManager(tmp_path, loader=loader):
        iterator = iter(loader)
        next(iterator)
        twin = duplicate(loader)
        assert batches(twin) == second
        assert (loader.epoch, loader.position) == (0, 1)
        restored = make(seed=1)
        restored.load_state_dict(loader.state_dict())
        assert batches(duplicate(restored)) == first[1:]
        assert batches(iterator) == batches(restored) == first[1:]
