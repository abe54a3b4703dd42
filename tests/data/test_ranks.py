"""Ranks get one order wherever torch's loader gives them one. Each rank here is a loader."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from safeckpt import DataLoader
from tests.data.samples import on_rank, read, seed_all

ROWS = range(64)


class Slices:
    """Shards in words that the loader does not know."""

    def __init__(self, me, shuffle):
        self.me, self.shuffle = me, shuffle

    def __iter__(self):
        return iter([int(index) for index in self.shuffle()][self.me :: 2])


def own_generator():
    generator = np.random.default_rng(3)
    return lambda: generator.permutation(64)


def flat(*ranks):
    return sorted(index for batches in ranks for batch in batches for index in batch)


def two_epochs(build, seeds):
    """For each epoch, the batches of each rank."""
    found = []
    for rank, seed in enumerate(seeds):
        seed_all(seed)
        loader = on_rank(build(rank), rank, len(seeds))
        found.append([read(loader), read(loader)])
    return list(zip(*found, strict=True))


@pytest.mark.parametrize(
    ("shuffle", "seeds"),
    [
        (own_generator, (0, 1)),
        (lambda: lambda: torch.randperm(64), (0, 0)),
        (lambda: lambda: np.random.permutation(64), (0, 0)),
        (lambda: lambda: random.sample(ROWS, 64), (0, 0)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"seed": 5}])
def test_generators_that_were_seeded_alike_give_a_partition(shuffle, seeds, options):
    epochs = two_epochs(
        lambda rank: DataLoader(ROWS, 4, sampler=Slices(rank, shuffle()), **options), seeds
    )
    assert flat(*epochs[0]) == flat(*epochs[1]) == list(ROWS)
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
@pytest.mark.parametrize("generator_seeds", [None, (7, 7), (7, 8)])
def test_a_plain_shuffle_is_alike_on_the_ranks_just_where_torchs_is(seeds, generator_seeds):
    def build(kind, rank):
        generator = generator_seeds and torch.Generator().manual_seed(generator_seeds[rank])
        return kind(ROWS, 4, sampler=data.RandomSampler(ROWS, generator=generator))

    theirs = [(seed_all(seeds[rank]), read(build(data.DataLoader, rank))) for rank in range(2)]
    for first, second in two_epochs(lambda rank: build(DataLoader, rank), seeds):
        assert (first == second) == (theirs[0] == theirs[1])


def test_a_resume_under_other_seeds_keeps_the_order_and_a_new_rank_gets_its_own():
    def build(rank, size, seed):
        seed_all(seed)
        return on_rank(DataLoader(ROWS, 4, shuffle=True), rank, size)

    first = build(0, 2, 0)
    read(first)
    state, expected = first.state_dict(), read(first)
    for rank, seed, is_same in (0, 9, True), (2, 0, True), (2, 2, False):
        resumed = build(rank, 3, seed)
        resumed.load_state_dict(state)
        assert (read(resumed) == expected) == is_same


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)])
def test_a_pass_keeps_its_order_in_a_world_of_another_size(sizes):
    first, resumed = (on_rank(DataLoader(ROWS, 4, shuffle=True), 0, size) for size in sizes)
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert read(resumed) == read(batches)


def accelerates(rank, size, generator, split=False):
    from accelerate.data_loader import BatchSamplerShard

    sampler = data.RandomSampler(ROWS, generator=generator and torch.Generator().manual_seed(1))
    batches = BatchSamplerShard(data.BatchSampler(sampler, 4, False), size, rank, split)
    return DataLoader(ROWS, batch_sampler=batches)


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("generator", [None, True])
def test_accelerates_shards_see_every_sample_once(generator, split):
    epochs = two_epochs(lambda rank: accelerates(rank, 2, generator, split), (0, 1))
    assert flat(*epochs[0]) == flat(*epochs[1]) == list(ROWS)
    assert epochs[0] != epochs[1]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "repeated"), [(2, 0), (4, 8)])
def test_they_resume_and_in_another_world_skip_nothing(size, repeated):
    seen, states = [], []
    for rank in range(2):
        loader = on_rank(accelerates(rank, 2, True), rank, 2)
        batches = iter(loader)
        seen.append(read(itertools.islice(batches, 3)))
        states.append(loader.state_dict())
    for rank in range(size):
        loader = on_rank(accelerates(rank, size, True), rank, size)
        loader.load_state_dict(states[rank % 2])
        seen.append(read(loader))
    assert (set(flat(*seen)), len(flat(*seen))) == (set(ROWS), 64 + repeated)


@pytest.mark.slow
def test_a_stream_that_accelerate_deals_out_is_the_same_on_every_rank():
    from accelerate.data_loader import IterableDatasetShard

    class Shuffling(data.IterableDataset):
        def __iter__(self):
            left = list(ROWS)
            while left:
                yield left.pop(random.randrange(len(left)))

    def build(rank):
        return DataLoader(IterableDatasetShard(Shuffling(), 4, False, 2, rank), 4)

    assert all(flat(*ranks) == list(ROWS) for ranks in two_epochs(build, (0, 1)))
