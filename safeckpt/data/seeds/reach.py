"""Finding the random generators that a dataset, a sampler or a function holds."""

import functools
import logging
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from safeckpt import rng

# Walking a million file names would take longer than starting the workers. So a container that is
# longer than its share of the budget is searched only if one of a few items leads to a generator.
_BUDGET = 10_000
_LEAST_BUDGET = 32
_PROBES = 8
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
OPAQUE = (torch.Tensor, np.ndarray, np.generic, type, types.ModuleType, logging.Logger, DataLoader)


class Found(NamedTuple):
    path: str  # the same in every process, so that it can go into a seed
    value: Any
    holder: Any
    budget: int = _BUDGET


def reachable(root: object, path: str = "", past: Iterable[object] = ()) -> Iterator[Found]:
    """Everything that ``root`` refers to, nearest first, short of ``past`` and of modules."""
    return _walk(deque([Found(path, root, None)]), set(map(id, past)))


def generators(root: object, path: str = "", past: Iterable[object] = ()) -> list[Found]:
    """The generators among ``reachable``, without the global ones."""
    return [found for found in reachable(root, path, past) if _is_seedable(found)]


def _is_seedable(found: Found) -> bool:
    value = found.value
    return (
        isinstance(value, rng.GENERATOR_TYPES)
        and not isinstance(value, random.SystemRandom)
        and value is not torch.default_generator
        and value is not random.random.__self__  # type: ignore[attr-defined]
        and value is not np.random.random.__self__  # type: ignore[attr-defined]
        # Hugging Face's shuffles have to agree between workers, and follow set_epoch already.
        and not is_hugging_face(found.holder)
    )


def is_hugging_face(value: object) -> bool:
    return type(value).__module__.startswith("datasets.")


def _walk(queue: deque[Found], *skipped: set[int]) -> Iterator[Found]:
    """``skipped`` holds the ids of what is not to be entered."""
    seen: set[int] = set()
    while queue:
        found = queue.popleft()
        if any(id(found.value) in ids for ids in (seen, *skipped)):
            continue
        seen.add(id(found.value))
        yield found
        if not issubclass(type(found.value), OPAQUE + rng.GENERATOR_TYPES):
            for name, child, budget in _children(found, (seen, *skipped)):
                if type(child) not in _ATOMS:
                    queue.append(Found(f"{found.path}.{name}", child, found.value, budget))


def _children(found: Found, seen: Sequence[set[int]]) -> Iterator[tuple[object, Any, int]]:
    value = found.value
    if items := _items(value):
        budget = max(found.budget // len(items), _LEAST_BUDGET)
        if len(items) <= found.budget or _is_promising(items, seen):
            keys = list(dict.keys(value)) if issubclass(type(value), dict) else range(len(items))
            for index, (key, item) in enumerate(zip(keys, items, strict=False)):
                yield key if isinstance(key, str | int) else index, item, budget
    for name, member in _members(value):
        yield name, member, found.budget


def _items(value: Any) -> Sequence[Any]:
    """Through the base type's own methods: a subclass may load a sample for each item."""
    kind = type(value)
    if kind in (list, tuple):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return list(dict.values(value))
    for base in list, tuple, deque, set, frozenset:
        if issubclass(kind, base):
            return list(base.__iter__(value))
    return ()


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return
    if kind is types.FunctionType:
        yield "defaults", value.__defaults__
        yield "keywords", value.__kwdefaults__
        yield "closure", value.__closure__
    elif kind is types.CellType:
        yield from _attributes(value, ["cell_contents"])
    elif kind in (types.MethodType, types.BuiltinMethodType) or kind.__name__ == "method":
        yield from _attributes(value, ["__self__", "__func__"])
    elif issubclass(kind, functools.partial):
        yield from _attributes(value, ["func", "args", "keywords"])
    for _, attributes in _attributes(value, ["__dict__"]):
        yield from list(attributes.items())
    slots, shared = _declared(kind)
    yield from _attributes(value, slots)
    yield from shared


def fields(value: object) -> dict[str, Any]:
    """An object's own attributes, those in slots too."""
    slots, _ = _declared(type(value))
    return {**getattr(value, "__dict__", {}), **dict(_attributes(value, slots))}


def _declared(kind: type) -> tuple[list[str], list[tuple[str, Any]]]:
    """The names of a class's slots, and the generators that are attributes of the class."""
    members = [
        item
        for base in kind.__mro__
        if base.__module__ != "builtins"
        for item in vars(base).items()
    ]
    return (
        [name for name, member in members if type(member) is types.MemberDescriptorType],
        [item for item in members if issubclass(type(item[1]), rng.GENERATOR_TYPES)],
    )


def _attributes(value: object, names: list[str]) -> Iterator[tuple[str, Any]]:
    """Reads past ``__getattr__``, which may open a file or ask another process."""
    for name in names:
        try:
            yield name, object.__getattribute__(value, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            continue


def _is_promising(items: Sequence[Any], seen: Sequence[set[int]]) -> bool:
    probes = [*items[:: len(items) // _PROBES], items[-1]]
    queue = deque(Found("", one, None, _LEAST_BUDGET) for one in probes if type(one) not in _ATOMS)
    return any(map(_is_seedable, _walk(queue, *seen)))
