"""Iterable datasets, with and without state of their own."""

import random

import numpy as np
import pytest
from torch.utils import data

from safeckpt import DataLoader, MismatchError
from tests.data import samples
from tests.data.samples import ids, plain, read

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def assert_exact(build, every=1):
    """Saves after each batch of the first epoch and after its end all resume alike."""
    loader, seen, saves = build(), [], []
    for epoch in loader.epochs(2):
        for batch in loader:
            seen.append(plain(batch))
            saves += [(len(seen), loader.state_dict())] * (epoch == 0)
        saves += [(len(seen), loader.state_dict())] * (epoch == 0)
    for count, state in saves[:-2:every] + saves[-2:]:
        resumed = build()
        resumed.load_state_dict(state)
        assert [batch for _ in resumed.epochs(2) for batch in read(resumed)] == seen[count:]
    return seen


KINDS = {
    "no state": samples.Buffered,
    "state": samples.Restarting,
    "large state": lambda length: samples.Restarting(length, ballast=10_000),
    "state that goes on": samples.Continuing,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_batch_is_a_place_to_resume(kind, workers):
    options = {"num_workers": workers, "collate_fn": samples.mixup, "fingerprint": False}
    seen = assert_exact(lambda: DataLoader(kind(9), 2, **options))
    assert sorted(ids(seen)) == sorted(list(range(9)) * 2)


def saved_after(loader, batches):
    iterator = iter(loader)
    return [next(iterator) for _ in range(batches)], loader.state_dict()


def test_a_dataset_with_state_reads_no_sample_again(monkeypatch):
    first, resumed = (DataLoader(samples.Restarting(), 2, fingerprint=False) for _ in range(2))
    resumed.load_state_dict(saved_after(first, 3)[1])
    asked = []
    monkeypatch.setattr(samples, "augmented", lambda index, _: asked.append(index) or index)
    read(resumed)
    assert asked == [6, 7, 8, 9]


def test_a_large_state_is_not_taken_at_every_batch(monkeypatch):
    taken, state_dict = [], samples.Restarting.state_dict
    monkeypatch.setattr(
        samples.Restarting, "state_dict", lambda s: taken.append(1) or state_dict(s)
    )
    read(DataLoader(samples.Restarting(100, ballast=200_000)))
    assert 1 < len(taken) <= 5


@pytest.mark.parametrize("kind", [samples.Buffered, samples.Restarting])
def test_another_batch_size_goes_on_from_the_same_sample(kind):
    taken, state = saved_after(DataLoader(kind(), 2, seed=0), 2)
    resumed = DataLoader(kind(), 4)
    resumed.load_state_dict(state)
    assert ids(taken) + ids(resumed) == ids(DataLoader(kind(), 2, seed=0))


def test_a_pass_needs_its_worker_count_and_world_size_and_the_next_epoch_does_not():
    loader = DataLoader(samples.Buffered(), 2)
    state = saved_after(loader, 1)[1]
    more_workers = DataLoader(samples.Buffered(), 2, num_workers=2)
    more_ranks = DataLoader(samples.Buffered(), 2)
    samples.on_rank(more_ranks, 1, 2)
    for other, words in (more_workers, "num_workers=0.*=2"), (more_ranks, "world_size=1.*=2"):
        with pytest.raises(MismatchError, match=words):
            other.load_state_dict(state)
        other.load_state_dict(loader.state_dict())
        assert sorted(ids(other)) == list(range(10))
    with pytest.raises(MismatchError, match="iterable dataset, and has a map-style"):
        DataLoader(samples.Noisy()).load_state_dict(state)


def test_a_stream_that_has_become_too_short_is_an_error():
    state = saved_after(DataLoader(samples.Buffered(10), 2), 4)[1]
    resumed = DataLoader(samples.Buffered(5), 2, fingerprint=False)
    resumed.load_state_dict(state)
    with pytest.raises(MismatchError, match="ended before the 8 samples"):
        read(resumed)


class Shards(data.IterableDataset):
    """Every worker shuffles the shards alike, and takes its share."""

    def __init__(self, by_worker_seed=False):
        self.shards, self.by_worker_seed = list(range(12)), by_worker_seed
        self.own = np.random.default_rng(0)

    def __iter__(self):
        info = data.get_worker_info()
        shuffler = random.Random(info.seed - info.id) if self.by_worker_seed else self.own
        shuffler.shuffle(self.shards)
        for shard in samples.share(self.shards):
            yield shard, self.own.random()


@pytest.mark.parametrize("by_worker_seed", [False, True])
def test_shards_that_workers_shuffle_alike_stay_a_partition(by_worker_seed):
    loader = DataLoader(Shards(by_worker_seed), None, num_workers=2, seed=0)
    epochs = [read(loader) for _ in range(2)]
    orders = [[shard for shard, _ in rows] for rows in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(12))
    assert orders[0] != orders[1]
    assert len({draw for rows in epochs for _, draw in rows[2:]}) == 20


def test_a_generator_that_worker_init_fn_seeds_differs_from_the_first_sample_on():
    def seed_worker(index):
        data.get_worker_info().dataset.own = np.random.default_rng(index)

    rows = read(DataLoader(Shards(True), None, num_workers=2, worker_init_fn=seed_worker))
    assert len({draw for _, draw in rows}) == 12


def test_a_dataset_that_shuffles_itself_in_the_main_process_is_exact():
    assert_exact(lambda: DataLoader(Shards(), 5))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    import datasets  # here, since it takes seconds

    folder = tmp_path_factory.mktemp("text")
    files = [folder / f"{part}.txt" for part in range(4)]
    for part, file in enumerate(files):
        file.write_text("".join(f"line {part} {line}\n" for line in range(4 + part % 2)))
    names = list(map(str, files))
    return lambda streaming: (
        datasets.Dataset.from_text(names, cache_dir=str(folder))
        if not streaming
        else datasets.IterableDataset.from_text(names)
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("how", ["map-style", "streaming", "streaming and shuffled"])
@pytest.mark.slow
def test_a_hugging_face_dataset_resumes_exactly(text, how, workers):
    def build():
        dataset = text(streaming=how != "map-style")
        if how == "streaming and shuffled":
            dataset = dataset.shuffle(seed=1, buffer_size=5)
        return DataLoader(dataset, 4, shuffle=how == "map-style", num_workers=workers)

    lines = [line for batch in assert_exact(build, every=1 + workers) for line in batch["text"]]
    assert len(set(lines[:18])) == len(set(lines[18:])) == 18
    assert (lines[:18] == lines[18:]) == (how == "streaming")


def test_a_hugging_face_stream_resumes_one_pass_only(text):
    resumed = DataLoader(text(streaming=True), 4)
    resumed.load_state_dict(saved_after(DataLoader(text(streaming=True), 4), 2)[1])
    for _ in resumed.epochs(1):
        assert [len(read(resumed)) for _ in range(2)] == [3, 5]
