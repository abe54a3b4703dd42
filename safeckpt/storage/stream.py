"""Open binary files, where a path could stand."""

import contextlib
import io
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from safeckpt.storage.base import ReadInto, Source
from safeckpt.storage.local import fsync


def _check_binary(file: Any) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"{_name(file)} is open in text mode. Open it with 'rb' or 'wb'.")


def _name(file: Any) -> str:
    name = getattr(file, "name", None)
    return name if isinstance(name, str) else f"the {type(file).__name__}"


class StreamSource(Source):
    """The rest of a binary file, from its present position on, under any path."""

    threads = 1
    read_size = 1 << 20

    def __init__(self, file: IO[bytes]) -> None:
        _check_binary(file)
        self._name = _name(file)
        self._file = (
            file if hasattr(file, "seekable") and file.seekable() else io.BytesIO(file.read())
        )
        self._start = self._file.tell()
        self._file.seek(0, os.SEEK_END)
        self._size = self._file.tell() - self._start
        self._lock = threading.Lock()
        if not self._size and self._start:
            raise ValueError(f"{self._name} is at its end. Call seek(0) before loading from it.")

    def describe(self, path: str) -> str:
        return self._name

    def size(self, path: str) -> int:
        return self._size

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[ReadInto]:
        yield self._read_into

    def _read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            self._file.seek(self._start + offset)
            for rest in buffers:
                while rest:
                    data = self._file.read(len(rest))
                    if not data:
                        raise EOFError
                    rest[: len(data)] = data
                    rest = rest[len(data) :]


def write_stream(file: IO[bytes], pieces: Iterable[memoryview]) -> None:
    """Write and flush, as durably as the file allows. Atomicity is up to its owner."""
    _check_binary(file)
    for rest in pieces:
        while rest:
            written = file.write(rest)
            rest = rest[written if isinstance(file, io.RawIOBase) else len(rest) :]
    if hasattr(file, "flush"):
        file.flush()
    try:
        descriptor = file.fileno()
    except (AttributeError, OSError):
        return
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        fsync(descriptor)
