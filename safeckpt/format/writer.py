"""Streams arrays into the safetensors layout, hashing each piece just before it is written."""

import json
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from json.encoder import encode_basestring_ascii

import xxhash

from safeckpt.format.collector import collector_paused
from safeckpt.format.manifest import (
    ITEM_SIZES,
    Chunk,
    Digest,
    Entry,
    File,
    check_size,
    checksum,
)
from safeckpt.storage.root import in_pieces
from safeckpt.threads import parallel_map

CHUNK_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20  # still in the processor's cache when it is written
_SMALL_BYTES = 1 << 16  # below this, a copy is cheaper than a system call


class Payload(ABC):
    """One dense array to be written."""

    __slots__ = ("digests", "dtype", "fingerprint", "name", "relay", "shape", "size")

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape
        self.size = math.prod(shape) * ITEM_SIZES[dtype]
        #: The checksum of each chunk, once the bytes have been streamed.
        self.digests: list[str] | None = None if self.size else []
        #: A hash that the tensor's own device can take. It is not stored.
        self.fingerprint: int | None = None
        #: What the blocks are read through.
        self.relay: Callable[[Iterable[memoryview]], Iterator[memoryview]] = iter

    def forget_digests(self) -> None:
        self.digests = None if self.size else []

    @abstractmethod
    def blocks(self) -> Iterable[memoryview]:
        """The row-major bytes, in blocks of any length."""

    def pieces(self) -> Iterator[memoryview]:
        hasher, filled, digests = xxhash.xxh3_128(), 0, []
        for block in self.relay(self.blocks()):
            while block:
                piece = block[: min(_PIECE_BYTES, CHUNK_BYTES - filled)]
                block = block[len(piece) :]
                if self.digests is None:
                    hasher.update(piece)
                filled = (filled + len(piece)) % CHUNK_BYTES
                if not filled:
                    digests.append(hasher.hexdigest())
                    hasher.reset()
                yield piece
        if self.digests is None:
            self.digests = [*digests, hasher.hexdigest()] if filled else digests


def _stream(payloads: Iterable[Payload]) -> Iterator[memoryview]:
    small = bytearray()
    for payload in payloads:
        if small and (payload.size > _SMALL_BYTES or len(small) >= _PIECE_BYTES):
            yield memoryview(small)
            small = bytearray()
        if payload.size > _SMALL_BYTES:
            yield from payload.pieces()
        elif payload.size:
            (block,) = payload.relay(payload.blocks())
            small += block
            if payload.digests is None:
                payload.digests = [checksum(block)]
    if small:
        yield memoryview(small)


def batches(payloads: Iterable[Payload], limit: int) -> list[list[Payload]]:
    """Runs of at most ``limit`` bytes. A larger array is a run of its own."""
    runs: list[list[Payload]] = []
    room = 0
    for payload in payloads:
        if not runs or payload.size > max(room, 0):
            runs.append([])
            room = limit
        runs[-1].append(payload)
        room -= payload.size
    return runs


def hash_all(payloads: Iterable[Payload], threads: int) -> None:
    """Give every payload its digests without writing it."""
    missing = (payload for payload in payloads if payload.digests is None)
    parallel_map(lambda run: deque(_stream(run), 0), batches(missing, CHUNK_BYTES), threads)


class TensorFile:
    """The layout of one safetensors file."""

    def __init__(self, name: str, payloads: Sequence[Payload]) -> None:
        self.name = name
        # Widest first, so that every array is aligned with no holes between them.
        self.payloads = sorted(payloads, key=lambda payload: -ITEM_SIZES[payload.dtype])
        self.data_size = sum(payload.size for payload in payloads)

    def header(self, metadata: dict[str, str] | None = None) -> bytes:
        own = json.dumps({"format": "pt", **(metadata or {})}, separators=(",", ":"))
        fields, offset = [f'"__metadata__":{own}'], 0
        for payload in self.payloads:  # as text: a dict for each array would take twice as long
            shape, end = ",".join(map(str, payload.shape)), offset + payload.size
            fields.append(
                f'{encode_basestring_ascii(payload.name)}:{{"dtype":"{payload.dtype}",'
                f'"shape":[{shape}],"data_offsets":[{offset},{end}]}}'
            )
            offset = end
        text = f"{{{','.join(fields)}}}".encode()
        text += b" " * (-len(text) % 8)
        check_size("a header", len(text) + 8)
        return len(text).to_bytes(8, "little") + text

    def content(self, header: bytes, advance: Callable[[int], object]) -> Iterator[memoryview]:
        yield from in_pieces(header)
        for piece in _stream(self.payloads):
            yield piece
            advance(len(piece))

    def record(self, header: bytes) -> File:
        return File(name=self.name, header=Digest.of(header), data_size=self.data_size)

    @collector_paused()
    def entries(self, file: int) -> dict[str, Entry]:
        """The tensor table of this file, once its payloads have their digests."""
        entries, offset = {}, 0
        make = tuple.__new__  # a third of the time that a named tuple's own constructor takes
        for payload in self.payloads:
            assert payload.digests is not None
            chunks, end = [], offset + payload.size
            for digest in payload.digests:
                size = min(CHUNK_BYTES, end - offset)
                chunks.append(make(Chunk, (file, offset, size, digest)))
                offset += size
            entries[payload.name] = make(Entry, (payload.dtype, payload.shape, tuple(chunks)))
        return entries
