"""Torch's arguments mean what they mean in torch."""

import copy
import gc
import multiprocessing
import os
import pickle

import pytest
import torch
from torch.utils import data

from safeckpt import CheckpointManager, DataLoader
from tests.data import samples
from tests.data.samples import ids, read

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Several(data.Dataset):
    def __len__(self):
        return 7

    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Tagged(data.Dataset):
    tag = None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        info = data.get_worker_info()
        return index, self.tag, info.dataset is self, info.num_workers


def tag(worker):
    data.get_worker_info().dataset.tag = worker


class Uneven(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        return iter(range(100 * worker, 100 * worker + [7, 0, 4][worker]))


CASES = {
    "defaults": (list(range(5)), {}),
    "drop_last": (list(range(7)), {"batch_size": 3, "drop_last": True}),
    "no batches": ([{"x": [1, 2]}, {"x": [3]}], {"batch_size": None}),
    "lists as indices": (torch.arange(6), {"batch_size": None, "sampler": [[0, 1], [5, 2, 3]]}),
    "other keys": ({"a": 1, "b": 2, "c": 3}, {"batch_size": 2, "sampler": ["c", "a", "b"]}),
    "batch_sampler": (list(range(7)), {"batch_sampler": [[6], [0, 2, 4]]}),
    "collate_fn": (list(range(7)), {"batch_size": 3, "collate_fn": sum, "num_workers": 1}),
    "__getitems__": (Several(), {"batch_size": 3}),
    "worker_init_fn": (Tagged(), {"num_workers": 2, "worker_init_fn": tag, "prefetch_factor": 1}),
    "empty": ([], {"batch_size": 2}),
    "iterable": (Uneven(), {"batch_size": 3}),
    "iterable, no batches": (Uneven(), {"batch_size": None, "num_workers": 3}),
    "iterable, workers": (Uneven(), {"batch_size": 3, "num_workers": 3}),
    "iterable, drop_last": (Uneven(), {"batch_size": 2, "num_workers": 3, "drop_last": True}),
}


@pytest.mark.parametrize(("dataset", "options"), CASES.values(), ids=CASES)
def test_batches_are_torchs_and_so_are_those_of_a_converted_loader(dataset, options):
    theirs = data.DataLoader(dataset, **options)
    expected = read(theirs)
    for ours in DataLoader(dataset, **options), DataLoader.from_loader(theirs):
        assert isinstance(ours, data.DataLoader)
        assert ours.dataset is dataset
        assert read(ours) == expected
        if not isinstance(dataset, data.IterableDataset):
            assert len(ours) == len(iter(ours)) == len(theirs)


def test_a_converted_loader_shuffles_and_resumes():
    def build():
        return DataLoader.from_loader(data.DataLoader(samples.Noisy(20), 4, shuffle=True))

    loader, resumed = build(), build()
    batches = iter(loader)
    first = next(batches)
    resumed.load_state_dict(loader.state_dict())
    rest = read(batches)
    assert read(resumed) == rest
    assert sorted(ids([first, *rest])) == list(range(20)) != ids([first, *rest])


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_changes_no_batch(workers):
    options = {"batch_size": 3, "shuffle": True, "seed": 1, "num_workers": workers}
    pinned = DataLoader(samples.Noisy(), pin_memory=True, **options)
    assert read(pinned) == read(DataLoader(samples.Noisy(), **options))


class Failing(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 1:
            raise KeyError("a bad sample")
        return index


@pytest.mark.parametrize("workers", [0, 1])
def test_a_samples_error_reaches_the_loop_which_may_go_on(workers):
    loader = DataLoader(Failing(), num_workers=workers)
    batches = iter(loader)
    next(batches)
    before = torch.get_rng_state()
    with pytest.raises(KeyError, match="a bad sample"):
        next(batches)
    assert torch.equal(torch.get_rng_state(), before)
    assert (next(batches).item(), loader.position) == (2, 3)
    del batches
    assert (loader.epoch, loader.position) == (1, 0)


def test_the_workers_of_a_dropped_run_are_told_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(data._utils.worker, "MP_STATUS_CHECK_INTERVAL", 60)  # or they look anyway
    loader = DataLoader(samples.Restarting(), num_workers=1, persistent_workers=True)
    manager, others = CheckpointManager(tmp_path, loader=loader), multiprocessing.active_children()
    read(loader)
    (worker,) = set(multiprocessing.active_children()) - set(others)
    worker.terminate = worker.kill  # torch's last resort, which would give status 0 too
    del loader, manager
    gc.collect()
    assert worker.exitcode == 0


class Offset(data.Dataset):
    offset = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + self.offset, os.getpid(), torch.rand(())


def test_forked_persistent_workers_see_a_changed_dataset():
    loader = DataLoader(Offset(), 4, num_workers=2, persistent_workers=True)
    for epoch in loader.epochs(3):
        loader.dataset.offset = 10 * epoch
        assert read(loader)[0][0] == [10 * epoch + index for index in range(4)]


def test_spawned_workers_persist_until_the_dataset_changes():
    options = {"seed": 3, "fingerprint": False}
    spawned = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader, alone = (
        DataLoader(Offset(), 4, **options, **spawned),
        DataLoader(Offset(), 4, **options),
    )
    pids = []
    for offset in 0, 0, 10:
        loader.dataset.offset = alone.dataset.offset = offset
        [(values, pid, noise)], [(expected, _, expected_noise)] = read(loader), read(alone)
        assert (values, noise) == (expected, expected_noise)
        pids.append(pid)
    assert pids[0] == pids[1] != pids[2]


def test_a_spawned_worker_resumes_an_iterable():
    dataset = samples.Restarting()
    dataset.transforms = [samples.draws]  # torch cannot send a torch.Generator to such a worker
    loader = DataLoader(dataset, 2, num_workers=1, fingerprint=False)
    batches = iter(loader)
    next(batches)
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "fingerprint": False}
    resumed = DataLoader(dataset, 2, **options)
    resumed.load_state_dict(loader.state_dict())
    assert read(resumed) == read(batches)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_loader_can_be_copied(clone):
    loader = DataLoader(samples.Noisy(), 3, shuffle=True)
    read(loader)
    assert read(clone(loader)) == read(loader)


class OwnLoop(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Pipe(data.IterDataPipe):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: DataLoader([1], num_workers=1, in_order=False), ValueError, "in_order=False"),
        (
            lambda: DataLoader.from_loader(data.DataLoader([1], num_workers=1, in_order=False)),
            ValueError,
            "in_ord",
        ),
        (lambda: DataLoader(Pipe()), TypeError, "IterDataPipe"),
        (lambda: DataLoader([1], seed=1.5), TypeError, "seed must be an integer"),
        (lambda: DataLoader([1]).epochs("3"), TypeError, "epochs must be an integer"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), ValueError, "mutually exclusive"),
        (lambda: DataLoader.from_loader(OwnLoop([1])), TypeError, "OwnLoop"),
        (lambda: DataLoader.from_loader([1, 2]), TypeError, "list"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(build, error, words):
    with pytest.raises(error, match=words):
        build()
