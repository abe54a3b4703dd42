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
from safeckpt.data.places import Pass
from safeckpt.data.plan import Plan, set_epoch
from safeckpt.data.seeding import Streams
from safeckpt.errors import MismatchError

# A large state, such as a shuffle buffer, is taken once in as many batches as it has such parts.
_SNAPSHOT_BYTES = 8192
_LONGEST_REPLAY = 500
_START = {"batches": 0, "replay": 0, "snapshot": None, "ended": False}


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

    def start_worker(self, index: int) -> None:
        # As in torch, the workers' seeds are one base seed plus their ids.
        workers.set_worker_info("seed", (self._plan.seed >> 2) + index)
        super().start_worker(index)

    def __getitem__(self, task: Any) -> Any:
        """A worker's next batch and its cursor after that. No batch, if it ended or sits out."""
        index, sits_out = task
        if sits_out or self._cursors[index]["ended"]:
            return index, (), None
        if self._stream is None:
            self._stream = _Stream(self, self._plan, index, self._cursors[index])
            self._collate = self._collating()
        stream = self._stream
        samples = stream.read(self._size or 1)
        if not samples or (self._drop_last and len(samples) < (self._size or 1)):
            return index, (), {"ended": True}
        with self._collate or nullcontext():
            if self._collate:
                self._collate.seed(rng.derive_seed(self._plan.seed, index, stream.batches))
            batch = self.collate_fn(samples if self._size else samples[0])
        return index, (batch,), stream.news

    def _collating(self) -> Streams | None:
        # Streams apart from the dataset's, so that reading samples again needs no collating.
        if self.collate_fn in (default_collate, default_convert):
            return None
        return Streams(reach.generators(self.collate_fn, "collate_fn"), lasting=False)


class _Stream:
    """One worker's samples."""

    def __init__(
        self, reader: workers.Reader, plan: Plan, index: int, cursor: dict[str, Any]
    ) -> None:
        self._dataset = dataset = reader.dataset
        self._stateful = is_stateful(dataset)
        self._seed = rng.derive_seed(plan.seed, "worker", index)
        self._common = common_generators(dataset)
        held = reach.generators(dataset, "dataset")
        self._streams = Streams(held, lasting=True, guard=not reader.in_worker)
        self.batches, self._replay, self._due = cursor["batches"], cursor["replay"], 0
        self.news: dict[str, Any] = {}  # what the last read changed in the cursor
        with self._streams:
            self._streams.seed(self._seed)
            for found in self._common:
                rng.reseed(found.value, rng.derive_seed(plan.common_seed, found.path))
            if cursor["snapshot"] is not None:
                snapshot = pickle.loads(cursor["snapshot"])
                self._common, self._due = [], cursor["due"]
                self._streams.set_state(snapshot["random"])
                dataset.load_state_dict(snapshot["dataset"])
            self._samples: Iterator[Any] = iter(dataset)
            if self._replay:
                self._take(1)
                if sum(1 for _ in islice(self._samples, self._replay - 1)) < self._replay - 1:
                    raise MismatchError(
                        f"The dataset ended before the {self._replay} samples that it had given "
                        "when the loader was saved. Use the same data, or restore with this "
                        "loader's name in skip=[...] to start its epochs over."
                    )

    def read(self, size: int) -> list[Any]:
        with self._streams:
            samples = self._take(size)
            self.batches += 1
            self._replay += len(samples)
            self.news = {"batches": self.batches, "replay": self._replay}
            if len(samples) < size:
                # Not its state: that of an exhausted dataset may mean the start of the next pass.
                self._samples, self.news["ended"] = iter(()), True
            elif self._stateful and self.batches >= self._due:
                self._snapshot()
        return samples

    def _take(self, size: int) -> list[Any]:
        if not self._common:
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
            "workers": [_START] * readers,
        }
        streams = Streams([], lasting=False)
        with streams:
            streams.seed(plan.common_seed)
            set_epoch(loader.dataset, plan.epoch)
        first = cursor["next"]
        tasks = ((number % readers, number < first) for number in count())
        reader = StreamReader(loader, plan, cursor["workers"])
        self._results = workers.start(workers.driver(loader, reader, tasks, plan.seed))

    def __next__(self) -> Any:
        cursors = list(self._cursor["workers"])
        while not all(cursor["ended"] for cursor in cursors):
            index, batches, news = next(self._results)
            cursors[index] = {**cursors[index], **(news or {})}
            if batches:
                after = {"workers": cursors, "next": (index + 1) % len(cursors)}
                self._pass.cursor = self._cursor = {**self._cursor, **after}
                self._pass.position += 1
                return batches[0]
        raise StopIteration


def check_layout(one: Pass, num_workers: int, world_size: int) -> None:
    for name, now in ("num_workers", num_workers), ("world_size", world_size):
        if one.cursor and one.cursor[name] != now:
            raise MismatchError(
                f"The loader was saved {one.position} batches into epoch {one.epoch} of an "
                f"iterable dataset with {name}={one.cursor[name]}, and has {name}={now} now. The "
                "dataset divides its samples by that number, so finish the epoch with the old "
                "one, or restore with this loader's name in skip=[...] to start its epochs over."
            )


def convert_snapshots(place: dict[str, Any] | None, convert: Any) -> None:
    """Snapshots are pickles in memory, and plain trees in a saved state."""
    for one in place["passes"] if place else ():
        for cursor in one["cursor"]["workers"] if one["cursor"] else ():
            if cursor["snapshot"] is not None:
                cursor["snapshot"] = convert(cursor["snapshot"])
