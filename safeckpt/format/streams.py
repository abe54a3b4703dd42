"""One save among several in an open file."""

import io
from typing import IO, Any

from safeckpt.errors import CorruptCheckpointError
from safeckpt.format import single
from safeckpt.format.manifest import MAX_MANIFEST_BYTES
from safeckpt.storage.stream import StreamSource

_PIECE_BYTES = 1 << 20


class _EndedError(CorruptCheckpointError, EOFError):
    """A loop over the saves in a stream ends on ``EOFError``, as with ``torch.load``."""


class NextSave(StreamSource):
    """A stream's next save, or the rest of a stream that holds someone else's format."""

    def __init__(self, stream: IO[bytes]) -> None:
        is_seekable = hasattr(stream, "seekable") and stream.seekable()
        self._stream = (
            stream if is_seekable or isinstance(stream, io.TextIOBase) else _taken(stream)
        )
        self._begin = self._stream.tell() if is_seekable else 0
        try:
            super().__init__(self._stream)
        except ValueError as error:
            raise _EndedError(*error.args) from None
        if not self._size:
            raise _EndedError(f"{self._name} is empty, or at its end.")
        if single.is_ours(self, ""):
            self._size = min(self._size, _length(self))

    def end_at(self, size: int) -> None:
        """For a format whose length only its own reader finds."""
        self._size = size

    def pass_over(self) -> None:
        """Leave the stream at whatever follows."""
        self._stream.seek(self._begin + self._size)


def _length(source: StreamSource) -> int:
    header = 8 + int.from_bytes(source.read("", 0, 8), "little")
    return single.StoredFile(source, "").summary.size + header


def _taken(pipe: Any) -> io.BytesIO:
    """What can be read only once, up to the end of one save and no further."""
    file: Any = io.BytesIO()
    file.name = (
        name
        if isinstance(name := getattr(pipe, "name", None), str)
        else f"the {type(pipe).__name__}"
    )

    def fill(size: float) -> io.BytesIO:
        file.seek(0, io.SEEK_END)
        while file.tell() < size and (
            data := pipe.read(int(min(size - file.tell(), _PIECE_BYTES)))
        ):
            file.write(data)
        file.seek(0)
        return file  # type: ignore[no-any-return]

    header = int.from_bytes(fill(8).getvalue(), "little")
    source = StreamSource(fill(8 + min(header, MAX_MANIFEST_BYTES)))
    return fill(_length(source) if single.is_ours(source, "") else float("inf"))
