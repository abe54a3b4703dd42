"""The commit protocol: fill a fresh directory, make it durable, write the manifest last."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterable
from typing import NamedTuple

from safeckpt.storage.base import Store, join
from safeckpt.storage.local import STAGED
from safeckpt.threads import parallel_map

MANIFEST = "manifest.json"

_NAME = re.compile(r"step-([0-9]{9,19})-w([0-9]{1,19})-([0-9a-f]{16})-([0-9]{1,19})")
_DATA_FILE = re.compile(
    r"[a-z0-9_]+(-frozen)?(-[rs][0-9]+)?-[0-9]{5,}\.safetensors|rank-[0-9]{5,}\.json"
)
_PIECE_BYTES = 1 << 20


class Name(NamedTuple):
    """The name of a checkpoint's directory. Names sort from oldest to latest."""

    writer: int
    token: str
    save: int
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:09d}-w{self.writer}-{self.token}-{self.save}"

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        match = _NAME.fullmatch(text)
        name = match and cls(int(match[2]), match[3], int(match[4]), int(match[1]))
        return name if str(name) == text else None


def new_token() -> str:
    """Starts with the time, so that of two writers with one number the later one goes on."""
    return f"{time.time_ns() // 1000:013x}"[-13:] + f"{secrets.randbits(12):03x}"


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.json"


def is_data_file(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name))


def _is_staged_manifest(name: str) -> bool:
    staged = STAGED.fullmatch(name)
    return staged is not None and staged["name"] == MANIFEST


def in_pieces(data: bytes) -> Iterable[memoryview]:
    return [memoryview(data)[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES)]


class Root:
    """The directory that holds one run's checkpoints."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path

    def __str__(self) -> str:
        return self.store.describe(self.path)

    def directory(self, name: Name) -> str:
        return join(self.path, str(name))

    def names(self) -> list[Name]:
        """Every directory of ours, committed or not, oldest first."""
        return sorted(filter(None, map(Name.parse, self.store.names(self.path))))

    def is_committed(self, name: Name) -> bool:
        """Whether it has a manifest, other than one still short of the staged copy beside it."""
        store, directory = self.store, self.directory(name)
        try:
            size = store.size(join(directory, MANIFEST))
        except FileNotFoundError:
            return False
        for file in filter(_is_staged_manifest, store.names(directory) if store.stages else ()):
            with contextlib.suppress(FileNotFoundError):
                if size < store.size(join(directory, file)):
                    return False
        return True

    def is_unfinished(self, name: Name) -> bool:
        """Whether a directory that does not read is no checkpoint, as opposed to a corrupt one.

        It was deleted under the reader, or its manifest was torn on a mount with no rename.
        """
        files = self.store.names(self.directory(name))
        return MANIFEST not in files or any(map(_is_staged_manifest, files))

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
        ours = [join(directory, f) for f in files if is_data_file(f) or _is_staged_manifest(f)]
        parallel_map(self.store.remove, ours, self.store.removal_threads)
        self.store.remove_directory(directory)
