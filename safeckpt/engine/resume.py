"""One restore: choose a checkpoint, fall back past corrupt ones, and agree on it across ranks."""

import contextlib
import functools
from collections.abc import Callable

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
from safeckpt.state.restore import Restore
from safeckpt.storage.base import Store
from safeckpt.storage.root import Name, Root

Prepare = Callable[[Stored], Restore]


def restore_named(group: Group, store: Store, path: str, prepare: Prepare) -> Stored | None:
    """Restore the checkpoint at a path. None if the path can only be a root."""

    def exists() -> bool:
        return open_at(store, path) is not None

    def find() -> Stored | None:
        with contextlib.suppress(CheckpointNotFoundError):
            return open_at(store, path)
        return None

    if not group.from_first("restore()", exists):
        return None
    stored, restore = _read(group, store.describe(path), find, exists, prepare)
    _apply(group, restore, [])
    return stored


def restore_from_root(
    group: Group,
    catalog: Catalog,
    which: str | int,
    ranking: tuple[str, str] | None,
    prepare: Prepare,
) -> Stored | None:
    """Restore the first sound checkpoint for a request. None if ``"latest"`` finds none."""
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
            stored, restore = _read(group, str(root), find, exists, prepare)
        except CorruptCheckpointError as error:
            group.from_first("restore()", functools.partial(catalog.reject, name, error))
            continue
        _apply(group, restore, passed)
        catalog.distrusted.discard(name)
        return stored


def _open(root: Root, name: Name, opened: Stored | None) -> Stored | None:
    if opened is None and root.is_committed(name):
        return Stored(root.store, root.directory(name))
    return opened


def _read(
    group: Group,
    where: str,
    find: Callable[[], Stored | None],
    exists: Callable[[], bool],
    prepare: Prepare,
) -> tuple[Stored, Restore]:
    """Read on every rank what rank 0 has found. If some find nothing, rank 0 looks again."""
    found: list[tuple[Stored, Restore]] = []

    def read() -> bool:
        if stored := find():
            found.append((stored, prepare(stored)))
        return bool(found)

    def judge(seen: list[bool]) -> None:
        if all(seen):
            return
        if exists():
            raise unshared_root(where, seen.index(False))
        raise CorruptCheckpointError(f"A checkpoint at {where} was deleted while it was read.")

    group.agree("restore()", read, judge)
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


def _apply(group: Group, restore: Restore, passed: list[str]) -> None:
    def warn_all() -> None:  # first, in case warnings are errors
        for message in passed:
            warn(message, CorruptCheckpointWarning)
        restore.warn()

    group.everywhere("restore()", warn_all)
    group.everywhere("restore()", restore.apply)
