"""Copying and comparing small trees of state."""

import copy
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from safeckpt.errors import UnsupportedTypeError
from safeckpt.format.encode import StateEncoder
from safeckpt.format.forms import as_plain, taken_apart
from safeckpt.format.subclasses import inner_tensors, is_built_in
from safeckpt.format.tree import MAX_DEPTH, Parts, plain_form
from safeckpt.state.dtensor import is_dtensor
from safeckpt.torch_private.dtensor import local
from safeckpt.torch_private.tensors import attributes_of

_SMALL_BYTES = 1 << 20
_NODE_BYTES = 64
NAMESPACES = (Namespace, SimpleNamespace)


class Opened(NamedTuple):
    kind: str
    parts: Parts
    build: Callable[[Parts], Any]

    def map(self, change: Callable[[Any], Any]) -> Any:
        return self.build({name: change(part) for name, part in self.parts.items()})


def opened(value: Any) -> Opened | None:
    """The parts of an instance or a namespace, if another can be built from them."""
    if type(value) in NAMESPACES:
        return Opened("attributes", vars(value), lambda parts: _namespace(type(value), parts))
    if (found := taken_apart(value)) is None:
        return None
    form, kind, parts = found
    # The save says what is wrong with a hazard.
    return None if kind == "enum" or form.hazard() else Opened(kind, parts, form.builder(kind))


def _namespace(kind: type, parts: Parts) -> Any:
    made = kind()
    vars(made).update(parts)
    return made


def copied(value: Any) -> Any:
    """A copy that later changes do not reach. Large tensors and unknown objects are shared."""
    if found := opened(value):
        return found.map(copied)
    if isinstance(value, torch.Tensor):
        if is_lazy(value) or value.numel() * value.element_size() > _SMALL_BYTES:
            return value
        clone = value.detach().clone().requires_grad_(value.requires_grad)
        vars(clone).update(attributes_of(value) if type(value) is torch.Tensor else {})
        return clone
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


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """Everything inside a tree that is no container and no instance."""
    value = as_plain(value)
    if (isinstance(value, dict) or type(value) in (list, tuple, deque)) and depth < MAX_DEPTH:
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, depth + 1)
    else:
        yield value


def is_small(value: Any) -> bool:
    """Whether a tree can be stored, and is cheap to store a second time."""
    room, waiting = _SMALL_BYTES, [value]
    while waiting and room >= 0:
        item = waiting.pop()
        room -= _NODE_BYTES
        if found := opened(item):
            waiting += found.parts.values()
        elif isinstance(item, torch.Tensor):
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
    a, b = _as_parts(a), _as_parts(b)
    if isinstance(a, torch.Tensor | np.ndarray) or isinstance(b, torch.Tensor | np.ndarray):
        return same(*(x.tolist() if hasattr(x, "tolist") else x for x in (a, b)))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque) and isinstance(b, list | tuple | deque):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b or (a != a and b != b))


def _as_parts(value: Any) -> Any:
    """A class's own ``==`` may go by identity, fail on tensors, or be code that a file chose."""
    if type(value) in NAMESPACES:
        return vars(value)
    found = taken_apart(value)
    return plain_form(*found[1:]) if found else value


def _shown(value: Any) -> Any:
    value = _as_parts(value)
    if type(value) is dict:
        return {key: _shown(item) for key, item in value.items()}
    return type(value)(map(_shown, value)) if type(value) in (list, tuple) else value


def restored_instance(live: Any, saved: Any, merge: Callable[[Any, Any], Any]) -> Any:
    """``saved``, in ``live`` if that is an instance of its class which can be changed.

    ``merge`` does the same for a live part and a saved one.
    """
    found = taken_apart(saved) if type(live) is type(saved) else None
    if found is None or found[1] in ("enum", "tensor", "encoded"):
        return saved
    form, kind, parts = found
    if form.is_mutable() or is_refillable(live, saved):
        old = form.attributes(live)
        new = {name: merge(old.get(name), part) for name, part in form.attributes(saved).items()}
        return form.set_attributes(live, new)
    if kind == "reduced" or (before := taken_apart(live)) is None:
        return saved
    return form.builder(kind)({k: merge(before[2].get(k), part) for k, part in parts.items()})


def is_refillable(live: Any, saved: Any) -> bool:
    """Whether both are containers of one class, and the live one can take the other's items."""
    if type(live) is not type(saved):
        return False
    return (
        live.maxlen == saved.maxlen
        if isinstance(live, deque)
        else isinstance(live, dict | list | set)
    )


def subclass_difference(saved: Any, live: Any) -> str | None:
    """Why a saved tensor subclass would not be copied into a live tensor bit for bit."""
    if type(saved) is torch.Tensor:
        return None
    if is_dtensor(saved) and is_dtensor(live):
        saved, live = local(saved), local(live)
    if is_built_in(saved):
        return None
    if type(saved) is not type(live):
        return f"a {type(saved).__name__} in the checkpoint, a {type(live).__name__} now"
    found = differences(_build_of(saved), _build_of(live)) if inner_tensors(saved) else []
    return f"its {found[0][1]}" if found else None


def _build_of(tensor: Any) -> dict[str, Any]:
    """All about a wrapper subclass but its values and its device."""
    settings = [
        each for each in leaves(tensor.__tensor_flatten__()[1]) if type(each) is not torch.device
    ]
    forms = {name: (tuple(t.shape), t.dtype) for name, t in inner_tensors(tensor).items()}
    return forms | {"settings": settings}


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
    return [(path, f"{path}: {_shown(saved)!r:.200} in the checkpoint, {_shown(live)!r:.200} now")]
