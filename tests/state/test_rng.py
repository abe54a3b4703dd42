"""The global generators, and accelerators' as far as a stand-in for CUDA can show."""

import random

import numpy as np
import pytest
import torch

from safeckpt import rng


def draws():
    return random.gauss(0, 1), np.random.normal(), torch.randn(()).item()


def test_a_cached_gaussian_comes_back(manager):
    ckpt = manager()
    draws()
    ckpt.save()
    expected = draws(), draws()
    ckpt.restore()
    assert (draws(), draws()) == expected


def test_numpys_global_generator_may_be_of_another_kind(manager):
    ckpt, usual = manager(), np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(np.random.PCG64(1))
        ckpt.save()
        expected = draws()
        np.random.set_bit_generator(np.random.MT19937(1))
        ckpt.restore()
        assert draws() == expected
    finally:
        np.random.set_bit_generator(usual)


@pytest.mark.parametrize(
    ("build", "draw"),
    [
        (torch.Generator, lambda each: torch.rand((), generator=each).item()),
        (np.random.default_rng, np.random.Generator.normal),
        (np.random.RandomState, np.random.RandomState.normal),
        (random.Random, lambda each: each.gauss(0, 1)),
    ],
)
def test_reseeding_depends_on_the_seed_alone(build, draw):
    def first(seed, used):
        generator = build()
        for _ in range(used):
            draw(generator)
        rng.reseed(generator, rng.derive_seed(seed))
        return draw(generator)

    assert first(1, 0) == first(1, 1) != first(2, 0)


class Cuda:
    """As in torch, a state that is set before it starts is overwritten by the seed."""

    def __init__(self, monkeypatch, count, current=0, seed=0):
        self.streams = None
        self.count, self.current, self.seed = count, current, seed
        for name in ("init", "is_initialized", "get_rng_state", "set_rng_state"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.init() or current)

    def init(self):
        if self.streams is None:
            self.streams = [self.seed + index for index in range(self.count)]

    def is_initialized(self):
        return self.streams is not None

    def get_rng_state(self, index):
        self.init()
        return torch.tensor([self.streams[index]], dtype=torch.uint8)

    def set_rng_state(self, state, index):
        if self.is_initialized():
            self.streams[index] = int(state)


def test_a_device_that_is_not_in_use_is_not_started(manager, monkeypatch):
    cuda, ckpt = Cuda(monkeypatch, 2), manager()
    ckpt.save()
    ckpt.restore()
    assert not cuda.is_initialized()


@pytest.mark.parametrize(
    ("count", "current", "started", "expected"),
    [
        (2, 1, True, [10, 11]),
        (2, 0, False, [10, 11]),
        (2, 0, True, [11, 10]),
        (1, 0, True, [11]),
        (3, 2, True, [10, 51, 11]),
        (0, 0, False, None),
    ],
)
def test_the_current_devices_stream_goes_on_wherever_the_process_lands(
    manager, monkeypatch, count, current, started, expected
):
    Cuda(monkeypatch, 2, current=1, seed=10).init()
    manager().save()
    cuda = Cuda(monkeypatch, count, current, seed=50)
    if started:
        cuda.init()
    manager().restore()
    assert cuda.streams == expected
