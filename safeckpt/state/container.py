"""Dicts and lists, restored in place. Objects inside them are stored under names of their own."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from safeckpt.format.tree import Member
from safeckpt.state.base import (
    Action,
    Adapter,
    Captured,
    Restoring,
    Saved,
    Shared,
    copy_into,
    misfit,
)
from safeckpt.state.copies import copied, is_small


def elements(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif type(value) is tuple or isinstance(value, list):
        yield from enumerate(value)


class ContainerAdapter(Adapter[Any]):
    kind = "container"
    keeps_device = True

    def __init__(self, name: str, target: Any, shared: Shared) -> None:
        super().__init__(name, target, shared)
        #: The objects inside that have adapters of their own, by name.
        self.members: dict[str, Any] = {}

    def capture(self) -> Captured:
        state = self.target
        if type(state) not in (dict, list, OrderedDict, Counter):  # it comes back in place anyway
            state = dict(state) if isinstance(state, dict) else list(state)
        if self.members:
            state = _standing_in(state, {id(value): key for key, value in self.members.items()})
        return Captured(state)

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        if not isinstance(saved.state, dict if isinstance(self.target, dict) else list):
            then, now = type(saved.state).__name__, type(self.target).__name__
            restoring.problems.append(f"{self.name}: a {then} in the checkpoint, a {now} now")
        return lambda: self._fill(self.target, saved.state, set())

    def _keeps(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor that is in the container now takes the saved values in place."""
        return tensor.is_leaf

    def _fill(self, live: Any, saved: Any, done: set[int]) -> None:
        done.add(id(live))
        if isinstance(live, dict):
            values = {key: self._merged(live.get(key), new, done) for key, new in saved.items()}
            live.clear()
            live.update(values)
        else:
            old = [*live, *[None] * len(saved)]
            live[:] = [self._merged(old[at], new, done) for at, new in enumerate(saved)]

    def _merged(self, live: Any, saved: Any, done: set[int]) -> Any:
        """The saved value, in the live object if that can be. ``done`` guards against aliases."""
        if isinstance(saved, Member):
            return self.members.get(saved.name, live)
        if live is saved:
            return live
        live = None if id(live) in done else live
        if isinstance(saved, dict | list):
            live = live if type(live) is type(saved) else copy.copy(saved)
            self._fill(live, saved, done)
        elif type(saved) is tuple:
            old = live if type(live) is tuple and len(live) == len(saved) else [None] * len(saved)
            return tuple(self._merged(a, b, done) for a, b in zip(old, saved, strict=True))
        elif isinstance(live, torch.Tensor) and self._keeps(live) and not misfit(saved, live):
            copy_into(live, saved)
        elif type(live) is type(saved) is np.ndarray and _takes(live, saved):
            live[...] = saved
        elif type(live) is type(saved) is set:
            live.clear()
            live.update(saved)
        elif type(live) is type(saved) is deque and live.maxlen == saved.maxlen:
            live.clear()
            live.extend(saved)
        else:
            return saved
        done.add(id(live))
        return live

    def mark(self) -> Any:
        state = self.capture().state
        if not isinstance(state, dict):
            return {"small": copied(state)} if is_small(state) else None
        small = {key: copied(value) for key, value in state.items() if is_small({key: value})}
        return {"small": small, "large": [key for key in state if key not in small]}

    def rewind(self, mark: Any) -> None:
        state = copied(mark["small"])
        for key in mark.get("large", ()):
            if key in self.target:
                state[key] = self.target[key]
        self._fill(self.target, state, set())

    def hold(self) -> Action:
        state, before = copied(self.capture().state), list(elements(self.target))

        def undo() -> None:
            if isinstance(self.target, dict):  # so that whoever holds a value still holds ours
                self.target.update({k: v for k, v in before if k not in self.target})
            self._fill(self.target, copied(state), set())

        return undo


class ExtraAdapter(ContainerAdapter):
    """The manager's ``extra``."""

    def _keeps(self, tensor: torch.Tensor) -> bool:
        # Others may be views of something else, as the tensors of a `state_dict()` are.
        return tensor.is_leaf and tensor.requires_grad


def _takes(live: "np.ndarray[Any, Any]", saved: "np.ndarray[Any, Any]") -> bool:
    return live.flags.writeable and (live.shape, live.dtype) == (saved.shape, saved.dtype)


def _standing_in(value: Any, names: dict[int, str]) -> Any:
    if id(value) in names:
        return Member(names[id(value)])
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _standing_in(item, names)
        return result
    if type(value) in (list, tuple):
        return type(value)(_standing_in(item, names) for item in value)
    return value
