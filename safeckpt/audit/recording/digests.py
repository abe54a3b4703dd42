"""Short texts that are equal for equal values, in any process."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from safeckpt.format.memory import blocks

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, PurePath, Enum)
ARRAYS = (torch.Tensor, np.ndarray)
_DEEPEST = 12
_LONGEST = 48


def text_of(value: Any, most: int | None = None) -> str:
    """A small value as it is written, or else ``#`` and a digest.

    With ``most``, only about that many elements of each array and container are read.
    """
    if isinstance(value, torch.Tensor) and is_number(value):
        value = value.item()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, SCALARS) and len(text := _written(value)) <= _LONGEST:
        return text
    digest = xxhash.xxh3_64()
    _feed(digest, value, most, 0)
    return "#" + digest.hexdigest()


def is_number(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and _is_dense(tensor)
    return plain and tensor.numel() == 1


def local_part(tensor: Any) -> torch.Tensor:
    """What this rank holds of it, outside autograd and in the same memory."""
    with torch.no_grad():
        part: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part.detach()


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    try:
        return bool(tensor.untyped_storage().data_ptr())  # meta tensors and freed shards have none
    except RuntimeError:  # a subclass that only wraps others
        return False


def _written(value: Any) -> str:
    return hex(value) if isinstance(value, int) and value.bit_length() > 128 else ascii(value)


def _feed(digest: xxhash.xxh3_64, value: Any, most: int | None, depth: int) -> None:
    if isinstance(value, SCALARS):
        digest.update(_written(value).encode() + b",")
    elif isinstance(value, torch.Tensor):
        _feed_tensor(digest, value, most)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(value.flat[:most].tobytes())
    elif depth < _DEEPEST and (parts := _parts(value)) is not None:
        digest.update(b"(")
        for part in itertools.islice(parts, most):
            _feed(digest, part, most and max(most // 16, 2), depth + 1)
        digest.update(b")")
    else:  # its repr may hold an address
        digest.update(type(value).__name__.encode())


def _parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | deque | range):
        return value
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, set | frozenset):
        return sorted(map(text_of, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    # A batch of a class of its own, as graph libraries have.
    held = getattr(value, "__dict__", {}).values()
    return [part for part in held if isinstance(part, ARRAYS)] or None


def _feed_tensor(digest: xxhash.xxh3_64, tensor: torch.Tensor, most: int | None) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = local_part(tensor)
    if tensor.is_nested:
        return _feed(digest, tensor.unbind(), most, 0)
    digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        sparse = tensor.to_dense().to_sparse() if tensor.is_mkldnn else tensor.to_sparse()
        return _feed(digest, (sparse.coalesce().indices(), sparse.coalesce().values()), most, 0)
    if _is_dense(tensor):
        if most and tensor.numel() > most:  # rows from all over it
            tensor = tensor[:: min(tensor.numel() // most, len(tensor))]
        for block in blocks(tensor):
            digest.update(block)
    return None
