"""What samplers and datasets change in themselves, and what the loop changes in them."""

import itertools
import random
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils import data

import safeckpt
from safeckpt import CheckpointWarning, DataLoader, MismatchError
from tests.compatibility.passes import Counting, Queue
from tests.data import shapes
from tests.data.samples import plain, read

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

PERSISTENT = {"num_workers": 1, "persistent_workers": True}


def stream(dataset, **options):
    return DataLoader(dataset, None, fingerprint=False, **options)


def assert_exact(build, after_batch=lambda loader, batch: None, every=1):
    def run(state=None):
        loader, seen, saves = build(), [], []
        if state:
            loader.load_state_dict(state)
        for _ in loader.epochs(2):
            for batch in loader:
                seen.append(plain(batch))
                after_batch(loader, seen[-1])
                saves.append((len(seen), loader.state_dict()))
            saves.append((len(seen), loader.state_dict()))
        return seen, saves

    seen, saves = run()
    for count, state in saves[::every]:
        assert run(state)[0] == seen[count:], count
    return seen


class ByLoss(data.Sampler):
    """Gives whichever sample the loop has found hardest. Its scores are out of sight."""

    def __init__(self):
        scores = dict.fromkeys(range(9), 9.0)
        self.scores, self.given, self.start = lambda: scores, 0, 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < 8:
            self.given += 1
            yield max(self.scores(), key=self.scores().get)

    def state_dict(self):
        return {"scores": dict(self.scores()), "given": self.given}

    def load_state_dict(self, state):
        self.scores().update(state["scores"])
        self.start = state["given"]


def rescore(loader, batch):
    for index in batch:
        loader.sampler.scores()[index] *= 0.3 + index / 20


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_follows_training_resumes_from_its_own_state(workers):
    options = {"num_workers": workers, "fingerprint": False}
    seen = assert_exact(
        lambda: DataLoader(range(9), 2, sampler=ByLoss(), **options), rescore, 1 + 2 * workers
    )
    assert len(set(map(tuple, seen))) > 2


def test_one_without_state_is_warned_of_when_it_gives_another_order():
    class Unrepeatable:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 1000))

    first, second = (DataLoader(range(1000), 8, sampler=Unrepeatable()) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    with pytest.warns(CheckpointWarning, match="Unrepeatable gave another order"):
        read(second)


def test_torchdatas_samplers_resume_exactly():
    from torchdata.stateful_dataloader import sampler

    rows = range(7)
    for options in (
        lambda: {"batch_size": 2, "sampler": sampler.RandomSampler(rows)},
        lambda: {"batch_size": 2, "sampler": sampler.StatefulDistributedSampler(rows, 1, 0)},
        lambda: {"batch_sampler": sampler.BatchSampler(sampler.RandomSampler(rows), 2, False)},
    ):
        seen = assert_exact(lambda options=options: DataLoader(rows, **options()))
        assert sorted(itertools.chain(*seen)) == sorted([*rows, *rows])


def test_a_sampler_that_is_registered_too_is_exact(tmp_path):
    def run(root, stop):
        loader, seen = DataLoader(range(22), 2, sampler=Queue()), []
        with safeckpt.CheckpointManager(root, loader=loader, objects={"s": loader.sampler}) as ckpt:
            ckpt.restore()
            for _ in loader.epochs(3):
                for batch in loader:
                    seen.append(batch.tolist())
                    ckpt.step()
                    if ckpt.global_step == stop:
                        return seen
        return seen

    assert run(tmp_path / "a", 6) + run(tmp_path / "a", None) == run(tmp_path / "b", None)


def test_persistent_workers_keep_their_count_and_see_what_the_loop_changes():
    class Scaled(Counting):
        scale = 1

        def __iter__(self):
            return (self.scale * row for row in super().__iter__())

    expected = data.DataLoader(Counting(), None)
    loader = stream(Scaled(), **PERSISTENT)
    for epoch in loader.epochs(3):
        loader.dataset.scale = 10**epoch
        assert read(loader) == [10**epoch * row for row in expected]
    loader.dataset.passes = 1  # the loop's value wins over the worker's
    assert read(loader) == [100 * row for row in random.Random(2).sample(range(8), 8)]


class WithHandle(Counting):
    handle = None

    def __iter__(self):
        self.handle = self.handle or threading.Lock()
        return super().__iter__()


class Endless(data.IterableDataset):
    rows = None

    def __iter__(self):
        self.rows = self.rows or itertools.count()
        return itertools.islice(self.rows, 3)


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["here", "in a worker"])
def test_a_count_beside_something_unsavable_lasts_and_a_resume_says_that_it_cannot(options):
    loader, theirs = stream(WithHandle(), **options), data.DataLoader(WithHandle(), None)
    assert [read(loader) for _ in range(2)] == [read(theirs) for _ in range(2)]
    resumed = stream(WithHandle(), **options)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(CheckpointWarning, match=r"WithHandle\.passes starts over"):
        read(resumed)


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["here", "in a worker"])
def test_an_iterator_that_outlasts_its_pass_goes_on_and_is_warned_of(options):
    loader = stream(Endless(), **options)
    with pytest.warns(CheckpointWarning, match=r"Endless\.rows is an iterator") as caught:
        assert [row for _ in range(3) for row in loader] == list(range(9))
    assert [each.category for each in caught].count(CheckpointWarning) == 1


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["here", "in a worker"])
def test_a_flag_does_not_come_back_without_its_file(tmp_path, options):
    class Lazy(Counting):
        is_open = False

        def __iter__(self):
            if not self.is_open:
                self.file, self.is_open = (tmp_path / "rows").open("w"), True
            assert not self.file.closed
            return super().__iter__()

    seen = assert_exact(lambda: stream(Lazy(), **options), every=8)
    assert seen[:8] != seen[8:]


def test_a_map_style_datasets_place_in_an_open_file_is_not_restored(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(6)))

    class Seeking(data.Dataset):
        def __init__(self):
            self.file, self.at = (tmp_path / "rows").open("rb"), 0

        def __len__(self):
            return 6

        def __getitem__(self, index):
            if index != self.at:
                self.file.seek(index)
            self.at = index + 1
            return self.file.read(1)[0]

    assert assert_exact(lambda: DataLoader(Seeking(), None)) == [*range(6), *range(6)]


def test_what_a_dataset_only_looks_at_is_left_alone():
    class Looking(Counting):
        def __init__(self):
            self.trainer = SimpleNamespace(step=0, losses=[])

    def train(loader):
        loader.dataset.trainer.step += 1
        loader.dataset.trainer.losses.append(1.0)

    first, resumed = stream(Looking()), stream(Looking())
    for _ in first.epochs(2):
        for _ in first:
            train(first)
            state = first.state_dict()
    resumed.dataset.trainer.step = 99
    resumed.load_state_dict(state)
    read(resumed)
    assert vars(resumed.dataset.trainer) == {"step": 99, "losses": []}


def test_another_worker_count_is_warned_of_if_the_workers_had_changed_their_datasets():
    first = DataLoader(shapes.CountingRows(6), 2, num_workers=2, fingerprint=False)
    batches, resumed = iter(first), DataLoader(shapes.CountingRows(6), 2, fingerprint=False)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    with pytest.warns(CheckpointWarning, match="num_workers=0 those changes start over"):
        assert len(read(resumed)) == 2


@pytest.mark.parametrize(
    "options",
    [
        lambda size: {"batch_size": 4, "shuffle": True},
        lambda size: {"batch_size": 3, "drop_last": True},
        lambda size: {
            "batch_size": 2,
            "sampler": torch.utils.data.RandomSampler(range(size), num_samples=6),
        },
        lambda size: {"batch_sampler": [[n, n + 1] for n in range(0, size, 2)]},
    ],
)
def test_more_data_is_accepted_after_a_save_on_an_epochs_last_batch_and_not_before(options):
    def build(size):
        return DataLoader(range(size), **options(size), seed=0, fingerprint=False)

    small, large = build(10), build(14)
    *_, before, last = [small.state_dict() for _ in small.epochs(1) for _ in small]
    expected = [read(large) for _ in large.epochs(2)][1]
    resumed = build(14)
    with pytest.raises(MismatchError, match=r"10 samples.*14 now"):
        resumed.load_state_dict(before)
    resumed.load_state_dict(last)
    assert [read(resumed) for _ in resumed.epochs(2)] == [[], expected]
