"""What the script's variables hold and no manager does. Looking changes nothing."""

import argparse
import contextlib
import ctypes
import functools
import inspect
import itertools
import operator
import os
import sys
import sysconfig
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import data

from safeckpt import rng
from safeckpt.state.digests import ARRAYS, is_number, local_part, text_of
from safeckpt.state.registry import Registry
from safeckpt.torch_private.audited import SCHEDULER_BOOKKEEPING, persistent_buffers

# Limits that keep a look quick beside a large dataset.
_MOST_NODES, _MOST_ITEMS, _DEEPEST, _SAMPLE = 5000, 32, 6, 4096

_BY_TYPE: list[tuple[Any, str]] = [
    (torch.optim.lr_scheduler.LRScheduler, "scheduler"),
    (torch.optim.Optimizer, "optimizer"),
    (torch.amp.GradScaler, "scaler"),
]
_MODULE_PARTS = frozenset(vars(nn.Module()))
_OPEN = (SimpleNamespace, argparse.Namespace, data.Dataset, data.Sampler, nn.Module)

Assign = Callable[[Any], object]


class Variable(NamedTuple):
    kind: str
    text: str
    value: Any
    assign: Assign


class _Node(NamedTuple):
    path: str  # as the script would write it
    where: str  # the function that has the variable
    value: Any
    assign: Assign
    depth: int = 0
    is_in_library: bool = False  # whose caches and counts are its own affair


def variables(frame: FrameType, registries: Iterable[Registry]) -> dict[str, Variable]:
    """``frame`` is the one that called the manager."""
    frames = [each for each, _ in traceback.walk_stack(frame)][::-1]
    names = [each.f_globals.get("__name__", "") for each in frames]
    # The caller may be the user's installed package, or a framework, whose `self` holds callbacks.
    is_framework = any(name.startswith("safeckpt.integrations.") for name in names)
    walk = _Walk(registries, None if is_framework else _package(names[-1]))
    queue, later = deque(walk.variables(frames)), deque(walk.modules)
    if is_framework:
        owners = (each for each in frames if "self" in each.f_code.co_varnames)
        later += (_Node("self", _where(f), _locals(f).get("self"), id, 0, True) for f in owners)
    for _ in range(2 * _MOST_NODES):
        if not (queue or later):
            break
        # The script's objects may do anything when asked, and an audit must not end it.
        with contextlib.suppress(Exception):
            for child in walk.visit((queue or later).popleft()):
                (later if child.is_in_library else queue).append(child)
    return walk.found


class _Walk:
    def __init__(self, registries: Iterable[Registry], package: str | None) -> None:
        self.found: dict[str, Variable] = {}
        self._package = package
        self._seen: dict[int, Any] = {}  # holds them, so that no id is used twice
        adapters = [each for registry in registries for each in registry.adapters.values()]
        tensors = [tensor for each in adapters for _, tensor in each.parameters()]
        for module in (each.target for each in adapters if each.kind == "module"):
            tensors += persistent_buffers(module)
        #: Under a framework, the script may have no variable for them.
        self.modules = [_Node(a.name, "", a.target, id) for a in adapters if a.kind == "module"]
        self._registered = {id(each.target) for each in adapters} | set(map(id, tensors))
        self._memory = set(map(_address, tensors)) - {0}

    def variables(self, frames: list[FrameType]) -> Iterator[_Node]:
        scopes: dict[int, tuple[str, dict[str, Any], Callable[[str, Any], object]]] = {}
        for each in (f for f in frames if self._is_users(f.f_globals.get("__name__"))):
            scopes.setdefault(id(each.f_globals), ("", each.f_globals, each.f_globals.__setitem__))
            if each.f_code.co_flags & inspect.CO_OPTIMIZED:
                assign = functools.partial(_set_local, each)
                scopes[id(each)] = _where(each), _locals(each), assign
        for where, values, setter in scopes.values():
            for name in sorted(name for name in values if not name.startswith("__")):
                yield _Node(name, where, values[name], functools.partial(setter, name))

    def _is_users(self, module: str | None) -> bool:
        return _package(module) == self._package or _is_outside_libraries(module)

    def visit(self, node: _Node) -> Iterable[_Node]:
        value = node.value
        if isinstance(value, int | float | np.number):
            is_count = isinstance(value, int | np.integer) and not isinstance(value, bool)
            return self._note(node, "count" if is_count else "number", value)
        makers = {_package(each.__module__) for each in type(value).__mro__}
        is_ours = _package(type(value).__module__) == "safeckpt" and "transformers" not in makers
        if id(value) in self._seen or isinstance(value, type) or inspect.ismodule(value):
            return ()
        self._seen[id(value)] = value
        if isinstance(value, data.DataLoader):
            return self._children(node, ".", [("dataset", value.dataset)])
        if id(value) in self._registered:
            return () if isinstance(value, dict | list) else self._attributes(node)
        if isinstance(value, ARRAYS):
            return self._arrays(node, [value])
        if isinstance(value, dict | list | tuple | deque):
            return self._container(node)
        return () if is_ours else self._object(node)

    def _object(self, node: _Node) -> Iterable[_Node]:
        value = node.value
        if isinstance(value, rng.GENERATOR_TYPES):
            return self._note(node._replace(is_in_library=False), "generator", rng.get_state(value))
        if isinstance(value, nn.Module):
            if tensors := self._unregistered([*value.parameters(), *persistent_buffers(value)]):
                self._seen.update((id(tensor), tensor) for tensor in tensors)
                return self._note(node, "module", [text_of(one, _SAMPLE) for one in tensors])
            return self._attributes(node)
        for base, name in _BY_TYPE:
            if isinstance(value, base):
                if node.is_in_library or self._wraps_registered(value, name):
                    return ()
                state = value.state_dict()
                kept = {key: state[key] for key in state if key not in SCHEDULER_BOOKKEEPING}
                return self._note(node, name, kept)
        return self._attributes(node)

    def _wraps_registered(self, value: Any, kind: str) -> bool:
        inner = [vars(value).get(name) for name in (kind, "_" + kind)]
        return any(each is not None and id(each) in self._registered for each in inner)

    def _attributes(self, node: _Node) -> Iterable[_Node]:
        """Not by a ``state_dict()``, which may gather from other ranks."""
        value, kind = node.value, type(node.value)
        is_open = isinstance(value, _OPEN) or hasattr(kind, "load_state_dict")
        if self._is_users(kind.__module__):  # as a callback is, wherever it is held
            node = node._replace(is_in_library=False)
        elif not is_open:
            node = node._replace(is_in_library=True)
        items = dict(getattr(value, "__dict__", {}))
        if isinstance(value, nn.Module):
            items = {name: item for name, item in items.items() if name not in _MODULE_PARTS}
            items.update([*value.named_buffers(recurse=False), *value.named_children()])
        return self._children(node, ".", items.items())

    def _container(self, node: _Node) -> Iterable[_Node]:
        value = node.value
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        items = list(itertools.islice(pairs, _SAMPLE))
        values = [item for _, item in items]
        if all(isinstance(item, ARRAYS) for item in values) and any(item.ndim for item in values):
            return self._arrays(node, values)
        is_flat = not isinstance(value, dict) and all(isinstance(x, int | float) for x in values)
        if len(items) > _MOST_ITEMS or isinstance(value, deque) or is_flat:
            return self._note(node, "data", (len(value), value))
        plain = [(key, item) for key, item in items if isinstance(key, str | int)]
        return self._children(node, "[]", plain)

    def _arrays(self, node: _Node, arrays: list[Any]) -> Iterable[_Node]:
        if not (arrays := self._unregistered(arrays)):
            return ()
        first = arrays[0]
        if first is node.value and isinstance(first, torch.Tensor) and is_number(first):
            return self._note(node, "number", first)
        return self._note(node, "tensor" if first is node.value else "data", arrays)

    def _unregistered(self, arrays: list[Any]) -> list[Any]:
        others = (array for array in arrays if id(array) not in self._registered)
        return [array for array in others if _address(array) not in self._memory]

    def _children(self, node: _Node, how: str, items: Iterable[tuple[Any, Any]]) -> list[_Node]:
        setter: Any = setattr if how == "." else operator.setitem
        return [
            node._replace(
                path=node.path + (f".{key}" if how == "." else f"[{key!a}]"),
                value=value,
                assign=functools.partial(setter, node.value, key),
                depth=node.depth + 1,
            )
            for key, value in (items if node.depth < _DEEPEST else ())
        ]

    def _note(self, node: _Node, kind: str, state: Any) -> tuple[()]:
        if not node.is_in_library:
            text = text_of(state, 16 * _SAMPLE)
            self.found[node.path + node.where] = Variable(kind, text, node.value, node.assign)
        return ()


def _where(frame: FrameType) -> str:
    return f" in {frame.f_code.co_name}()"


def _locals(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = {name: value for name, value in snapshot.items() if value is not snapshot}
    # Before Python 3.13 the frame keeps this snapshot, and a pass lasts as long as its iterator.
    if type(snapshot) is dict:
        for name, value in variables.items():
            if isinstance(value, Iterator):
                del snapshot[name]
    return variables


def _set_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _locals(frame)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@functools.cache
def _is_outside_libraries(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None or _package(module) in ("safeckpt", "torch", "sitecustomize"):
        return module in ("__main__", "__mp_main__")
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return not installed and not file.startswith(sysconfig.get_path("stdlib") + os.sep)


def _address(array: Any) -> int:
    """Where a tensor's storage is, which its views share; 0 if it has none."""
    try:
        return int(local_part(array).untyped_storage().data_ptr())
    except (AttributeError, RuntimeError, ValueError):
        return 0
