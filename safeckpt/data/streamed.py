"""A pass over an iterable dataset: each worker reads its own stream, and they take turns.

A worker's cursor is a snapshot, which is the dataset's own state and that of the random streams,
and the number of samples to read again after it. A dataset without state has no snapshot.
"""

import pickle
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from safeckpt import rng
from safeckpt.data import reach, workers
from safeckpt.data.fingerprint import digest_of
from safeckpt.data.places import Pass
from safeckpt.data.plan import Plan, set_dataset_epoch
from safeckpt.data.seeding import Streams
from safeckpt.data.state import START_OVER
from safeckpt.errors import MismatchError

# A large state, such as a shuffle buffer, is taken once in as many batches as it has such parts.
_SNAPSHOT_BYTES = 8192
_LONGEST_REPLAY = 500
_START = {"batches": 0, "replay": 0, "snapshot": None, "due": 0, "ended": False}


def common_generators(dataset: object) -> list[reach.Found]:
    """An iterable's own generators, which may shuffle the shards that workers then divide."""
    found = reach.generators(dataset, "dataset")
    return [one for one in found if isinstance(one.holder, IterableDataset)]


def is_stateful(dataset: object) -> bool:
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return False
    # The state of a shuffled Hugging Face dataset leaves out what is in the buffer.
    kinds = {type(found.value).__name__ for found in reach.reachable(dataset)}
    return "BufferShuffledExamplesIterable" not in kinds


class StreamReader(workers.Reader):
    def __init__(self, loader: DataLoader[Any], plan: Plan, cursors: list[dict[str, Any]]) -> None:
        super().__init__(loader)
        self._size, self._drop_last = loader.batch_size, loader.drop_last
        self._plan, self._cursors = plan, cursors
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

    def __getitem__(self, task: Any) -> Any:
        """A worker's next batch, if it has one, and what that changes in its cursor."""
        index, sits_out = task
        if sits_out or self._cursors[index]["ended"]:
            return index, (), {}
        stream, size = self._stream or self._start(index), self._size or 1
        samples = stream.read(size)
        if not samples or (self._drop_last and len(samples) < size):
            return index, (), {"ended": True}
        with self._collating or nullcontext():
            if self._collating:
                self._collating.seed(rng.derive_seed(self._plan.seed, index, stream.batches))
            batch = self.collate_fn(samples if self._size else samples[0])
        news, stream.news = stream.news, {}
        return index, (batch,), news

    def _start(self, index: int) -> "_Stream":
        # Streams apart from the dataset's, so that reading samples again needs no collating.
        if self.collate_fn not in (default_collate, default_convert):
            held = reach.generators(self.collate_fn, "collate_fn")
            self._collating = Streams(held, lasting=False)
        common = common_generators(self.dataset) if self._common is None else self._common
        self._stream = _Stream(self, self._plan, index, common)
        self._stream.resume(self._cursors[index])
        return self._stream


class _Stream:
    """One worker's samples."""

    def __init__(self, reader: workers.Reader, plan: Plan, index: int, common: list[reach.Found]):
        self._dataset = reader.dataset
        self._stateful = is_stateful(self._dataset)
        self._seed, self._common = rng.derive_seed(plan.seed, "worker", index), common
        held = reach.generators(self._dataset, "dataset")
        self._streams = Streams(held, lasting=True, guard=not reader.in_worker)
        self._samples: Iterator[Any] = iter(())
        self.batches = self._replay = self._due = 0
        self.news: dict[str, Any] = {}  # changes to the cursor that nobody has collected
        with self._streams:
            self._streams.seed(self._seed)
            for found in common:
                rng.reseed(found.value, rng.derive_seed(plan.common_seed, found.path))

    def resume(self, cursor: dict[str, Any]) -> None:
        self.batches, self._replay, self._due = cursor["batches"], cursor["replay"], cursor["due"]
        with self._streams:
            if cursor["snapshot"] is not None:
                snapshot = pickle.loads(cursor["snapshot"])
                self._common = []
                self._streams.set_state(snapshot["random"])
                self._dataset.load_state_dict(snapshot["dataset"])
            self._samples = iter(self._dataset)
            left = self._replay - len(self._take(min(self._replay, 1)))
            if sum(1 for _ in islice(self._samples, left)) < left:
                raise MismatchError(
                    f"The dataset ended before the {self._replay} samples that it had given when "
                    f"the loader was saved. Use the same data, or {START_OVER}"
                )

    def read(self, size: int) -> list[Any]:
        with self._streams:
            samples = self._take(size)
            if self._stateful and reach.is_hugging_face(self._dataset):
                self._dataset.load_state_dict({})  # or later passes of the epoch resume too
            self.batches += 1
            self._replay += len(samples)
            self.news.update(batches=self.batches, replay=self._replay)
            if len(samples) < size:
                # Not its state: that of an exhausted dataset may mean the start of the next pass.
                self._samples, self.news["ended"] = iter(()), True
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
        state = self._dataset.state_dict()
        random_state = self._streams.state()
        snapshot = pickle.dumps({"dataset": state, "random": random_state})
        parts = (len(snapshot) - len(pickle.dumps(random_state))) // _SNAPSHOT_BYTES
        self._replay, self._due = 0, self.batches + 1 + min(parts, _LONGEST_REPLAY)
        self.news.update(replay=0, snapshot=snapshot, due=self._due)


class StreamPass:
    """Hands out the batches of a pass, and keeps its position and cursor up to date."""

    def __init__(self, loader: DataLoader[Any], one: Pass, plan: Plan) -> None:
        check_layout(one, loader.num_workers, plan.world_size)
        readers = max(loader.num_workers, 1)
        self._pass = one
        self._cursor = cursor = one.cursor or {
            "num_workers": loader.num_workers,
            "world_size": plan.world_size,
            "next": 0,
            "workers": [dict(_START) for _ in range(readers)],
        }
        set_dataset_epoch(loader.dataset, plan)
        first = cursor["next"]
        tasks = ((number % readers, number < first) for number in count())
        reader = StreamReader(loader, plan, cursor["workers"])
        self._results = workers.run(loader, reader, tasks, plan.seed)

    def __next__(self) -> Any:
        cursors = list(self._cursor["workers"])
        while not all(cursor["ended"] for cursor in cursors):
            index, batches, news = next(self._results)
            cursors[index] = {**cursors[index], **news}
            if batches:
                after = {"workers": cursors, "next": (index + 1) % len(cursors)}
                self._pass.cursor = self._cursor = {**self._cursor, **after}
                self._pass.position += 1
                return batches[0]
        raise StopIteration


def has_ended(cursor: dict[str, Any] | None) -> bool:
    return cursor is not None and all(worker["ended"] for worker in cursor["workers"])


def check_layout(one: Pass, num_workers: int, world_size: int) -> None:
    for name, now in ("num_workers", num_workers), ("world_size", world_size):
        if one.cursor and one.cursor[name] != now:
            raise MismatchError(
                f"The loader was saved {one.position} batches into epoch {one.epoch} of an "
                f"iterable dataset with {name}={one.cursor[name]}, and has {name}={now} now. The "
                "dataset divides its samples by that number, so finish the epoch with the old "
                f"one, or {START_OVER}"
            )
