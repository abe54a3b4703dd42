"""Keeping workers from one pass to the next, as long as they would see the same dataset.

Forking new workers is quicker than finding out whether the dataset has changed, so forked
workers are never kept. Spawned ones take seconds to start.
"""

import multiprocessing
import pickle
import weakref
from collections.abc import Iterator
from typing import Any

import xxhash
from torch.utils.data import DataLoader

from safeckpt.data import workers


class _Tasks:
    """A sampler whose tasks can be exchanged."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


class _Digest:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.write = self.hash.update


class Pool:
    """The workers of a map-style loader."""

    def __init__(self) -> None:
        self._kept: tuple[bytes, DataLoader[Any], _Tasks] | None = None
        self._user: weakref.ref[Any] | None = None

    def run(
        self,
        loader: DataLoader[Any],
        reader: workers.Reader,
        tasks: Iterator[Any],
        seed: int,
        user: object,
    ) -> Iterator[Any]:
        """The results of ``tasks``. The workers are busy while ``user`` lives."""
        busy = self._user is not None and self._user() is not None
        digest = _digest(loader, reader) if _is_worth_keeping(loader) and not busy else None
        if digest is None:
            return workers.run(loader, reader, tasks, seed)
        if self._kept is None or self._kept[0] != digest:
            slot = _Tasks()
            self._kept = (
                digest,
                workers.driver(loader, reader, slot, seed, persistent_workers=True),
                slot,
            )
        self._kept[2].current, self._user = tasks, weakref.ref(user)
        return workers.start(self._kept[1])


def _is_worth_keeping(loader: DataLoader[Any]) -> bool:
    if not loader.persistent_workers or not loader.num_workers:
        return False
    context = loader.multiprocessing_context or multiprocessing
    return bool(context.get_start_method() != "fork")


def _digest(loader: DataLoader[Any], reader: workers.Reader) -> bytes | None:
    digest = _Digest()
    try:
        pickle.dump((reader, loader.num_workers), digest, pickle.HIGHEST_PROTOCOL)
    except Exception:  # locks and shared values pickle only while a process starts
        return None
    return digest.hash.digest()
