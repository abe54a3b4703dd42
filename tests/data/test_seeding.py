"""Where random draws come from while data loads."""

import functools
import random
import types

import numpy as np
import pytest
import torch
from torch.utils import data

from safeckpt import DataLoader
from safeckpt.data.seeds.reach import reachable
from tests.data import samples
from tests.data.samples import draws, ids, read, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def noise(batches):
    return [value for batch in batches for row in batch for value in row[1:]]


def test_batches_do_not_depend_on_the_worker_count():
    def batches(workers):
        options = {"sampler": samples.Lazy(10), "collate_fn": samples.mixup, "seed": 5}
        return read(DataLoader(samples.Noisy(), 3, num_workers=workers, **options))

    assert batches(0) == batches(1) == batches(3)


@pytest.mark.parametrize("kind", [samples.Noisy, samples.Buffered, samples.Restarting])
def test_no_draw_repeats_across_workers_epochs_ranks_or_generators(kind):
    seen = []
    for rank in range(2):
        loader = DataLoader(kind(12), 2, num_workers=2, seed=0, fingerprint=False)
        samples.on_rank(loader, rank, 2)
        seen += noise(read(loader) + read(loader))
    assert len(set(seen)) == len(seen) == 2 * 2 * 12 * 6


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("iterable", [False, True])
def test_loading_leaves_the_loops_own_streams_alone(bits, iterable):
    dataset = samples.Buffered() if iterable else samples.Noisy()
    options = {} if iterable else {"sampler": samples.Lazy(10)}
    loader = DataLoader(dataset, 2, collate_fn=samples.mixup, **options)
    shared, original = dataset.transforms[0].python, np.random.get_bit_generator()

    def loop(batches):
        np.random.set_bit_generator(bits())
        seed_all(1)
        shared.seed(1)
        return [(draws(), shared.random()) for _ in batches]

    try:
        assert loop(loader) == loop(range(5))
    finally:
        np.random.set_bit_generator(original)


def test_a_dataset_that_seeds_numpy_itself_gets_numpys_usual_numbers():
    class Seeding(data.Dataset):
        def __getitem__(self, index):
            np.random.seed(index)
            return np.random.rand()

    expected = [np.random.RandomState(index).rand() for index in range(3)]
    assert read(DataLoader(Seeding(), None, sampler=range(3))) == expected


class Slotted:
    __slots__ = ("generator", "unset")

    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        return self.generator.random()


class InModule(torch.nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def forward(self):
        return self.generator.random()


def deep(generator):
    box = types.SimpleNamespace(inner={"list": [(generator,)]})
    box.cycle = box
    return lambda: box.inner["list"][0][0].random()


def in_long_list(generator):
    items = [*range(50_000), generator]
    return lambda: items[-1].random()


HOLDERS = {
    "method": lambda generator: generator.random,
    "slots": Slotted,
    "module": lambda generator: torch.nn.ModuleList([InModule(generator)])[0],
    "closure": deep,
    "default": lambda generator: lambda held=generator: held.random(),
    "partial": lambda generator: functools.partial(lambda held: held.random(), generator),
    "class": lambda generator: (
        type("Holder", (), {"g": generator, "f": lambda s: s.g.random()})().f
    ),
    "long list": in_long_list,
}


class Calling(data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.function()


@pytest.mark.parametrize("kind", [random.Random, np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_generator_is_found_wherever_it_is_held(hold, kind):
    def values():
        return read(DataLoader(data.Subset(Calling(hold(kind())), range(4)), None, seed=1))

    assert values() == values()
    assert len(set(values())) == 4


def test_the_search_for_generators_does_not_walk_the_data():
    flat = [(f"{number}.png", [number]) for number in range(100_000)]
    nested = {label: flat[200 * label : 200 * (label + 1)] for label in range(500)}
    assert len(list(reachable(Calling((flat, nested))))) < 1000


def test_the_systems_generator_and_lazy_attributes_are_left_alone():
    class Remote:
        def __getattr__(self, name):
            raise AssertionError(f"asked for {name}")

    dataset = Calling(random.SystemRandom().random)
    dataset.remote = Remote()
    assert len(set(read(DataLoader(dataset, None)))) == 4


def test_the_seed_is_given_or_drawn_once():
    def order(**options):
        return read(DataLoader(range(30), 30, shuffle=True, **options))

    assert order(seed=1) == order(seed=np.int64(1)) != order(seed=2)
    by_generator = [order(generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
    assert by_generator[0] == by_generator[1] != by_generator[2]
    by_global = [(torch.manual_seed(seed), order())[1] for seed in (1, 1, 2)]
    assert by_global[0] == by_global[1] != by_global[2]


def test_every_iter_starts_a_pass_in_a_new_order():
    loader = DataLoader(range(1000), 4, shuffle=True, seed=0)
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(10)}) == 10
    for _ in loader.epochs(1):
        assert read(loader) != read(loader)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_distributed_sampler_gives_a_new_partition_each_epoch(by_hand):
    orders = []
    for rank in range(2):
        dataset = samples.Noisy(12)
        sampler = data.DistributedSampler(dataset, 2, rank)
        loader = DataLoader(dataset, 2, sampler=sampler)  # each rank draws another seed
        samples.on_rank(loader, rank, 2)
        orders.append([])
        for epoch in loader.epochs(2):
            if by_hand:
                sampler.set_epoch(epoch)
            orders[rank].append(ids(loader))
            assert orders[rank][epoch] == list(sampler)
    assert orders[0][0] != orders[0][1]
    assert [sorted(a + b) for a, b in zip(*orders, strict=True)] == [list(range(12))] * 2


def test_a_sharding_sampler_with_its_own_generator_stays_a_partition():
    class Sharding(data.Sampler):
        def __init__(self, rank):
            self.rank, self.world_size, self.own = rank, 2, np.random.default_rng(7)

        def __iter__(self):
            return iter(self.own.permutation(20)[self.rank :: 2].tolist())

    loaders = [DataLoader(range(20), None, sampler=Sharding(rank)) for rank in range(2)]
    epochs = [read(loaders[0]) + read(loaders[1]) for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(20))
    assert epochs[0] != epochs[1]


class Told(samples.Noisy):
    def set_epoch(self, epoch):
        self.epoch, self.salt = epoch, random.random() + self.transforms[0].numpy.random()

    def __getitem__(self, index):
        return self.epoch, self.salt


def test_set_epoch_reaches_wrapped_datasets_and_is_seeded():
    def run():
        dataset = data.ConcatDataset([data.Subset(Told(), [0]), Told(1)])
        loader = DataLoader(dataset, None, seed=0)
        return [read(loader) for _ in loader.epochs(3)]

    assert run() == run()
    assert [[epoch for epoch, _ in rows] for rows in run()] == [[0, 0], [1, 1], [2, 2]]
    assert len({salt for rows in run() for _, salt in rows}) == 6


def test_a_custom_sampler_is_not_read_ahead_of_the_loop():
    asked = []
    loader = DataLoader(range(9), 2, sampler=(asked.append(i) or i for i in range(9)))
    next(iter(loader))
    assert asked == [0, 1]
