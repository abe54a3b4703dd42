"""A resumed run notices other data, and reading the samples for that disturbs nothing."""

import dataclasses
import os
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils import data

from safeckpt import DataChangedWarning, DataLoader
from tests.data import samples
from tests.data.samples import read


def resume(old, new, **options):
    first, second = DataLoader(old, **options), DataLoader(new, **options)
    read(first)
    second.load_state_dict(first.state_dict())


@dataclasses.dataclass
class Record:
    value: int


class Picture:
    def __init__(self, value):
        self._value = value

    def tobytes(self):
        return bytes([self._value])


VALUES = {
    "tensor": lambda n: torch.tensor([[n, 2], [3, 4]]).T,
    "bfloat16": lambda n: torch.tensor(n, dtype=torch.bfloat16),
    "sparse": lambda n: torch.tensor([0, n]).to_sparse(),
    "array": lambda n: np.array([n]),
    "objects": lambda n: np.array([str(n), None], dtype=object),
    "nested": lambda n: {"a": [(1.5, {str(n), "b"})], "c": object()},
    "record": Record,
    "picture": Picture,
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_other_samples_give_a_warning_and_equal_ones_do_not(make):
    resume([make(1)], [make(1)], collate_fn=len)
    with pytest.warns(DataChangedWarning, match="list gives other samples"):
        resume([make(1)], [make(2)], collate_fn=len)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_vocabulary_in_the_collate_function_counts(workers):
    def loader(words):
        def encode(batch):
            return [words.index(word) for word in batch]

        return DataLoader(["a", "b"], collate_fn=encode, num_workers=workers)

    first = loader("ab")
    read(first)
    with pytest.warns(DataChangedWarning):
        loader("ba").load_state_dict(first.state_dict())


@pytest.mark.parametrize("kind", [samples.Noisy, samples.Buffered, samples.Continuing])
def test_random_augmentation_and_the_worker_count_make_no_difference(kind):
    first, second = DataLoader(kind(), seed=1), DataLoader(kind(), num_workers=2, seed=2)
    assert read(first) == read(DataLoader(kind(), seed=1, fingerprint=False))
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["fingerprint"] == first.state_dict()["fingerprint"] is not None


def test_another_stream_or_length_gives_a_warning_unless_that_is_turned_off():
    for old, new in (samples.Restarting(9), samples.Restarting(2)), (range(9), range(10)):
        with pytest.warns(DataChangedWarning):
            resume(old, new)
        resume(old, new, fingerprint=False)


def test_no_sample_is_read_in_the_main_process_of_a_loader_with_workers():
    class LazyHandle(data.Dataset):
        opened_by = None

        def __len__(self):
            return 2

        def __getitem__(self, index):
            self.opened_by = self.opened_by or os.getpid()
            return self.opened_by == os.getpid()

    loader = DataLoader(LazyHandle(), None, num_workers=1)
    assert read(loader) == [True, True]
    assert loader.dataset.opened_by is None
    assert loader.state_dict()["fingerprint"] is not None


def test_a_stream_that_can_be_read_once_loses_nothing():
    class Once(data.IterableDataset):
        def __init__(self):
            self.source = (number for number in range(6))

        def __iter__(self):
            return self.source

    assert read(DataLoader(Once(), None)) == list(range(6))


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("wrap", [Slotted, lambda value: deque([value])])
def test_a_change_inside_slots_or_a_deque_is_noticed(wrap):
    def loader(value):
        return DataLoader([wrap(value)] * 4, collate_fn=list)

    saved = loader(1)
    list(saved)
    loader(1).load_state_dict(saved.state_dict())
    with pytest.warns(DataChangedWarning):
        loader(2).load_state_dict(saved.state_dict())
