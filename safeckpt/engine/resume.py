"""Finding what to restore: fall back past corrupt checkpoints, and agree on one across ranks."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

from safeckpt.catalog import Catalog, Search, open_at, still_at
from safeckpt.distributed.group import Group
from safeckpt.engine.save import unshared_root
from safeckpt.errors import (
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    CorruptCheckpointWarning,
    bullets,
    warn,
)
from safeckpt.format.stored import Stored
from safeckpt.storage.root import Name, Root
from safeckpt.storage.strays import signs_of_a_run

T = TypeVar("T")


def read_named(
    group: Group, named: Root, catalog: Catalog, read: Callable[[Stored], T]
) -> tuple[Stored, T]:
    """Apply ``read`` to the checkpoint at a path, or else to the latest in that path's catalog."""
    store, path = named.store, named.path
    seen: list[Stored] = []

    def exists() -> bool:
        return open_at(store, path) is not None

    def find() -> Stored | None:
        with contextlib.suppress(CheckpointNotFoundError):
            seen.extend(filter(None, [open_at(store, path)]))
        return seen[0] if seen else None

    if group.from_first("restore()", exists):
        try:
            return _read(group, store.describe(path), find, exists, read)
        except CorruptCheckpointError:
            if not (opened := group.from_first("restore()", lambda: seen and seen[0].path)):
                raise
            now = group.from_first("restore()", lambda: still_at(store, opened, type(seen[0])))
            if now == opened:
                raise
        return read_named(group, Root(store, now), catalog, read)
    return read_picked(group, catalog, "latest", None, read)


def read_picked(
    group: Group,
    catalog: Catalog,
    which: str | int,
    ranking: tuple[str, str] | None,
    read: Callable[[Stored], T],
) -> tuple[Stored, T]:
    """As ``read_first_sound``, for a root that was named and so must have one."""
    if found := read_first_sound(group, catalog, which, ranking, read):
        return found
    raise CheckpointNotFoundError(f"There is no checkpoint at {catalog}.")


def read_first_sound(
    group: Group,
    catalog: Catalog,
    which: str | int,
    ranking: tuple[str, str] | None,
    read: Callable[[Stored], T],
) -> tuple[Stored, T] | None:
    """Apply ``read`` to the first sound checkpoint for a request. None if there is no latest."""
    search = Search(catalog, which, ranking)
    opened: dict[Name, Stored] = {}

    def choose() -> tuple[Name | None, int, list[str]]:
        """A checkpoint, the side that has it, and what to warn of."""
        if found := search.next():
            opened.update([found])
            return found[0], catalog.side_of(found[0]), search.warnings()
        signs = [sign for side in catalog.sides for sign in signs_of_a_run(side.root)]
        start_over = (
            f"No checkpoint was found in {catalog}, and yet it does not look new:\n"
            f"{bullets(signs)}\nTo resume from one, put it back or pass its path to restore(). "
            "Otherwise the run starts from the beginning."
        )
        return None, 0, [start_over] if signs else []

    def tell(messages: list[str], category: type[Warning]) -> None:
        for message in messages:
            group.everywhere("restore()", functools.partial(warn, message, category))

    while True:
        name, side, messages = group.from_first("restore()", choose)
        root = catalog.sides[side].root
        if name is None:
            if group.size == 1 or _is_empty(group, root):
                tell(messages, CheckpointWarning)
                return None
            continue
        try:
            find = functools.partial(_open, root, name, opened.pop(name, None))
            exists = functools.partial(root.is_committed, name)
            result = _read(group, str(root), find, exists, read)
        except CorruptCheckpointError as error:
            group.from_first("restore()", functools.partial(catalog.reject, name, error))
            continue
        catalog.sides[side].distrusted.discard(name)
        tell(messages, CorruptCheckpointWarning)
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
        return next((n for n in reversed(root.names()) if root.is_committed(n)), None)

    def judge(found: list[Name | None]) -> bool:
        if any(found) and not latest():  # else a job that is being replaced has just saved
            raise unshared_root(root, next(rank for rank, name in enumerate(found) if name))
        return not any(found)

    return group.agree("restore()", latest, judge)
