"""A pass over an iterable dataset: each worker reads its own stream, and they take turns.

A worker's cursor is a snapshot, which is the dataset's own state and that of the random streams,
and the number of samples to read again after it. A dataset without state has no snapshot.
"""

import pickle
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from safeckpt import rng
from safeckpt.data.position.points import Pass
from safeckpt.data.reading import notices, states, workers
from safeckpt.data.reading.changes import Changes, Watch, unsaved_in
from safeckpt.data.reading.samplers import by_process, set_dataset_epoch
from safeckpt.data.reading.task import Task, findings
from safeckpt.data.seeds import reach
from safeckpt.data.seeds.digests import digest_of
from safeckpt.data.seeds.plan import Plan
from safeckpt.data.seeds.streams import Streams
from safeckpt.errors import MismatchError

# A large state, such as a shuffle buffer, is taken once in as many batches as it has such parts.
_SNAPSHOT_BYTES = 8192
_LONGEST_REPLAY = 500
_START = {"batches": 0, "replay": 0, "snapshot": None, "due": 0, "ended": False}


def common_generators(dataset: object) -> list[reach.Found]:
    """An iterable's own generators, which may shuffle the shards that workers then divide."""
    found = reach.generators(dataset, "dataset")
    return [one for one in found if isinstance(one.holder, IterableDataset)]


class _Start(NamedTuple):
    """Comes with each worker's first job of a pass."""

    plan: Plan
    cursor: dict[str, Any]
    changes: Changes | None  # that a persistent worker had made to its dataset
    is_old: bool


class StreamReader(workers.Reader):
    def __init__(self, loader: DataLoader[Any], *here: Any) -> None:
        super().__init__(loader, *here)
        self._size, self._drop_last = loader.batch_size, loader.drop_last
        self._start: _Start | None = None
        self._stream: _Stream | None = None
        self._collating: Streams | None = None
        self._common: list[reach.Found] | None = None

    def start_worker(self, index: int) -> None:
        # A generator that worker_init_fn seeds is meant to differ between workers.
        common = common_generators(self.dataset)
        before = [digest_of(rng.get_state(found.value)) for found in common]
        super().start_worker(index)
        self._common = [
            found
            for found, digest in zip(common, before, strict=True)
            if digest == digest_of(rng.get_state(found.value))
        ]

    def __getitem__(self, job: Any) -> Any:
        """A worker's next batch, if it has one, and what that changes in its cursor."""
        index, sits_out, start = job
        if start is not None:
            self._start, self._stream = start, None
        start, size = self._start, self._size or 1
        assert start is not None
        if sits_out or start.cursor["ended"] or (self._stream and self._stream.has_ended):
            return index, (), {}
        is_first = self._stream is None
        stream = self._stream or self._open(index, start)
        samples = stream.read(size)
        news, stream.news = stream.news, {}
        if self.watch and is_first:
            news["findings"] = stream.findings + findings(
                self.watch, start.plan.epoch, start.is_old
            )
        if self.watch and self.in_worker:
            news["changes"] = self.watch.changes(quick=not stream.has_ended)
        if not samples or (self._drop_last and len(samples) < size):
            return index, (), news
        with self._collating or nullcontext():
            if self._collating:
                self._collating.seed(rng.derive_seed(start.plan.seed, index, stream.batches))
            batch = self.collate_fn(samples if self._size else samples[0])
        return index, (batch,), news

    def _open(self, index: int, start: _Start) -> "_Stream":
        if self.in_worker and self.watch:  # it was kept: give it the seed that a new one gets
            seed = torch.Generator().manual_seed(start.plan.seed)
            base = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=seed)
            workers.set_worker_info("seed", int(base) + index)
        elif self.in_worker:
            is_watched = start.changes is not None and not reach.is_hugging_face(self.dataset)
            self.watch = Watch("dataset", [self.dataset] * is_watched)
            self.watch.apply(start.changes or {})
        # Streams apart from the dataset's, so that reading samples again needs no collating.
        if self.collate_fn not in (default_collate, default_convert):
            held = reach.generators(self.collate_fn, "collate_fn")
            self._collating = Streams(held, lasting=False, loop=self.loop)
        common = common_generators(self.dataset) if self._common is None else self._common
        self._stream = _Stream(self, start, index, common)
        self._stream.resume(start.cursor)
        return self._stream


class _Stream:
    """One worker's samples."""

    def __init__(
        self, reader: workers.Reader, start: _Start, index: int, common: list[reach.Found]
    ) -> None:
        assert reader.watch is not None
        self._dataset, self._watch, self._is_old = reader.dataset, reader.watch, start.is_old
        plan, self._common = start.plan, common
        # What deals one stream out to the ranks needs the same stream on each.
        is_dealt = by_process(self._dataset) and not start.is_old
        self._seed = rng.derive_seed(plan.shard_seed if is_dealt else plan.seed, "worker", index)
        held = reach.generators(self._dataset, "dataset")
        self._streams = Streams(held, lasting=True, guard=not reader.in_worker, loop=reader.loop)
        self._samples: Iterator[Any] = iter(())
        self._stateful: dict[str, Any] = {}
        self.batches = self._replay = self._due = 0
        self.has_ended = False
        self.news: dict[str, Any] = {}  # changes to the cursor that nobody has collected
        self.findings: list[str] = []
        with self._streams.insisting():
            self._streams.seed(self._seed)
            for found in common:
                seed = plan.shard_seed if is_dealt else plan.common_seed
                rng.reseed(found.value, rng.derive_seed(seed, found.path))

    def resume(self, cursor: dict[str, Any]) -> None:
        self.batches, self._replay, self._due = cursor["batches"], cursor["replay"], cursor["due"]
        self._watch.begin_pass()
        with self._streams, self._watch:
            self._iterate({} if cursor["snapshot"] is None else pickle.loads(cursor["snapshot"]))
            left = self._replay - len(self._take(min(self._replay, 1)))
            if sum(1 for _ in islice(self._samples, left)) < left:
                raise MismatchError(
                    f"The dataset ended before the {self._replay} samples that it had given when "
                    f"the loader was saved. Use the same data, or {notices.START_OVER}"
                )
        self._watch.read_more()

    def _iterate(self, snapshot: dict[str, Any]) -> None:
        """In torchdata's order: the dataset's state, ``iter()``, and then the iterator's state."""
        dataset = self._dataset
        if "dataset" in snapshot:
            self._streams.set_state(snapshot["random"])
            dataset.load_state_dict(snapshot["dataset"])
        iterator = iter(dataset)
        if "iterator" in snapshot:
            iterator.load_state_dict(snapshot["iterator"])
            self._streams.set_state(snapshot["random"])
        if snapshot:
            self._common = []
        if states.has_whole_state(dataset) and (iterator is not dataset or self._is_old):
            self._stateful["dataset"] = dataset
        if states.has_whole_state(iterator) and not self._is_old:
            self._stateful["iterator"] = iterator
        self._samples = iterator if self._is_old else states.only_next(iterator)
        if self._is_old and states.rewinds(iterator):
            self.findings.append(notices.old_order(type(dataset).__name__, notices.REWOUND))
        elif self._is_old and by_process(dataset) and reach.generators(dataset):
            fault = "gave each rank a stream of its own"
            self.findings.append(notices.old_order(type(dataset).__name__, fault))

    def read(self, size: int) -> list[Any]:
        with self._streams, self._watch:
            samples = self._take(size)
            if self._stateful and reach.is_hugging_face(self._dataset):
                self._dataset.load_state_dict({})  # or later passes of the epoch resume too
            self.batches += 1
            self._replay += len(samples)
            self.news.update(batches=self.batches, replay=self._replay)
            if len(samples) < size:
                # Not its state: that of an exhausted dataset may mean the start of the next pass.
                self.has_ended = self.news["ended"] = True
            elif self._stateful and self.batches >= self._due:
                self._snapshot()
        return samples

    def _take(self, size: int) -> list[Any]:
        if not self._common or not size:
            return list(islice(self._samples, size))
        # The shards are divided once a sample has come. From here on, workers must differ.
        first = list(islice(self._samples, 1))
        for found in self._common:
            rng.reseed(found.value, rng.derive_seed(self._seed, found.path))
        self._common = []
        return first and first + list(islice(self._samples, size - 1))

    def _snapshot(self) -> None:
        # Pickled at once, since the dataset goes on changing what it returned.
        state = {name: each.state_dict() for name, each in self._stateful.items()}
        random_state = self._streams.state()
        snapshot = pickle.dumps({**state, "random": random_state})
        parts = (len(snapshot) - len(pickle.dumps(random_state))) // _SNAPSHOT_BYTES
        self._replay, self._due = 0, self.batches + 1 + min(parts, _LONGEST_REPLAY)
        self.news.update(replay=0, snapshot=snapshot, due=self._due)


class StreamPass:
    """Gives each batch, with the position and the cursor after it."""

    def __init__(self, loader: DataLoader[Any], task: Task) -> None:
        one, plan, readers = task.one, task.plan, max(loader.num_workers, 1)
        check_layout(one, loader.num_workers, plan.world_size)
        self._task, self._position = task, one.position
        self._cursor = cursor = one.cursor or {
            **states.RULES,
            "num_workers": loader.num_workers,
            "world_size": plan.world_size,
            "next": 0,
            "workers": [dict(_START) for _ in range(readers)],
        }
        self._results: Iterator[Any] = iter(())
        set_dataset_epoch(loader.dataset, plan, task.loop)
        if has_ended(cursor):
            return
        began: list[Any] = task.workers_began or [None] * readers
        is_old = states.is_of_first_release(cursor)
        starts = {
            index: _Start(plan, each, began[index], is_old)
            for index, each in enumerate(cursor["workers"])
        }
        first = cursor["next"]
        jobs = ((n % readers, n < first, starts.pop(n, None)) for n in count())
        unsaved = [unsaved_in(changes) for changes in task.workers_began]
        if not any(each.numbers or each.iterators for each in unsaved):
            task.pool.forget_streams()
        reader = StreamReader(loader, task.dataset, task.loop)
        self._results = task.pool.run(loader, reader, jobs, plan.seed, self)
        for each in unsaved if task.pool.are_new else ():
            if each.numbers:
                task.tell(notices.unsaved(each.numbers))

    def __next__(self) -> tuple[Any, int, dict[str, Any]]:
        cursors, task = list(self._cursor["workers"]), self._task
        while not all(cursor["ended"] for cursor in cursors):
            index, batches, news = next(self._results)
            if (changes := news.pop("changes", None)) is not None and task.workers:
                task.workers[index] = changes
            for text in news.pop("findings", ()):
                task.tell(text)
            cursors[index] = {**cursors[index], **news}
            if batches:
                after = {"workers": cursors, "next": (index + 1) % len(cursors)}
                self._cursor, self._position = {**self._cursor, **after}, self._position + 1
                return batches[0], self._position, self._cursor
        raise StopIteration


def has_ended(cursor: dict[str, Any] | None) -> bool:
    return cursor is not None and all(worker["ended"] for worker in cursor["workers"])


def check_layout(one: Pass, num_workers: int, world_size: int) -> None:
    for name, now in ("num_workers", num_workers), ("world_size", world_size):
        if one.cursor and one.cursor[name] != now and not has_ended(one.cursor):
            raise MismatchError(
                f"The loader was saved {one.position} batches into epoch {one.epoch} of an "
                f"iterable dataset with {name}={one.cursor[name]}, and has {name}={now} now. The "
                "dataset divides its samples by that number, so finish the epoch with the old "
                f"one, or {notices.START_OVER}"
            )
