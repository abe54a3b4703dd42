"""Copying and comparing small trees of state."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from safeckpt.errors import UnsupportedTypeError
from safeckpt.format.encode import StateEncoder

_SMALL_BYTES = 1 << 20
_NODE_BYTES = 64


def copied(value: Any) -> Any:
    """A copy that later changes do not reach. Large tensors and unknown objects are shared."""
    if isinstance(value, torch.Tensor):
        if is_lazy(value) or value.numel() * value.element_size() > _SMALL_BYTES:
            return value
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, np.ndarray):
        return value.copy() if value.nbytes <= _SMALL_BYTES else value
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = copied(item)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is deque:
        return deque(map(copied, value), value.maxlen)
    return copy.copy(value) if isinstance(value, set | bytearray) else value


def is_small(value: Any) -> bool:
    """Whether a tree can be stored, and is cheap to store a second time."""
    room, waiting = _SMALL_BYTES, [value]
    while waiting and room >= 0:
        item = waiting.pop()
        room -= _NODE_BYTES
        if isinstance(item, torch.Tensor):
            room -= _SMALL_BYTES if is_lazy(item) else item.numel() * item.element_size()
        elif isinstance(item, np.ndarray):
            room -= item.nbytes
        elif isinstance(item, str | bytes | bytearray):
            room -= len(item)
        elif isinstance(item, dict | list | tuple | set | frozenset | deque):
            if len(item) * _NODE_BYTES > room:
                return False
            waiting += item.values() if isinstance(item, dict) else item
    if room < 0:
        return False
    try:
        require_storable(value, "")
    except UnsupportedTypeError:
        return False
    return True


def require_storable(value: Any, name: str) -> None:
    """Raise now what the first save would, which may be hours away."""
    StateEncoder(lambda tensor: "Convert it to a plain tensor.").encode(value, name)


def same(a: Any, b: Any) -> bool:
    """Equal as settings: a NaN equals a NaN, and a list a tuple."""
    if isinstance(a, torch.Tensor | np.ndarray) or isinstance(b, torch.Tensor | np.ndarray):
        return same(*(x.tolist() if hasattr(x, "tolist") else x for x in (a, b)))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b or (a != a and b != b))


ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()


def differences(saved: Any, live: Any, path: str = "") -> list[tuple[str, str]]:
    """The dotted paths at which two trees differ, each with a line that says how."""
    if type(saved) is dict and type(live) is dict:
        pairs = [(key, saved.get(key, ABSENT), live.get(key, ABSENT)) for key in saved | live]
    elif type(saved) is list and type(live) is list and len(saved) == len(live):
        if not any(isinstance(item, dict) for item in saved):
            return _difference(saved, live, path)
        pairs = list(zip(range(len(saved)), saved, live, strict=True))
    else:
        return _difference(saved, live, path)
    prefix = f"{path}." if path else ""
    return [found for key, a, b in pairs for found in differences(a, b, f"{prefix}{key}")]


def _difference(saved: Any, live: Any, path: str) -> list[tuple[str, str]]:
    if same(saved, live):
        return []
    return [(path, f"{path}: {saved!r:.200} in the checkpoint, {live!r:.200} now")]
