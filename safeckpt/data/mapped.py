"""A pass over a map-style dataset: every batch is read under a seed of its own."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader

from safeckpt.data import reach
from safeckpt.data.persistent import Pool
from safeckpt.data.places import Pass
from safeckpt.data.plan import Plan, set_dataset_epoch
from safeckpt.data.sampling import Indices
from safeckpt.data.seeding import Streams
from safeckpt.data.state import START_OVER
from safeckpt.data.workers import Reader, set_worker_info
from safeckpt.errors import MismatchError
from safeckpt.rng import derive_seed


class MapReader(Reader):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.batched = loader.batch_sampler is not None
        self._streams: Streams | None = None

    def seeded(self) -> Streams:
        if self._streams is None:  # not before, since worker_init_fn may add generators
            held = reach.generators({"dataset": self.dataset, "collate_fn": self.collate_fn})
            self._streams = Streams(held, lasting=False, guard=not self.in_worker)
        return self._streams

    def fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self.batched:
            return dataset[indices]
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    def __getitem__(self, task: Any) -> Any:
        seed, indices, position, offset = task
        streams = self.seeded()
        if self.in_worker:
            set_worker_info("seed", seed >> 1)
        with streams:
            streams.seed(seed)
            return self.collate_fn(self.fetch(indices)), position, offset


class _Tasks:
    def __init__(self, indices: Indices, seed: int, position: int) -> None:
        self._indices, self._seed, self._position = indices, seed, position

    def __iter__(self) -> "_Tasks":
        return self

    def __next__(self) -> Any:
        indices, offset = next(self._indices)
        seed = derive_seed(self._seed, self._position)
        self._position += 1
        return seed, indices, self._position, offset


class MapPass:
    """Hands out the batches of a pass, and keeps its position and cursor up to date."""

    def __init__(self, loader: DataLoader[Any], one: Pass, plan: Plan, pool: Pool) -> None:
        set_dataset_epoch(loader.dataset, plan)
        self._pass, self._length = one, length_of(loader.dataset)
        check_length(one, self._length)
        indices = Indices(loader, plan, one.position, one.cursor["offset"] if one.cursor else 0)
        tasks = _Tasks(indices, plan.seed, one.position)
        self._results = pool.run(loader, MapReader(loader), tasks, plan.seed, self)

    def __next__(self) -> Any:
        batch, self._pass.position, offset = next(self._results)
        self._pass.cursor = {"offset": offset, "length": self._length}
        return batch


def length_of(dataset: object) -> int | None:
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):  # a wrapper of something without a length
        return None


def check_length(one: Pass, length: int | None) -> None:
    if one.cursor and one.cursor["length"] != length:
        raise MismatchError(
            f"The loader was saved {one.position} batches into epoch {one.epoch}, over a dataset "
            f"of {one.cursor['length']} samples, and the dataset has {length} now. Use the same "
            f"data, or {START_OVER}"
        )
