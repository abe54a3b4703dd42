"""Incremental saves: a file of unchanged frozen tensors is linked or copied by the store."""

from typing import NamedTuple

from safeckpt.errors import CheckpointError, CorruptCheckpointError
from safeckpt.format.manifest import File
from safeckpt.format.reader import DataFile, Read, check_files, read_all
from safeckpt.format.stored import Stored
from safeckpt.format.writer import TensorFile, hash_all
from safeckpt.storage.root import Name, Root

#: The origins and names of the files that this process has written or read back.
Trusted = set[tuple[str, str]]


class _Copy(NamedTuple):
    file: DataFile
    origin: str
    reads: list[Read]


class Donors:
    """Earlier checkpoints' files. Only checksums decide, so a change by any route is saved."""

    def __init__(self, root: Root, earlier: list[Name], rank: int, trusted: Trusted) -> None:
        self._root, self._trusted = root, trusted
        found = [_copies(root, name, rank) for name in earlier]
        # The checkpoint just before is the fallback. It must share no bytes with this one.
        self._last = found[0] if found else None
        self._older = list(filter(None, found[1:]))

    def reuse(self, file: TensorFile, record: File, path: str) -> str | None:
        """Put an earlier copy of the file at ``path``, if one will do, and return its origin."""
        if self._last is None:
            return None
        for copies in self._older:
            copy, last = copies.get(file.name), self._last.get(file.name)
            if copy is None or copy.file.record.header != record.header:
                continue
            if last is not None and last.origin == copy.origin:
                continue
            hash_all(file.payloads, 1)
            digests = [digest for payload in file.payloads for digest in payload.digests or ()]
            if digests == [read.chunk.xxh3 for read in copy.reads] and self._is_sound(copy):
                return copy.origin if self._root.store.duplicate(copy.file.path, path) else None
        return None

    def _is_sound(self, copy: _Copy) -> bool:
        """A copy shares any damage, so it is read back: each time, or once if it is remote."""
        key = copy.origin, copy.file.record.name
        try:
            check_files([copy.file])
            if self._root.store.reads_are_cheap or key not in self._trusted:
                read_all(copy.reads, int)
        except CorruptCheckpointError:
            return False
        self._trusted.add(key)
        return True


def _copies(root: Root, name: Name, rank: int) -> dict[str, _Copy] | None:
    try:
        stored = Stored(root.store, root.directory(name))
        parts = [stored.shared, stored.rank(rank % stored.summary.world_size)]
    except CheckpointError:
        return None
    copies = {}
    for part in parts:
        for file in part.files:
            copies[file.record.name] = _Copy(file, file.record.origin or str(name), [])
        for read in sorted(part.reads(), key=lambda read: read.chunk.offset):
            copies[read.file.record.name].reads.append(read)
    return copies
