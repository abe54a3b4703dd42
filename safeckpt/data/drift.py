"""What iterating does to a sampler, or to an iterable dataset in the main process.

``random.shuffle(self.indices)`` or ``self.calls += 1`` in ``__iter__`` makes a pass depend on all
those before it, which a new process has not made. So attributes that are numbers, or containers
that kept their length, are saved once they differ from how they were built. Caches and logs grow,
and are left out.
"""

import io
import pickle
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import xxhash

_LARGEST = 16 * 2**20  # bytes of one attribute
_WATCHED = (int, float, list, dict, np.ndarray, torch.Tensor)


class Drift:
    """Watches the attributes of some objects. A change is ``{"<object>.<name>": a pickle}``."""

    def __init__(self, owners: list[Any], data: object) -> None:
        self._built: dict[str, tuple[Any, str, int, bytes]] = {}
        digest = xxhash.xxh3_64()
        for number, owner in enumerate(owners):
            for name, value in getattr(owner, "__dict__", {}).items():
                if value is not data and (dumped := _dump(value)) is not None:
                    self._built[f"{number}.{name}"] = owner, name, _length(value), dumped
                    digest.update(name.encode() + dumped)
        self.digest = digest.hexdigest()  # a change fits only objects that were built alike

    def changes(self) -> dict[str, bytes]:
        found = {}
        for key, (owner, name, length, built) in self._built.items():
            value = vars(owner).get(name)
            if _length(value) == length and (dumped := _dump(value)) not in (None, built):
                found[key] = dumped
        return found

    def apply(self, changes: dict[str, bytes]) -> None:
        """Make ``changes`` the only ones."""
        now = self.changes()
        for key, (owner, name, _, built) in self._built.items():
            if now.get(key) == changes.get(key):
                continue
            live, value = vars(owner).get(name), pickle.loads(changes.get(key, built))
            # In place, since the dataset may hold the same container.
            if isinstance(live, list):
                live[:] = value
            elif isinstance(live, dict):
                live.clear()
                live.update(value)
            else:
                vars(owner)[name] = value


def _length(value: Any) -> int:
    if isinstance(value, np.ndarray | torch.Tensor):
        return int(np.prod(value.shape))
    return len(value) if isinstance(value, list | dict) else -1


def _dump(value: Any) -> bytes | None:
    """Equal bytes for equal values. None for one that is large, or more than plain data."""
    if not isinstance(value, _WATCHED):
        return None
    buffer = _Bounded()
    pickler = _PlainPickler(buffer, 4)
    pickler.fast = True  # no references, which would tell equal values apart
    try:
        pickler.dump(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return buffer.getvalue()


class _Bounded(io.BytesIO):
    def write(self, part: Any) -> int:
        if self.tell() + len(part) > _LARGEST:
            raise ValueError("too large")
        return super().write(part)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Called for all but the built-in values and containers."""
        kind = type(value)
        if kind is defaultdict:
            return dict, (list(value.items()),)
        if kind is torch.Tensor and value.nbytes <= _LARGEST:
            return _tensor, (value.numpy(),)
        is_array = kind is np.ndarray and value.nbytes <= _LARGEST and not value.dtype.hasobject
        # What the above and numpy's own values are rebuilt with.
        is_builder = value is dict or value is _tensor
        is_numpy = callable(value) and str(getattr(value, "__module__", "")).startswith("numpy")
        if is_array or is_builder or is_numpy or isinstance(value, np.generic | np.dtype):
            return NotImplemented
        raise TypeError("not plain data")


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(array)
