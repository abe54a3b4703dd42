"""Running a reader's jobs through torch's loader, which brings the workers and the pinning."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from safeckpt.data.reading.changes import Watch
from safeckpt.data.seeds.threads import LoopThread
from safeckpt.signals.workers import shield_worker, starting_workers
from safeckpt.torch_private.workers import keep_queues_open


class Reader(Dataset[Any]):
    """What torch takes for the dataset: an index is a job, and the item is a whole batch."""

    def __init__(
        self, loader: DataLoader[Any], watch: Watch | None = None, loop: LoopThread | None = None
    ) -> None:
        # A worker makes a watch of its own, and has no training loop.
        self.watch, self.loop = (None, None) if loader.num_workers else (watch, loop)
        self.dataset: Any = loader.dataset
        self.collate_fn = loader.collate_fn
        self.in_worker = False
        self._worker_init_fn = loader.worker_init_fn

    def start_worker(self, index: int) -> None:
        shield_worker()
        self.in_worker = True
        set_worker_info("dataset", self.dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(index)


def set_worker_info(name: str, value: object) -> None:
    object.__setattr__(get_worker_info(), name, value)  # it is frozen


def driver(
    loader: DataLoader[Any], reader: Reader, jobs: Iterable[Any], seed: int, **changes: Any
) -> DataLoader[Any]:
    """A torch loader that hands ``jobs`` to the workers in turn, with ``loader``'s settings."""
    names = "num_workers", "pin_memory", "pin_memory_device"
    of_workers = "timeout", "multiprocessing_context", "prefetch_factor"
    options = {
        name: getattr(loader, name) for name in names + of_workers * bool(loader.num_workers)
    }
    return _Driver(
        reader,
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        worker_init_fn=reader.start_worker,
        generator=torch.Generator().manual_seed(seed),
        **{**options, **changes},
    )


def run(
    loader: DataLoader[Any], reader: Reader, jobs: Iterable[Any], seed: int, **changes: Any
) -> Iterator[Any]:
    """The results of ``jobs``, in order."""
    if not loader.num_workers and not loader.pin_memory:
        # Torch has nothing to add, and skipping its bookkeeping pays for part of the seeding.
        return map(reader.__getitem__, jobs)
    return start(driver(loader, reader, jobs, seed, **changes))


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    if not loader.num_workers:
        return iter(loader)
    with starting_workers():
        iterator = iter(loader)
    keep_queues_open(iterator)
    return iterator


class _Driver(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """The user's loader has said it once."""


def _unchanged(batch: Any) -> Any:
    return batch
