"""The commit protocol: fill a fresh directory, make it durable, write the manifest last."""

import contextlib
import os
import re
import secrets
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from safeckpt import hooks
from safeckpt.storage import Location, Options, resolve
from safeckpt.storage.base import Store, join, split
from safeckpt.storage.paths import unescape
from safeckpt.storage.staging import STAGED
from safeckpt.threads import parallel_map

MANIFEST = "manifest.json"

#: A file in a checkpoint that is added later: its kind and its turn.
NOTE = re.compile(r"note-([a-z]+)-([0-9]{1,9})-[0-9a-f]{8}\.json")
#: What a run's retention and ``prune`` put in a checkpoint before they last look at its notes.
MARKS = EXPIRING, PRUNING = ".safeckpt-expiring", ".safeckpt-pruning"

_NAME = re.compile(
    r"step-([0-9]{9,19})-w([0-9]{1,19})-([0-9a-f]{16})-([0-9]{1,19})(?:-slim-([0-9a-f]{8}))?"
)
_DATA_FILE = re.compile(
    r"[a-z0-9_]+(-frozen)?(-[rs][0-9]+)?-[0-9]{5,}\.safetensors|rank-[0-9]{5,}\.json"
)
_RECORD = re.compile(r"\.safeckpt-w([0-9]{1,19})-([0-9a-f]{16})-run-([0-9a-f]{16})")
_PIECE_BYTES = 1 << 20
_MANY_FILES = 64


class Name(NamedTuple):
    """The name of a checkpoint's directory. Names sort from oldest to latest."""

    writer: int
    token: str
    save: int
    step: int
    #: Random, for a copy without optimizer state. Two jobs never fill the same directory.
    slim: str = ""

    def __str__(self) -> str:
        text = f"step-{self.step:09d}-w{self.writer}-{self.token}-{self.save}"
        return f"{text}-slim-{self.slim}" if self.slim else text

    @property
    def full(self) -> "Name":
        """The name that it was saved under."""
        return self._replace(slim="") if self.slim else self

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        match = _NAME.fullmatch(text)
        name = match and cls(int(match[2]), match[3], int(match[4]), int(match[1]), match[5] or "")
        return name if str(name) == text else None


class Record(NamedTuple):
    """A writer's number, noted in a mirror before any of its checkpoints is there."""

    writer: int
    token: str
    run: str

    def __str__(self) -> str:
        return f".safeckpt-w{self.writer}-{self.token}-run-{self.run}"


def new_token() -> str:
    """Starts with the time, so that of two writers with one number the later one goes on."""
    return f"{time.time_ns() // 1000:013x}"[-13:] + f"{secrets.randbits(12):03x}"


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.json"


def is_data_file(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name))


def is_staged_manifest(name: str) -> bool:
    staged = STAGED.fullmatch(name)
    return staged is not None and staged["name"] == MANIFEST


def _is_ours(name: str) -> bool:
    final = staged["name"] if (staged := STAGED.fullmatch(name)) else name
    is_added = NOTE.fullmatch(final) or name in MARKS
    return bool(is_added) or is_data_file(name) or is_staged_manifest(name)


def in_pieces(data: bytes | memoryview) -> Iterable[memoryview]:
    return [memoryview(data)[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES)]


class Root:
    """The directory that holds one run's checkpoints."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        #: A local path as the user gave it, with its links not followed.
        self.spelled: str | None = None
        #: Whether the files of a large checkpoint may go on being removed after ``delete``.
        self.deletes_later = False
        self._removals: list[threading.Thread] = []

    @classmethod
    def at(cls, location: Location, options: Options = None, use: hooks.Use = "root") -> "Root":
        root = cls(*resolve(location, options, use))
        if root.store.os_path(root.path):
            scheme, _, path = str(location).rpartition("://")
            path = unescape(path) if scheme == "file" else path
            root.spelled = os.path.abspath(os.path.expanduser(path))
        return root

    def __str__(self) -> str:
        return self.store.describe(self.path)

    def directory(self, name: Name) -> str:
        return join(self.path, str(name))

    def names(self) -> list[Name]:
        """Every directory of ours, committed or not, oldest first."""
        return sorted(filter(None, map(Name.parse, self.store.names(self.path))))

    def records(self) -> list[Record]:
        """Oldest first."""
        found = filter(None, map(_RECORD.fullmatch, self.store.names(self.path)))
        return sorted(Record(int(match[1]), match[2], match[3]) for match in found)

    def record(self, record: Record) -> None:
        """Note a writer durably, in place of the earlier ones."""
        self.store.make_directory(self.path)
        self.store.publish(join(self.path, str(record)), 1, lambda: [b"\n"])
        with contextlib.suppress(OSError):
            for earlier in self.records():
                if earlier < record:
                    self.store.remove(join(self.path, str(earlier)))

    def is_committed(self, name: Name) -> bool:
        """Whether it has a manifest, other than one still short of the staged copy beside it."""
        store, directory = self.store, self.directory(name)
        try:
            size = store.size(join(directory, MANIFEST))
        except FileNotFoundError:
            return False
        for file in filter(is_staged_manifest, store.names(directory) if store.stages else ()):
            with contextlib.suppress(FileNotFoundError):
                if size < store.size(join(directory, file)):
                    return False
        return True

    def may_yet_commit(self, name: Name) -> bool:
        """Whether a slim copy that had no manifest may be under way, in any job, or is done."""
        # In this order, since the original goes only after the copy's commit.
        return bool(name.slim) and (self.is_committed(name.full) or self.is_committed(name))

    def begin(self, name: Name) -> None:
        self.store.make_directory(self.directory(name))

    def commit(self, name: Name, manifest: bytes) -> None:
        """Turn a directory of durable files into a checkpoint, or raise."""
        directory = self.directory(name)
        try:
            self.store.publish(
                join(directory, MANIFEST), len(manifest), lambda: in_pieces(manifest)
            )
        except OSError:
            if not self.store.writes_may_land_late:
                self.abandon(name)
                raise
            # The write may have happened, or may yet: delete nothing.
            if not self._holds(join(directory, MANIFEST), manifest):
                raise

    def _holds(self, path: str, data: bytes) -> bool:
        try:
            return self.store.read(path, 0, len(data)) == data
        except (OSError, EOFError):
            return False

    def abandon(self, name: Name) -> None:
        """Clear up after a failed save. What cannot be removed now goes after a later one."""
        with contextlib.suppress(OSError):
            self.delete(name)

    def delete(self, name: Name) -> None:
        """Remove what safeckpt wrote in a directory: first, and durably, the manifest."""
        directory = self.directory(name)
        if self.store.is_link(directory):  # its files belong to another root
            self.store.remove(directory)
            return
        self.store.remove(join(directory, MANIFEST))
        with contextlib.suppress(FileNotFoundError):
            self.store.sync_directory(directory)
        files = self.store.names(directory)
        ours = [join(directory, f) for f in files if _is_ours(f)]
        is_large = len(ours) > _MANY_FILES

        def remove() -> None:
            parallel_map(self.store.remove, ours, max(self.store.removal_threads, 8 * is_large))
            self.store.remove_directory(directory)

        def remove_or_leave() -> None:
            with contextlib.suppress(OSError):  # what is left is the remains of a save
                remove()

        if is_large and self.deletes_later:
            self._removals.append(threading.Thread(target=remove_or_leave, name="safeckpt-delete"))
            self._removals[-1].start()
        else:
            remove()

    def finish_deleting(self) -> bool:
        """Whether any was under way."""
        removals, self._removals = self._removals, []
        for thread in removals:
            thread.join()
        return bool(removals)


def slim_copy(store: Store, directory: str) -> str | None:
    """The directory that has taken the place of a checkpoint, if that was slimmed."""
    parent, last = split(directory)
    root, name = Root(store, parent), Name.parse(last)
    others = [each for each in root.names() if each.full == name != each] if name else []
    return next((root.directory(each) for each in others if root.is_committed(each)), None)
