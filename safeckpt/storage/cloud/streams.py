"""Moves bytes between a client and the tensors' own memory without gathering them first."""

import io
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence


class Filler:
    """Spreads the chunks of a reply over buffers."""

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        self.size = sum(map(len, buffers))
        self.received = 0
        self._waiting = list(buffers)[::-1]

    def feed(self, chunk: bytes) -> None:
        self.received += len(chunk)
        rest = memoryview(chunk)
        while rest and self._waiting:
            buffer = self._waiting.pop()
            count = min(len(buffer), len(rest))
            buffer[:count] = rest[:count]
            rest = rest[count:]
            if count < len(buffer):
                self._waiting.append(buffer[count:])


class Body:
    """The bytes of one request, as views of the pieces that they came in.

    aiohttp sends an async iterable as it is, but would read an ``io.IOBase`` in small copies in
    a thread pool. The file methods are for clients that are set to sign or checksum the bytes.
    """

    _SMALL = 64 << 10

    def __init__(self, pieces: list[memoryview]) -> None:
        self._pieces = pieces
        self._size = sum(map(len, pieces))
        self._position = 0

    def __len__(self) -> int:
        return self._size

    def __enter__(self) -> "Body":
        return self

    def __exit__(self, *exception: object) -> None:
        """Let go of the pieces: clients leave a finished request to the cycle collector."""
        self._pieces.clear()

    async def __aiter__(self) -> AsyncIterator[bytes | memoryview]:
        small = bytearray()  # one send for each of many tiny tensors would be slow
        for piece in self._pieces:
            if small and max(len(small), len(piece)) >= self._SMALL:
                yield bytes(small)
                small.clear()
            if len(piece) < self._SMALL:
                small += piece
            else:
                yield piece
        if small:
            yield bytes(small)

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._size if size is None or size < 0 else min(start + size, self._size)
        self._position = max(start, end)
        wanted = []
        for piece in self._pieces:
            wanted.append(piece[max(start, 0) : max(end, 0)])
            start, end = start - len(piece), end - len(piece)
        return b"".join(wanted)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def cut(pieces: Iterable[bytes | memoryview], size: int, part_size: int) -> Iterator[Body]:
    """Regroup pieces into parts. The last comes only once the pieces have ended without error."""
    part: list[memoryview] = []
    room, total = part_size, 0
    for piece in pieces:
        rest = memoryview(piece)
        total += len(rest)
        if total > size:
            break
        while rest:
            if not room:
                yield Body(part)
                part, room = [], part_size
            part.append(rest[:room])
            rest, room = rest[room:], room - len(part[-1])
    if total != size:
        raise ValueError(f"A file of {size} bytes was announced, but its content differs in size.")
    yield Body(part)
