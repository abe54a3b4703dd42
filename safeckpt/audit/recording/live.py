"""What the script's variables hold and no manager does. Looking changes nothing."""

import argparse
import contextlib
import functools
import inspect
import itertools
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import data

from safeckpt import rng
from safeckpt.audit.recording import loops
from safeckpt.audit.records import Live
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
_WORDS = re.compile(r"[A-Z]?[a-z]+")
_ASIDE = frozenset(
    {"log", "logs", "logged", "logger", "logging", "writer", "tracker", "history", "stats"}
    | {"meter", "meters", "metric", "metrics", "torchmetrics", "progress", "bar", "pbar"}
    | {"time", "times", "timer", "clock", "elapsed", "speed", "throughput", "profiler"}
)


class _Node(NamedTuple):
    path: str  # as the script would write it
    where: str  # the function that has the variable
    value: Any
    role: str
    passing: frozenset[str]
    depth: int = 0


def live_state(frame: FrameType, registries: Iterable[Registry]) -> dict[str, Live]:
    """``frame`` is the one that called the manager."""
    walk = _Walk(registries, _package(frame.f_globals.get("__name__")))
    queue = deque(walk.variables(frame))
    for _ in range(_MOST_NODES):
        if not queue:
            break
        # The script's objects may do anything when asked, and an audit must not end it.
        with contextlib.suppress(Exception):
            queue.extend(walk.visit(queue.popleft()))
    return walk.found


class _Walk:
    def __init__(self, registries: Iterable[Registry], package: str) -> None:
        self.found: dict[str, Live] = {}
        self._package = package
        self._seen: dict[int, Any] = {}  # holds them, so that no id is used twice
        adapters = [each for registry in registries for each in registry.adapters.values()]
        tensors = [tensor for each in adapters for _, tensor in each.parameters()]
        # Too much else is as long as some bias.
        self._shapes = {shape for shape in map(_shape, tensors) if len(shape) > 1}
        for module in (each.target for each in adapters if each.kind == "module"):
            tensors += persistent_buffers(module)
        self._registered = {id(each.target) for each in adapters} | set(map(id, tensors))
        self._memory = set(map(_address, tensors)) - {0}

    def variables(self, frame: FrameType | None) -> Iterator[_Node]:
        frames: list[FrameType] = []
        while frame is not None:
            if self._is_users(frame.f_globals.get("__name__")):
                frames.insert(0, frame)
            frame = frame.f_back
        line = loops.Line(False, frozenset())
        scopes: dict[int, tuple[str, dict[str, Any], frozenset[str]]] = {}
        for each in frames:
            code = each.f_code
            line = loops.at_line(code.co_filename, each.f_lineno, line.in_loop)
            scopes.setdefault(id(each.f_globals), ("", each.f_globals, line.passing))
            if code.co_flags & inspect.CO_OPTIMIZED:
                scopes[id(each)] = (f" in {code.co_name}()", _locals(each), line.passing)
        # An object may be found under another name than the one that a loop has for it.
        attributes = {name for *_, passing in scopes.values() for name in passing if name[0] == "."}
        for where, variables, passing in scopes.values():
            scope = _Node("", where, None, "kept", passing | attributes)
            for name in sorted(name for name in variables if not name.startswith("__")):
                yield _child(scope, name, variables[name])

    def _is_users(self, module: str | None) -> bool:
        return _package(module) == self._package or _is_outside_libraries(module)

    def visit(self, node: _Node) -> Iterable[_Node]:
        value = node.value
        if isinstance(value, int | float | np.number):
            is_count = isinstance(value, int | np.integer) and not isinstance(value, bool)
            return self._note(node, "count" if is_count else "number", value)
        if id(value) in self._seen or isinstance(value, type) or inspect.ismodule(value):
            return ()
        self._seen[id(value)] = value
        if isinstance(value, data.DataLoader):
            return self._children(node._replace(role="aside"), ".", [("dataset", value.dataset)])
        if id(value) in self._registered:
            # What a state_dict() leaves out is most often a cache.
            is_container = isinstance(value, dict | list)
            return () if is_container else self._attributes(node._replace(role="aside"))
        if isinstance(value, ARRAYS):
            return self._arrays(node, [value])
        if isinstance(value, dict | list | tuple | deque):
            return self._container(node)
        return self._object(node)

    def _object(self, node: _Node) -> Iterable[_Node]:
        value, kind = node.value, type(node.value)
        is_data = isinstance(value, data.Dataset | data.Sampler)  # they hold caches
        if is_data or _is_aside(f"{_package(kind.__module__)} {kind.__name__}"):
            node = node._replace(role="aside")
        if isinstance(value, rng.GENERATOR_TYPES):
            return self._note(node, "generator", rng.get_state(value))
        if isinstance(value, nn.Module):
            if tensors := self._unregistered([*value.parameters(), *persistent_buffers(value)]):
                self._seen.update((id(tensor), tensor) for tensor in tensors)
                return self._note(node, "module", [text_of(one, _SAMPLE) for one in tensors])
            return self._attributes(node._replace(role="aside"))
        for base, name in _BY_TYPE:
            if isinstance(value, base):
                if self._wraps_registered(value, name):
                    return ()
                state = value.state_dict()
                kept = {key: state[key] for key in state if key not in SCHEDULER_BOOKKEEPING}
                return self._note(node, name, kept)
        if not self._is_users(kind.__module__) and hasattr(kind, "load_state_dict"):
            # By its attributes: a library's state_dict() may gather from other ranks.
            return self._attributes(node, always=True)
        return self._attributes(node)

    def _wraps_registered(self, value: Any, kind: str) -> bool:
        inner = [vars(value).get(name) for name in (kind, "_" + kind)]
        return any(each is not None and id(each) in self._registered for each in inner)

    def _attributes(self, node: _Node, *, always: bool = False) -> Iterable[_Node]:
        value = node.value
        if not (always or isinstance(value, _OPEN) or self._is_users(type(value).__module__)):
            return ()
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
        if len(items) > _MOST_ITEMS or isinstance(value, deque):
            return self._note(node, "data", (len(value), value))
        plain = [(key, item) for key, item in items if isinstance(key, str | int)]
        return self._children(node, "[]", plain)

    def _arrays(self, node: _Node, arrays: list[Any]) -> Iterable[_Node]:
        if not (arrays := self._unregistered(arrays)):
            return ()
        first = arrays[0]
        if first is node.value and isinstance(first, torch.Tensor) and is_number(first):
            return self._note(node, "number", first)
        if any(isinstance(one, torch.Tensor) and _shape(one) in self._shapes for one in arrays):
            return self._note(node, "weights", [text_of(one, _SAMPLE) for one in arrays])
        return self._note(node, "tensor" if first is node.value else "data", arrays)

    def _unregistered(self, arrays: list[Any]) -> list[Any]:
        others = (array for array in arrays if id(array) not in self._registered)
        return [array for array in others if _address(array) not in self._memory]

    def _children(self, node: _Node, how: str, items: Iterable[tuple[Any, Any]]) -> list[_Node]:
        if node.depth >= _DEEPEST:
            return []
        return [_child(node, f".{key}" if how == "." else f"[{key!a}]", v) for key, v in items]

    def _note(self, node: _Node, kind: str, value: Any) -> tuple[()]:
        self.found[node.path + node.where] = Live(kind, text_of(value, 16 * _SAMPLE), node.role)
        return ()


def _child(parent: _Node, part: str, value: Any) -> _Node:
    path, role = parent.path + part, parent.role
    if part.lstrip(".").startswith("_") or _is_aside(part):
        role = "aside"
    elif role == "kept" and (path in parent.passing or part in parent.passing):
        role = "passing"
    return _Node(path, parent.where, value, role, parent.passing, parent.depth + 1)


def _is_aside(name: str) -> bool:
    return any(word.lower() in _ASIDE for word in _WORDS.findall(name))


def _locals(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = {name: value for name, value in snapshot.items() if value is not snapshot}
    # Before Python 3.13 the frame keeps this snapshot, and a pass lasts as long as its iterator.
    if type(snapshot) is dict:
        for name, value in variables.items():
            if isinstance(value, Iterator):
                del snapshot[name]
    return variables


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@functools.cache
def _is_outside_libraries(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None or _package(module) in ("safeckpt", "torch", "sitecustomize"):
        return module in ("__main__", "__mp_main__")
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return not installed and not file.startswith(sysconfig.get_path("stdlib") + os.sep)


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _address(array: Any) -> int:
    """Where a tensor's storage is, which its views share; 0 if it has none."""
    try:
        return int(local_part(array).untyped_storage().data_ptr())
    except (AttributeError, RuntimeError, ValueError):
        return 0
