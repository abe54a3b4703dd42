"""Copies of plain data, as pickles: the quickest way to compare it and to send it to a worker.

No pickle is saved, and none that was saved is read.
"""

import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sized
from typing import Any

import numpy as np
import torch

LARGEST = 16 * 2**20  # bytes
ANY_SIZE = 2**62
CONTAINERS = (list, dict, set, deque)


def length_of(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError):  # a wrapper of something without a length
        return None


def length(value: Any) -> int:
    if isinstance(value, np.ndarray | torch.Tensor):
        return int(np.prod(value.shape))
    return len(value) if isinstance(value, CONTAINERS) else -1


def dump(value: Any, limit: int) -> bytes | None:
    """Equal bytes for equal values. None for more than plain data, or more than ``limit`` bytes."""
    if length(value) > limit // 2:
        return None
    buffer = _Bounded()
    buffer.limit = limit
    pickler = _PlainPickler(buffer, 4)
    pickler.limit = limit
    pickler.fast = True  # no references, which would tell equal values apart
    try:
        pickler.dump(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return buffer.getvalue()


class _Bounded(io.BytesIO):
    limit: int

    def write(self, part: Any) -> int:
        if self.tell() + len(part) > self.limit:
            raise ValueError("too large")
        return super().write(part)


class _PlainPickler(pickle.Pickler):
    limit: int

    def reducer_override(self, value: Any) -> Any:
        """Called for all but the built-in values and containers."""
        kind = type(value)
        if kind is deque:
            return deque, (list(value), value.maxlen)
        if kind in (defaultdict, Counter, OrderedDict):
            return dict, (list(value.items()),)
        if kind is torch.Tensor and value.nbytes <= self.limit:
            return _tensor, (value.numpy(),)
        is_array = kind is np.ndarray and value.nbytes <= self.limit and not value.dtype.hasobject
        # What the above and numpy's own values are rebuilt with.
        is_builder = value is dict or value is deque or value is _tensor
        is_numpy = callable(value) and str(getattr(value, "__module__", "")).startswith("numpy")
        if is_array or is_builder or is_numpy or isinstance(value, np.generic | np.dtype):
            return NotImplemented
        raise TypeError("not plain data")


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(array, device="cpu")


def put(owner: object, name: str, value: Any) -> None:
    """Set an attribute: in place if it is a container, since others may hold the same one."""
    live = vars(owner).get(name)
    if isinstance(live, CONTAINERS) and isinstance(live, type(value)):
        live.clear()
        live.extend(value) if isinstance(live, list | deque) else live.update(value)
    elif type(live) is type(value) is torch.Tensor and live.is_shared() and not value.dim():
        live.copy_(value)  # workers hold it too
    else:
        vars(owner)[name] = value
