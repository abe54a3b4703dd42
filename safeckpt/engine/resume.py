"""One restore: choose a checkpoint, fall back past corrupt ones, and agree on it across ranks."""

import functools
from collections.abc import Callable

from safeckpt.catalog import Catalog, Search, open_at
from safeckpt.distributed.group import Group
from safeckpt.engine.save import unshared_root
from safeckpt.errors import (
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
    if not group.from_first("restore()", lambda: open_at(store, path) is not None):
        return None

    def read() -> tuple[Stored, Restore]:
        stored = open_at(store, path)
        if stored is None:
            raise unshared_root(store.describe(path), group.rank)
        return stored, prepare(stored)

    stored, restore = group.everywhere("restore()", read)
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
            group.everywhere("restore()", lambda: _check_empty(root, group.rank))
            return None
        try:
            stored, restore = group.everywhere(
                "restore()", functools.partial(_read, group, root, name, opened, prepare)
            )
        except CorruptCheckpointError as error:
            group.from_first("restore()", functools.partial(catalog.reject, name, error))
            continue
        _apply(group, restore, passed)
        return stored


def _read(
    group: Group, root: Root, name: Name, opened: dict[Name, Stored], prepare: Prepare
) -> tuple[Stored, Restore]:
    if name not in opened and not root.is_committed(name):
        raise unshared_root(root, group.rank)
    stored = opened.pop(name, None) or Stored(root.store, root.directory(name))
    return stored, prepare(stored)


def _check_empty(root: Root, rank: int) -> None:
    """Rank 0 found nothing. That must not start a run over whose checkpoints are elsewhere."""
    if rank and any(not root.is_unfinished(name) for name in root.names()):
        raise unshared_root(root, rank)


def _apply(group: Group, restore: Restore, passed: list[str]) -> None:
    def warn_all() -> None:  # first, in case warnings are errors
        for message in passed:
            warn(message, CorruptCheckpointWarning)
        restore.warn()

    group.everywhere("restore()", warn_all)
    group.everywhere("restore()", restore.apply)
