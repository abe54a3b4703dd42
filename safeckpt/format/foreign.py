"""Files that others wrote: plain safetensors, and ``torch.save``'s."""

import errno
import io
import json
import pickle
import struct
from typing import Any

import safetensors
import safetensors.torch
import torch

from safeckpt.errors import CorruptCheckpointError, UnsupportedTypeError, warn
from safeckpt.format import single
from safeckpt.format.manifest import MAX_MANIFEST_BYTES
from safeckpt.format.reader import present
from safeckpt.format.streams import NextSave
from safeckpt.format.values import mapped
from safeckpt.storage.base import Source
from safeckpt.storage.local import LocalStore
from safeckpt.threads import parallel_map

_ZIP = b"PK\x03\x04"
_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the number that torch pickles first


def read_foreign(
    source: Source, path: str, map_location: Any, weights_only: bool, **options: Any
) -> Any:
    """``options`` are for ``torch.load``."""
    where = source.describe(path)
    with present(source, path):
        size = source.size(path)
        start = bytes(source.read(path, 0, min(size, 32)))
        if start.startswith(_ZIP) or (start.startswith(b"\x80") and _LEGACY in start):
            value = _read_pickle(source, path, size, map_location, weights_only, options)
        else:
            _check_header(source, path, size, int.from_bytes(start[:8], "little"))
            place, cpu = mapped(map_location, where), torch.device("cpu")
            value = {k: place(t, cpu) for k, t in _read_safetensors(source, path, size).items()}
    warn(
        f"{where} was not written by safeckpt and carries no checksums, so it was not verified. "
        "`safeckpt import` makes a verified file of it."
    )
    return value


def _download(source: Source, path: str, size: int) -> io.BytesIO:
    file = io.BytesIO(bytes(size))
    with file.getbuffer() as buffer:

        def read(offset: int) -> None:
            with source.open(path) as read_into, buffer[offset : offset + source.read_size] as part:
                read_into(offset, [part])

        parallel_map(read, range(0, size, source.read_size), source.threads)
    return file


def _read_pickle(
    source: Source,
    path: str,
    size: int,
    map_location: Any,
    weights_only: bool,
    options: dict[str, Any],
) -> Any:
    where = source.describe(path)
    # An open file, since torch picks another reader for a path that ends in ".safetensors".
    local = isinstance(source, LocalStore)
    with open(path, "rb") if local else _download(source, path, size) as file:
        try:
            is_zip = file.read(len(_ZIP)) == _ZIP
            file.seek(0)
            value = torch.load(file, map_location, weights_only=weights_only, **options)
            if isinstance(source, NextSave) and not is_zip:  # another save may follow
                source.end_at(file.tell())
            return value
        except pickle.UnpicklingError as error:
            if not weights_only:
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
            raise CorruptCheckpointError(f"{where} is damaged: {error}") from error


def _check_header(source: Source, path: str, size: int, length: int) -> None:
    where = source.describe(path)
    try:
        if not 0 < length <= min(size - 8, MAX_MANIFEST_BYTES):
            raise ValueError
        ours = single.has_our_metadata(
            json.loads(source.read(path, 8, length)).get("__metadata__") or {}
        )
    except (ValueError, AttributeError, RecursionError):
        raise CorruptCheckpointError(
            f"{where} is damaged, or is no checkpoint: it does not start as the files of "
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
        raise CorruptCheckpointError(f"{source.describe(path)} is damaged: {error}") from None
