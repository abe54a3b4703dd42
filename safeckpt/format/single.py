"""One-file checkpoints: plain safetensors, with the manifest in the header's metadata."""

import json
from collections.abc import Sequence

from safeckpt.errors import CorruptCheckpointError
from safeckpt.format.manifest import (
    MAX_MANIFEST_BYTES,
    PREFIX,
    Body,
    StoredObject,
    Summary,
    checksum,
    dump_manifest,
    parse_body,
    parse_summary,
)
from safeckpt.format.reader import DataFile, present
from safeckpt.format.stored import Stored
from safeckpt.format.writer import Payload, TensorFile, hash_all
from safeckpt.storage.base import Source

#: The name of the one object in a single file.
VALUE = "value"

_CHECKSUM, _MANIFEST = "safeckpt.checksum", "safeckpt.manifest"
_START = 8 + len(f'{{"__metadata__":{{"format":"pt","{_CHECKSUM}":"')
_STOP = _START + 32
# Three marks, any of which makes a file ours, so that damage cannot pass it off as foreign.
_MARKS = [f'"{_CHECKSUM}":'.encode(), f'"{_MANIFEST}":'.encode(), rb"{\"safeckpt\":"]
_MARKED_BYTES = 160


def lay_out(
    tree: object, payloads: Sequence[Payload], summary: Summary, threads: int
) -> tuple[TensorFile, bytes]:
    """The file and its header. The checksums go before the data, so this reads the data once."""
    hash_all(payloads, threads)
    file = TensorFile("data.safetensors", payloads)
    body = Body.model_construct(
        objects={VALUE: StoredObject(kind="value", state=tree)},
        files=[file.record(b"")],
        tensors=file.entries(0),
    )
    header = file.header({_CHECKSUM: "0" * 32, _MANIFEST: dump_manifest(summary, body).decode()})
    return file, header[:_START] + _header_checksum(header) + header[_STOP:]


def _header_checksum(header: bytes) -> bytes:
    return checksum(header[:_START] + header[_STOP:]).encode()


def is_ours(source: Source, path: str) -> bool:
    with present(source, path):
        start = source.read(path, 0, min(source.size(path), _MARKED_BYTES))
    return any(mark in start for mark in _MARKS)


def has_our_metadata(metadata: dict[str, str]) -> bool:
    """Whether a file that does not start as ours did so once."""
    manifests = (value.startswith(PREFIX.decode()) for value in metadata.values())
    return _CHECKSUM in metadata or _MANIFEST in metadata or any(manifests)


class StoredFile(Stored):
    def _read_summary(self) -> tuple[Summary, int]:
        damaged = CorruptCheckpointError(
            f"{self.location} has changed since it was written: its header is damaged or cut short."
        )
        with present(self.source, self.path):
            size = self.source.size(self.path)
            length = 8 + int.from_bytes(self.source.read(self.path, 0, 8), "little")
            if length > min(size, MAX_MANIFEST_BYTES):
                raise damaged
            header = bytes(self.source.read(self.path, 0, length))
        if header[_START:_STOP] != _header_checksum(header):
            raise damaged
        try:
            # The manifest alone is parsed: the entries after it repeat its tensor table.
            start = _STOP + len(f'","{_MANIFEST}":')
            manifest, _ = json.JSONDecoder().raw_decode(header[start:].decode("ascii"))
            self._manifest: bytes = manifest.encode("ascii")
        except (ValueError, AttributeError, RecursionError):
            raise damaged from None
        self._header_size = length
        text = self._manifest
        return parse_summary(lambda count: text[:count], len(text), self.location), size

    def _read_body(self) -> tuple[Body, list[DataFile]]:
        body = parse_body(self._manifest, self.summary, self.location)
        if len(body.files) != 1 or body.ranks or list(body.objects) != [VALUE]:
            raise CorruptCheckpointError(f"{self.location} has the manifest of no single file.")
        (record,) = body.files
        record.header.size = self._header_size
        if self._size != (expected := self._header_size + record.data_size):
            raise CorruptCheckpointError(
                f"{self.location} has {self._size:,} bytes, and was written with {expected:,}."
            )
        return body, [DataFile(self.source, self.path, record, checked=True)]
