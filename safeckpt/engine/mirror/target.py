"""A mirror as its uploader sees it: what it has, and one more checkpoint into it."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable
from pathlib import Path

from safeckpt.engine.keeper import Keeper
from safeckpt.engine.mirror.copying import Copies, copy_files
from safeckpt.errors import warn
from safeckpt.format.notes import Notes, copy_notes, in_turn, read_notes
from safeckpt.format.stored import Stored
from safeckpt.policy.retention import Retention
from safeckpt.storage.root import Name, Record, Root

_log = logging.getLogger("safeckpt")


def tell(message: str) -> None:
    """A warning from the mirror's thread. As an error it would reach nobody."""
    try:
        warn(message)
    except Warning:
        _log.warning("%s", message)


class Target:
    def __init__(self, source: Root, root: Root, retention: Retention) -> None:
        self.root, self.keeper = root, Keeper(root, retention)
        self.keeper.skips_saves, self.keeper.checks_monitor = True, False
        self._source = source
        self._sent: dict[Name, set[str]] = {}  # the notes of each checkpoint, by its full name
        self._record: Record | None = None
        self._device: int | None = None
        self._copies: Copies = {}

    def claim(self, record: Record) -> None:
        self.root.record(record)
        self._record, self._device = record, self._device_now()

    def _device_now(self) -> int | None:
        path = self.root.store.os_path(self.root.path)
        folders = (Path(path), *Path(path).parents) if path else ()
        return next((os.stat(folder).st_dev for folder in folders if folder.exists()), None)

    def contents(self) -> list[Name]:
        """Its checkpoints, looked up anew: what was copied may have been lost since."""
        record = self._record
        is_ours = record is None or any(each >= record for each in self.root.records())
        if not is_ours and self._device_now() != self._device:
            raise OSError(errno.ENOTCONN, "It is no longer mounted.")
        try:
            committed = self.keeper.prepare()
        except Warning as warning:  # of a loss, and warnings are errors
            _log.warning("%s", warning)
            committed = self.keeper.prepare()
        if record is not None and not is_ours:
            tell(f"The mirror {self.root} was emptied or replaced during the run. It is refilled.")
            self.root.record(record)
        if committed and self.keeper.latest is None:  # so that their loss would be noticed
            self.keeper.latest = committed[-1]
            self.keeper.plan(committed)
        return committed

    def has_had(self, name: Name, notes: Notes) -> bool:
        return self._sent.get(name.full, set()).issuperset(notes.files)

    def send_notes(
        self, kept: list[Name], parting: list[Name], committed: list[Name]
    ) -> list[Name]:
        """Copy the new notes of these checkpoints of the source.

        One that has expired here, or was slimmed before it was pinned, is wanted again. Returns
        the rest of those that are ``committed``.
        """
        source, held = self._source, {name.full: name for name in committed}
        self._sent = {name.full: self._sent.get(name.full, set()) for name in (*kept, *parting)}
        for name in (*kept, *parting):
            if not (new := self._notes_in(name) - self._sent[name.full]):
                continue
            notes, copy = read_notes(source.store, source.directory(name)), held.get(name.full)
            if copy and not (copy.slim and not name.slim and notes and notes.pinned):
                self._send(new, name, copy)
            elif name in parting:
                self._sent[name.full] |= new
            else:
                held.pop(name.full, None)
                self.keeper.expired.discard(name.full)
            if notes and not new.isdisjoint(notes.files):  # it may have ranked others without these
                self.keeper.expired.clear()
        return list(held.values())

    def _notes_in(self, name: Name) -> set[str]:
        return set(in_turn(self._source.store.names(self._source.directory(name))))

    def _send(self, notes: set[str], name: Name, copy: Name) -> None:
        source, root = self._source, self.root
        sent = copy_notes(
            notes, (source.store, source.directory(name)), (root.store, root.directory(copy))
        )
        self._sent.setdefault(name.full, set()).update(sent)

    def receive(self, name: Name, stored: Stored, advance: Callable[[int], object]) -> None:
        root, keeper = self.root, self.keeper
        directory, fallback = root.directory(name), keeper.latest and root.directory(keeper.latest)
        keeper.catalog.ignored.discard(name)
        try:
            if name in root.names():  # from an earlier try
                root.delete(name)
            root.begin(name)
            manifest = copy_files(
                stored, root.store, directory, self._copies, fallback or None, advance
            )
            self._send(self._notes_in(name), name, name)
        except Exception:
            root.abandon(name)
            raise
        try:
            keeper.commit(name, manifest, stored)
        except Warning as warning:  # it is committed, and warnings are errors
            _log.warning("%s", warning)
        _log.info("Mirrored %s", root.store.describe(directory))

    def make_room(self, error: OSError) -> bool:
        self.keeper.check_not_replaced()  # a later writer's sweep looks like an OSError
        with contextlib.suppress(OSError):
            return self.keeper.make_room(error)
        return False
