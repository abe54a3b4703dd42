"""A pass over a map-style dataset: every batch is read under a seed of its own."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from safeckpt.data.position.points import Pass
from safeckpt.data.reading import notices
from safeckpt.data.reading.changes import Changes, Watch
from safeckpt.data.reading.plain import length_of
from safeckpt.data.reading.samplers import set_dataset_epoch
from safeckpt.data.reading.sampling import Indices
from safeckpt.data.reading.states import RULES, is_of_first_release
from safeckpt.data.reading.task import Task
from safeckpt.data.reading.workers import Reader, set_worker_info
from safeckpt.data.seeds import reach
from safeckpt.data.seeds.streams import Streams
from safeckpt.errors import MismatchError
from safeckpt.rng import derive_seed


class MapReader(Reader):
    def __init__(self, loader: DataLoader[Any], *here: Any) -> None:
        super().__init__(loader, *here)
        self.batched = loader.batch_sampler is not None
        self._streams: Streams | None = None

    def seeded(self) -> Streams:
        if self._streams is None:  # not before, since worker_init_fn may add generators
            held = reach.generators({"dataset": self.dataset, "collate_fn": self.collate_fn})
            self._streams = Streams(held, lasting=False, guard=not self.in_worker, loop=self.loop)
        return self._streams

    def fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self.batched:
            return dataset[indices]
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    def __getitem__(self, job: Any) -> Any:
        """``began`` comes with each worker's first batch: the changes that it starts from."""
        seed, indices, note, began = job
        watch = self.watch = self.watch or Watch("dataset", [self.dataset], may_cache=True)
        if began is not None:
            if self.in_worker:
                watch.apply(began)
            watch.begin_pass()
        streams = self.seeded()
        if self.in_worker:
            set_worker_info("seed", seed >> 1)
        with streams, watch:
            streams.seed(seed)
            batch = self.collate_fn(self.fetch(indices))
        return batch, note, watch.changes() or None


class Progress:
    """The parts of a cursor that cost too much to take at every batch. A save asks for them."""

    def __init__(self, indices: Indices, task: Task, has_workers: bool) -> None:
        self._indices, self._task, self._has_workers = indices, task, has_workers
        self.read: int | None = None  # the position of the last batch, unless another pass came

    def leave(self) -> None:
        """Another pass is about to use the sampler and the dataset."""
        self.read = None
        self._indices.leave()

    def complete(self, cursor: dict[str, Any], position: int) -> None:
        if state := self._indices.state_at(position):
            cursor["sampler"] = state
        if "readers" in cursor and self.read == position and not self._has_workers:
            cursor["readers"] = [self._task.dataset.changes()]  # the loop may have changed it too


def resolved(one: Pass) -> Pass:
    """With a cursor that refers to nothing live."""
    if not one.cursor or "progress" not in one.cursor:
        return one
    cursor = dict(one.cursor)
    cursor.pop("progress").complete(cursor, one.position)
    return one._replace(cursor=cursor)


class MapPass:
    """Gives each batch, with the position and the cursor after it."""

    def __init__(self, loader: DataLoader[Any], task: Task) -> None:
        one, self._task = task.one, task
        set_dataset_epoch(loader.dataset, task.plan, task.loop)
        length, cursor = length_of(loader.dataset), one.cursor or {}
        check_length(one, length)
        self.progress: Progress | None = None
        self._results: Iterator[Any] = iter(())
        if cursor and cursor["length"] != length:
            return  # its last batch was given, before the dataset changed
        indices = Indices(loader, task)
        self.progress = Progress(indices, task, loader.num_workers > 0)
        self._last = min(filter(None, (task.limit, indices.last)), default=None)
        self._fixed: dict[str, Any] = {"length": length, "progress": self.progress}
        if not is_of_first_release(one.cursor):
            self._fixed |= {**RULES, "ranks": indices.layout, "order": indices.order}
        self._readers = self._as_saved(loader, cursor)
        began = list(self._readers)
        if not loader.num_workers:
            if any(began):
                task.dataset.apply(began[0])
            began = [{}]
        jobs = _Jobs(indices, task.plan.seed, one.position, began)
        stop = None if task.limit is None else max(task.limit - one.position, 0)
        reader = MapReader(loader, task.dataset, task.loop)
        self._results = task.pool.run(loader, reader, islice(jobs, stop), task.plan.seed, self)

    def _as_saved(self, loader: DataLoader[Any], cursor: dict[str, Any]) -> list[Changes]:
        """What each reader has changed in its dataset. Batch ``n`` is read by ``n % readers``."""
        count, saved = max(loader.num_workers, 1), cursor.get("readers", ())
        if len(saved) == count:
            return list(saved)
        if saved:
            name = type(loader.dataset).__name__
            self._task.tell(notices.other_workers(name, len(saved), loader.num_workers))
        return list(self._task.workers_began) or [{}] * count

    def __next__(self) -> tuple[Any, int, dict[str, Any]]:
        batch, (position, offset, digest), changes = next(self._results)
        assert self.progress
        self.progress.read = position
        cursor = {**self._fixed, "offset": offset}
        if digest is not None:
            cursor["digest"] = digest
        if position == self._last:
            cursor["last"] = True
        index = (position - 1) % len(self._readers)
        if changes or self._readers[index]:
            self._readers[index] = changes or {}
            if self._task.workers:
                self._task.workers[index] = changes or {}
        if any(self._readers):
            cursor["readers"] = list(self._readers)
        return batch, position, cursor


class _Jobs:
    """Not a generator, which an error of the sampler's would end."""

    def __init__(self, indices: Indices, seed: int, position: int, began: list[Changes]) -> None:
        self._indices, self._seed, self._position = indices, seed, position
        self._began, self._count = dict(enumerate(began)), len(began)

    def __iter__(self) -> "_Jobs":
        return self

    def __next__(self) -> Any:
        indices, offset, digest = next(self._indices)
        seed = derive_seed(self._seed, self._position)
        began = self._began.pop(self._position % self._count, None)
        self._position += 1
        return seed, indices, (self._position, offset, digest), began


def check_length(one: Pass, length: int | None) -> None:
    cursor = one.cursor
    if not cursor or cursor["length"] == length or cursor.get("last"):
        return
    if is_of_first_release(cursor) and cursor["length"] and cursor["offset"] >= cursor["length"]:
        return
    raise MismatchError(
        f"The loader was saved {one.position} batches into epoch {one.epoch}, over a dataset "
        f"of {cursor['length']} samples, and the dataset has {length} now. Use the same "
        f"data, or {notices.START_OVER}"
    )
