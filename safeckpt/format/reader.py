"""Reads chunks in threads, and checks each while its bytes are in the processor's cache."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from safeckpt.errors import CorruptCheckpointError, bullets
from safeckpt.format.lookalikes import mistaken
from safeckpt.format.manifest import Chunk, Digest, File, checksum
from safeckpt.storage.base import ReadInto, Source
from safeckpt.storage.root import in_pieces
from safeckpt.threads import parallel_map

_TASK_BYTES = 16 << 20


@dataclass(eq=False)
class DataFile:
    """A tensor file in its place."""

    source: Source
    path: str
    record: File
    checked: bool = False  # its size and its header

    def __str__(self) -> str:
        return self.source.describe(self.path)


class Read(NamedTuple):
    file: DataFile
    tensor: str
    chunk: Chunk
    target: memoryview | None  # None to verify and keep nothing


@contextlib.contextmanager
def present(source: Source, path: str) -> Iterator[None]:
    """A file that a checkpoint lists and the store lacks, whole or in part, is corruption."""
    try:
        yield
    except FileNotFoundError:
        raise CorruptCheckpointError(f"{source.describe(path)} is missing.") from None
    except EOFError:
        raise CorruptCheckpointError(f"{source.describe(path)} is cut short.") from None


def check_files(files: Iterable[DataFile]) -> None:
    """Check sizes and headers. This comes before any memory is allocated for the tensors."""
    unchecked = [file for file in dict.fromkeys(files) if not file.checked]
    if unchecked:
        _raise(parallel_map(_check_file, unchecked, unchecked[0].source.threads))


def _check_file(file: DataFile) -> list[str]:
    header = file.record.header
    with present(file.source, file.path):
        size, expected = file.source.size(file.path), header.size + file.record.data_size
        if size != expected:
            what = size and mistaken(file.source, file.path)
            return [what or f"{file} has {size:,} bytes, and was written with {expected:,}."]
        if checksum(file.source.read(file.path, 0, header.size)) != header.xxh3:
            return [f"{file}: the header does not match its checksum."]
    file.checked = True
    return []


def read_all(reads: Sequence[Read], advance: Callable[[int], object]) -> None:
    """Fill the targets. If this raises, they hold nothing that may be used."""
    by_file: dict[DataFile, list[Read]] = {}
    for read in reads:
        by_file.setdefault(read.file, []).append(read)
    check_files(by_file)
    tasks = []
    for found in by_file.values():
        found.sort(key=lambda read: read.chunk.offset)
        tasks += _runs(found, _TASK_BYTES)
    if tasks:
        threads = tasks[0][0].file.source.threads
        _raise(parallel_map(lambda task: _run_task(task, advance), tasks, threads))


def _runs(reads: Iterable[Read], limit: int) -> list[list[Read]]:
    """Neighbouring chunks, at most ``limit`` bytes of them unless one alone is larger."""
    runs: list[list[Read]] = []
    start = end = -1
    for read in reads:
        _, offset, size, _ = read.chunk
        if offset != end or offset + size - start > limit:
            runs.append([])
            start = offset
        runs[-1].append(read)
        end = offset + size
    return runs


def _run_task(task: list[Read], advance: Callable[[int], object]) -> list[str]:
    file, faults = task[0].file, []
    step = file.source.read_size
    with present(file.source, file.path), file.source.open(file.path) as read_into:
        for run in _runs(task, step):
            offset = file.record.header.size + run[0].chunk.offset
            if len(run) == 1:
                digests = [_read_in_steps(read_into, offset, run[0], step)]
            else:
                targets = [read.target or memoryview(bytearray(read.chunk.size)) for read in run]
                read_into(offset, targets)
                digests = list(map(checksum, targets))
            for read, digest in zip(run, digests, strict=True):
                if digest != read.chunk.xxh3:
                    faults.append(f"{file}: tensor {read.tensor!r} does not match its checksum.")
            advance(run[-1].chunk.offset + run[-1].chunk.size - run[0].chunk.offset)
    return faults


def _read_in_steps(read_into: ReadInto, offset: int, read: Read, step: int) -> str:
    hasher, size = xxhash.xxh3_128(), read.chunk.size
    buffer = read.target or memoryview(bytearray(min(step, size)))
    for start in range(0, size, step):
        piece = buffer[start if read.target else 0 :][: min(step, size - start)]
        read_into(offset + start, [piece])
        hasher.update(piece)
    return hasher.hexdigest()


def _raise(found: list[list[str]]) -> None:
    faults = list(dict.fromkeys(fault for faults in found for fault in faults))
    if len(faults) == 1:
        raise CorruptCheckpointError(faults[0])
    if faults:
        raise CorruptCheckpointError(f"Damage in {len(faults)} places:\n{bullets(faults)}")


def verified_bytes(
    file: DataFile, reads: list[Read], advance: Callable[[int], object]
) -> Iterator[memoryview]:
    """A whole file, for a copy of it. ``reads`` are all of its chunks."""
    header = file.record.header
    yield from in_pieces(checked_start(file.source, file.path, header))
    with present(file.source, file.path), file.source.open(file.path) as read_into:
        for read in sorted(reads, key=lambda read: read.chunk.offset):
            data = memoryview(bytearray(read.chunk.size))
            read_into(header.size + read.chunk.offset, [data])
            if checksum(data) != read.chunk.xxh3:
                raise CorruptCheckpointError(
                    f"{file}: tensor {read.tensor!r} does not match its checksum."
                )
            yield from in_pieces(data)
            advance(len(data))


def checked_start(source: Source, path: str, digest: Digest) -> bytes:
    """The start of a file."""
    with present(source, path):
        data = bytes(source.read(path, 0, digest.size))
    if checksum(data) != digest.xxh3:
        raise CorruptCheckpointError(f"{source.describe(path)} does not match its checksum.")
    return data
