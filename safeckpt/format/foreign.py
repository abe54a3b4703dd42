"""Files that others wrote: plain safetensors, and ``torch.save``'s."""

import errno
import io
import json
import pickle
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from safeckpt.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedTypeError,
    warn,
)
from safeckpt.format import single
from safeckpt.format.lookalikes import mistaken, part_of_a_checkpoint
from safeckpt.format.manifest import MAX_MANIFEST_BYTES
from safeckpt.format.reader import present
from safeckpt.format.streams import NextSave
from safeckpt.format.values import mapped
from safeckpt.storage.base import Source
from safeckpt.storage.local import LocalStore
from safeckpt.threads import parallel_map

_ZIP = b"PK\x03\x04"
_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the number that torch pickles first


class Trust(NamedTuple):
    """How to read what others wrote."""

    weights_only: bool = True
    #: Whether to check the CRCs of a zip, which torch does not.
    checks_zips: bool = False
    options: Mapping[str, Any] = {}  # for ``torch.load``


def read_foreign(source: Source, path: str, map_location: Any, trust: Trust) -> Any:
    where = source.describe(path)
    if part := part_of_a_checkpoint(source, path):
        raise CheckpointNotFoundError(part)
    with present(source, path):
        size = source.size(path)
        start = bytes(source.read(path, 0, min(size, 32)))
        if start.startswith(_ZIP) or (start.startswith(b"\x80") and _LEGACY in start):
            # An open file, since torch picks another reader for a path that ends in ".safetensors".
            is_local = isinstance(source, LocalStore)
            with open(path, "rb") if is_local else _download(source, path, size) as file:
                value = unpickle(file, where, map_location, trust)
                if isinstance(source, NextSave) and not start.startswith(_ZIP):
                    source.end_at(file.tell())  # another save may follow
            return value
        _check_header(source, path, size, start)
        place, cpu = mapped(map_location, where), torch.device("cpu")
        return {k: place(t, cpu) for k, t in _read_safetensors(source, path, size).items()}


def warn_unverified(where: str) -> None:
    warn(
        f"{where} was not written by safeckpt and carries no checksums, so it was not verified. "
        "`safeckpt import` makes a verified file of it."
    )


def _download(source: Source, path: str, size: int) -> io.BytesIO:
    file = io.BytesIO(bytes(size))
    with file.getbuffer() as buffer:

        def read(offset: int) -> None:
            with source.open(path) as read_into, buffer[offset : offset + source.read_size] as part:
                read_into(offset, [part])

        parallel_map(read, range(0, size, source.read_size), source.threads)
    return file


def unpickle(file: IO[bytes], where: str, map_location: Any, trust: Trust) -> Any:
    """What ``torch.save`` wrote."""
    is_zip = file.read(len(_ZIP)) == _ZIP
    if is_zip and trust.checks_zips:
        _check_crcs(file, where)
    file.seek(0)
    try:
        return torch.load(file, map_location, weights_only=trust.weights_only, **trust.options)
    except pickle.UnpicklingError as error:
        if not trust.weights_only:
            raise CorruptCheckpointError(f"{where} is damaged: {error}") from error
        raise UnsupportedTypeError(
            f"{where} is damaged, or holds objects that only pickle can build, which runs "
            "code. If you trust the file, pass weights_only=False to safeckpt.load, or convert "
            "it with `safeckpt import --trust-pickle`."
        ) from error
    except (RuntimeError, EOFError, LookupError, ValueError, OSError, struct.error) as error:
        if "map_location" in str(error) or isinstance(error, torch.OutOfMemoryError):
            raise
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # a seek before 0
            raise
        if "TorchScript" in str(error):
            message = f"{where} is a TorchScript archive, which is code. Use torch.jit.load."
            raise UnsupportedTypeError(message) from error
        if not zipfile.is_zipfile(file) if is_zip else "EOF" in repr(error):
            raise _cut_short(where) from error
        raise CorruptCheckpointError(f"{where} is damaged: {error}") from error


def _check_crcs(file: IO[bytes], where: str) -> None:
    if not zipfile.is_zipfile(file):
        raise _cut_short(where)
    try:
        with zipfile.ZipFile(file) as archive:
            # torch.serialization.set_crc32_options(False) leaves zeros.
            for member in (each for each in archive.infolist() if each.CRC):
                with archive.open(member) as data:
                    while data.read(1 << 20):
                        pass
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise CorruptCheckpointError(f"{where} is damaged: {error}. Get it again.") from None


def _cut_short(where: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{where} is damaged: it is cut short, as an unfinished download, copy or save leaves a "
        "file. Get it again."
    )


def _check_header(source: Source, path: str, size: int, start: bytes) -> None:
    where, length = source.describe(path), int.from_bytes(start[:8], "little")
    if start[8:9] == b"{" and size - 8 < length <= MAX_MANIFEST_BYTES:
        raise _cut_short(where)
    try:
        if not 0 < length <= min(size - 8, MAX_MANIFEST_BYTES):
            raise ValueError
        ours = single.has_our_metadata(
            json.loads(source.read(path, 8, length)).get("__metadata__") or {}
        )
    except (ValueError, AttributeError, RecursionError):
        raise CorruptCheckpointError(
            mistaken(source, path)
            or f"{where} is damaged, or is no checkpoint: it does not start as the files of "
            "safeckpt, safetensors or torch.save do."
        ) from None
    if ours:
        raise CorruptCheckpointError(
            f"{where} has changed since safeckpt wrote it: its header is damaged or rewritten."
        )


def _read_safetensors(source: Source, path: str, size: int) -> dict[str, torch.Tensor]:
    try:
        if isinstance(source, LocalStore):  # cloned, or they would change with the mapped file
            return {k: t.clone() for k, t in safetensors.torch.load_file(path).items()}
        return safetensors.torch.load(_download(source, path, size).getvalue())
    except safetensors.SafetensorError as error:
        if "incomplete" in str(error).lower():
            raise _cut_short(source.describe(path)) from None
        raise CorruptCheckpointError(f"{source.describe(path)} is damaged: {error}") from None
