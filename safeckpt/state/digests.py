"""Short texts that are equal for equal values, in any process: for the audit and resume checks."""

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
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense(tensor)
    return plain and tensor.numel() == 1


def local_part(tensor: Any) -> torch.Tensor:
    """What this rank holds of it, outside autograd and in the same memory."""
    with torch.no_grad():
        part: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part.detach()


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Values from all over a dense tensor, on its device."""
    tensor = tensor.resolve_conj().resolve_neg()
    bits = tensor.view(_BY_SIZE.get(tensor.element_size(), tensor.dtype))  # any dtype can be taken
    places = torch.from_numpy(_spread(tensor.numel(), most)).to(tensor.device)
    return bits.take(places).view(tensor.dtype)


def _spread(count: int, most: int) -> "np.ndarray[Any, Any]":
    """By the golden ratio, since an even stride could keep to one column."""
    if count <= most:
        return np.arange(count)
    return (np.arange(most) * 0.6180339887498949 % 1 * count).astype(np.int64)


def global_streams(state: dict[str, Any]) -> dict[str, str]:
    """By name, the digest of each generator in a result of ``rng.get_global_state``."""
    version, words, gauss = state["python"]
    streams = {"torch": state["torch"], "numpy": state["numpy"]}
    streams["python"] = version, np.array(words, np.uint32), gauss
    streams |= {kind: each["states"][each["current"]] for kind, each in state["devices"].items()}
    return {f"{name}'s global generator": text_of(each) for name, each in streams.items()}


def is_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    try:
        return bool(tensor.untyped_storage().data_ptr())  # meta tensors and freed shards have none
    except RuntimeError:  # a subclass that only wraps others
        return False


def _written(value: Any) -> str:
    return hex(value) if isinstance(value, int) and value.bit_length() > 128 else ascii(value)


def _feed(digest: xxhash.xxh3_64, value: Any, most: int | None, depth: int) -> None:
    if most and isinstance(value, str | bytes):
        digest.update(_written((len(value), value[:most])).encode())
    elif isinstance(value, SCALARS):
        digest.update(_written(value).encode() + b",")
    elif isinstance(value, torch.Tensor):
        _feed_tensor(digest, value, most)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(value.flat[_spread(value.size, most)].tobytes() if most else value.tobytes())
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
    if is_dense(tensor):
        if most and tensor.numel() > most:
            tensor = sample(tensor, most)
        for block in blocks(tensor):
            digest.update(block)
    return None
