"""Keeping workers from one pass to the next, as long as they would see the same dataset.

Forking new workers is quicker than finding out whether the dataset has changed, and they are told
what the old ones had changed in it. So workers are kept only if they are spawned, which takes
seconds, or if their stream holds something that new ones could not be told.
"""

import contextlib
import multiprocessing
import pickle
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset

from safeckpt.data.reading import workers


class _Jobs:
    """A sampler whose jobs can be exchanged."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


class Pool:
    def __init__(self) -> None:
        self._kept: tuple[bytes, DataLoader[Any], _Jobs] | None = None
        self._user: weakref.ref[Any] | None = None
        self._is_of_streams = False
        self.are_new = True  # the workers of the latest pass

    def forget(self) -> None:
        self._kept = None

    def forget_streams(self) -> None:
        """The next pass over a stream starts new workers."""
        if self._is_of_streams:
            self._kept = None

    def run(
        self,
        loader: DataLoader[Any],
        reader: workers.Reader,
        jobs: Iterator[Any],
        seed: int,
        user: object,
    ) -> Iterator[Any]:
        """The results of ``jobs``. The workers are busy while ``user`` lives."""
        self._is_of_streams, self.are_new = isinstance(loader.dataset, IterableDataset), True
        busy = self._user is not None and self._user() is not None
        digest = _digest(loader, reader) if self._may_keep(loader) and not busy else None
        if digest is None:
            return workers.run(loader, reader, jobs, seed)
        self.are_new = self._kept is None or self._kept[0] != digest
        if self._kept is None or self.are_new:
            self._kept, slot = None, _Jobs()  # the old workers go first
            driver = workers.driver(loader, reader, slot, seed, persistent_workers=True)
            self._kept = digest, driver, slot
        self._kept[2].current, self._user = jobs, weakref.ref(user)
        return workers.start(self._kept[1])

    def _may_keep(self, loader: DataLoader[Any]) -> bool:
        if not loader.persistent_workers or not loader.num_workers:
            return False
        context = loader.multiprocessing_context or multiprocessing
        return self._is_of_streams or context.get_start_method() != "fork"


class _Digester(pickle.Pickler):
    """What has no pickle, as a forked worker's dataset need not, counts by its identity."""

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if not isinstance(value, type | types.FunctionType | Iterator):
            with contextlib.suppress(Exception):
                if isinstance(value, torch.Tensor):
                    return list, (), None, iter([value.detach().numpy()])  # which takes no copy
                reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
                if isinstance(reduced, tuple):
                    parts = [list(x) if isinstance(x, Iterator) else x for x in reduced]
                    return list, (), None, iter(parts)
        cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        has_attributes = isinstance(value, Iterator) and hasattr(value, "__dict__")
        return list, (), None, iter([id(value), cells, vars(value) if has_attributes else None])


def _digest(loader: DataLoader[Any], reader: workers.Reader) -> bytes | None:
    digest = xxhash.xxh3_128()
    sink = types.SimpleNamespace(write=digest.update)
    try:
        _Digester(sink, pickle.HIGHEST_PROTOCOL).dump((reader, loader.num_workers))
    except Exception:
        return None
    return digest.digest()
