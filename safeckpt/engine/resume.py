"""Finding what to restore: fall back past corrupt checkpoints, and agree on one across ranks."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

from safeckpt.catalog import Catalog, Search, open_at
from safeckpt.distributed.group import Group
from safeckpt.engine.save import unshared_root
from safeckpt.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    CorruptCheckpointWarning,
    warn,
)
from safeckpt.format.stored import Stored
from safeckpt.storage.root import Name, Root

T = TypeVar("T")


def read_named(group: Group, catalog: Catalog, read: Callable[[Stored], T]) -> tuple[Stored, T]:
    """Apply ``read`` to the checkpoint at the catalog's path, or to the latest one under it."""
    store, path = catalog.root.store, catalog.root.path

    def exists() -> bool:
        return open_at(store, path) is not None

    def find() -> Stored | None:
        with contextlib.suppress(CheckpointNotFoundError):
            return open_at(store, path)
        return None

    if group.from_first("restore()", exists):
        return _read(group, store.describe(path), find, exists, read)
    if found := read_first_sound(group, catalog, "latest", None, read):
        return found
    raise CheckpointNotFoundError(f"There is no checkpoint at {catalog.root}.")


def read_first_sound(
    group: Group,
    catalog: Catalog,
    which: str | int,
    ranking: tuple[str, str] | None,
    read: Callable[[Stored], T],
) -> tuple[Stored, T] | None:
    """Apply ``read`` to the first sound checkpoint for a request. None if there is no latest."""
    root, search = catalog.root, Search(catalog, which, ranking)
    opened: dict[Name, Stored] = {}

    def choose() -> tuple[Name | None, list[str]]:
        found = search.next()
        opened.update([found] if found else [])
        return found[0] if found else None, search.warnings()

    while True:
        name, passed = group.from_first("restore()", choose)
        if name is None:
            if group.size == 1 or _is_empty(group, root):
                return None
            continue
        try:
            find = functools.partial(_open, root, name, opened.pop(name, None))
            exists = functools.partial(root.is_committed, name)
            result = _read(group, str(root), find, exists, read)
        except CorruptCheckpointError as error:
            group.from_first("restore()", functools.partial(catalog.reject, name, error))
            continue
        catalog.distrusted.discard(name)
        for message in passed:
            group.everywhere(
                "restore()", functools.partial(warn, message, CorruptCheckpointWarning)
            )
        return result


def _open(root: Root, name: Name, opened: Stored | None) -> Stored | None:
    if opened is None and root.is_committed(name):
        return Stored(root.store, root.directory(name))
    return opened


def _read(
    group: Group,
    where: str,
    find: Callable[[], Stored | None],
    exists: Callable[[], bool],
    read: Callable[[Stored], T],
) -> tuple[Stored, T]:
    """Read on every rank what rank 0 has found. If some find nothing, rank 0 looks again."""
    found: list[tuple[Stored, T]] = []

    def attempt() -> bool:
        if stored := find():
            found.append((stored, read(stored)))
        return bool(found)

    def judge(seen: list[bool]) -> None:
        if all(seen):
            return
        if exists():
            raise unshared_root(where, seen.index(False))
        raise CorruptCheckpointError(f"A checkpoint at {where} was deleted while it was read.")

    group.agree("restore()", attempt, judge)
    return found[0]


def _is_empty(group: Group, root: Root) -> bool:
    """Rank 0 found nothing. That must not start a run over whose checkpoints are elsewhere."""

    def latest() -> Name | None:
        return next((n for n in reversed(root.names()) if not root.is_unfinished(n)), None)

    def judge(found: list[Name | None]) -> bool:
        if any(found) and not latest():  # else a job that is being replaced has just saved
            raise unshared_root(root, next(rank for rank, name in enumerate(found) if name))
        return not any(found)

    return group.agree("restore()", latest, judge)
