"""One writer of a root: its place among the others, its commits, and its tidying up.

With several ranks, only rank 0 has one.
"""

import contextlib
from typing import NamedTuple

from safeckpt.catalog import Catalog, is_checkpoint
from safeckpt.errors import ConflictError, FormatVersionError, warn
from safeckpt.format.stored import Stored
from safeckpt.interrupts import uninterrupted
from safeckpt.policy.retention import Retention
from safeckpt.storage.base import split
from safeckpt.storage.lock import Lock, take_lock
from safeckpt.storage.root import Name, Root, new_token
from safeckpt.threads import parallel_map

_DONORS = 3


class Attempt(NamedTuple):
    name: Name
    #: The last few sound checkpoints, latest first.
    earlier: list[Name]


class Writer:
    def __init__(self, root: Root, retention: Retention) -> None:
        self.root, self.catalog, self.retention = root, Catalog(root), retention
        self._identity: tuple[int, str] | None = None
        self._saves = 0
        self._found_empty = self._has_restored = False
        self._has_claimed = False
        self._lock: Lock | None = None
        self._swept: set[Name] = set()

    def start(self) -> None:
        """Take a place above every writer so far. It is final once the root is claimed."""
        if self._has_claimed:
            return
        root = self.root
        if root.store.is_file(root.path):
            raise NotADirectoryError(
                f"The root {root} is a file. Name a directory; safeckpt.load reads single files."
            )
        if is_checkpoint(root.store, root.path):
            raise ValueError(
                f"The root {root} is one checkpoint. Make the root the directory that holds it, "
                f"{root.store.describe(split(root.path)[0])}, and pass this path to restore()."
            )
        committed, others = self.catalog.survey()
        self._identity = (
            max((name.writer for name in committed + others), default=0) + 1,
            new_token(),
        )
        self._found_empty = not committed

    def restored(self) -> None:
        """Note that the live state continues this root's run, or that it proved to have none."""
        self._has_restored = True

    def claim(self) -> None:
        if self._identity is None:
            self.start()
        if not (self._found_empty or self._has_restored):
            raise ConflictError(
                f"{self.root} holds checkpoints, and none of them was restored: saving would mix "
                "two runs. Call restore() first to go on with that run, or give this one a root "
                "of its own. Nothing was saved."
            )
        with uninterrupted():  # or the lock could be held with nobody to release it
            self._lock = self._lock or take_lock(self.root)
        self._has_claimed = True

    def release(self) -> None:
        with uninterrupted():
            self._lock = None

    def begin(self, step: int) -> Attempt:
        assert self._identity is not None
        committed, others = self._survey()
        # So that a job which dies in every first save leaves no growing litter. The newest attempt
        # may be the last save of a job that is being replaced, and stays until we have one.
        self._sweep([name for name in others if name[:2] < self._identity][:-1])
        self._saves += 1
        name = Name(*self._identity, self._saves, step)
        self.root.begin(name)
        sound = [each for each in committed if each not in self.catalog.distrusted]
        return Attempt(name, sound[: -_DONORS - 2 : -1])

    def _survey(self) -> tuple[list[Name], list[Name]]:
        committed, others = self.catalog.survey()
        if self._identity is not None and committed and committed[-1][:2] > self._identity:
            raise ConflictError(
                f"A job that started later has taken over {self.root}, and has saved "
                f"{committed[-1]}. This one should stop; to run both, give each a root of its own."
            )
        return committed, others

    def check_not_replaced(self) -> None:
        with contextlib.suppress(OSError):
            self._survey()

    def commit(self, name: Name, manifest: bytes, stored: Stored) -> None:
        self.root.commit(name, manifest)
        self.catalog.add(name, stored)
        try:
            self._tidy(name, *self._survey())
        except ConflictError:  # its sweep may have taken files from under this save
            self.root.abandon(name)
            raise
        except (OSError, FormatVersionError) as error:
            warn(f"{stored.location} is saved, but old checkpoints could not be cleared: {error}")

    def _tidy(self, latest: Name, committed: list[Name], others: list[Name]) -> None:
        self._sweep([name for name in others if name < latest])
        if self.retention.deletes and latest in committed:
            candidates = self.catalog.candidates(committed, self.retention.needs_metrics)
            expired = {candidate.name for candidate in self.retention.expired(candidates)}
            names = [name for name in committed if str(name) in expired]
            self._delete([name for name in names if not self.catalog.is_newer_format(name)])

    def _sweep(self, names: list[Name]) -> None:
        """Remove crashed attempts. One that also holds a user's files stays, and is tried once."""
        fresh = [name for name in names if name not in self._swept]
        try:
            self._delete(fresh)
        except OSError as error:
            warn(f"The remains of an unfinished save in {self.root} could not be cleared: {error}")
        else:
            self._swept = set(names)

    def _delete(self, names: list[Name]) -> None:
        parallel_map(self.root.delete, names, self.root.store.removal_threads)
