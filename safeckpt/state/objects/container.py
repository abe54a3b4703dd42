"""Dicts, lists and deques, restored in place. Objects inside are stored under their own names."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from safeckpt.format.forms import as_plain, taken_apart
from safeckpt.format.subclasses import is_built_in, with_attributes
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
from safeckpt.state.copies import (
    NAMESPACES,
    copied,
    is_refillable,
    is_small,
    restored_instance,
    same,
)
from safeckpt.state.overlaps import storage
from safeckpt.state.replay import redecoded, refilled, skeleton
from safeckpt.torch_private.tensors import attributes_of

_LEAVES = {type(None), bool, int, float, str}


def _is_flat(value: Any) -> bool:
    """A history of numbers, which no loop in Python should walk through."""
    return type(value) is list and _LEAVES.issuperset(map(type, value))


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
        self._skipped: frozenset[str] = frozenset()
        #: While loading, by id: the views in it now, and the saved tensors that were views.
        self._views: set[int] = set()
        self._were_views: set[int] | None = None
        #: Likewise, the views of gradients and of optimizers' state.
        self._moments: set[int] = set()
        self._were_moments: set[int] = set()
        #: While restoring, by id: what other containers have filled.
        self._filled: Collection[int] = ()

    def capture(self) -> Captured:
        state = self.target
        if isinstance(state, deque):
            return Captured(state if type(state) is deque else deque(state, state.maxlen))
        if type(state) not in (dict, list, OrderedDict, Counter):  # it comes back in place anyway
            state = dict(state) if isinstance(state, dict) else list(state)
        if self.members:
            state = _standing_in(state, {id(value): key for key, value in self.members.items()})
        if not (tensors := self._kept_in(state)):
            return Captured(state)
        views, moments = (_views(tensors, of) for of in (self.shared.tensors, self.shared.moments))
        return Captured(state, {"views": views, "moments": moments})

    def _kept_in(self, state: Any) -> list[torch.Tensor]:
        return [tensor for tensor in _tensors(state) if self._keeps(tensor)]

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        kind = next(kind for kind in (dict, list, deque) if isinstance(self.target, kind))
        if not isinstance(saved.state, kind):
            then, now = type(saved.state).__name__, type(self.target).__name__
            restoring.problems.append(f"{self.name}: a {then} in the checkpoint, a {now} now")
        elif kind is deque and (most := self.target.maxlen) is not None and len(saved.state) > most:
            restoring.notices.append(
                f"{self.name} has {len(saved.state):,} items in the checkpoint and a maxlen of "
                f"{most:,} now, so only the newest come back. Raise its maxlen to keep them all."
            )

        def apply() -> None:
            self._skipped = restoring.skipped
            restoring.filled.update(self._load(saved.state, saved.notes or {}, restoring.filled))

        return apply

    def _load(self, state: Any, notes: Any = None, filled: Collection[int] = ()) -> set[int]:
        """Views are never written to. The result has the ids of what was.

        With no ``notes``, this is the replay of an epoch's top. All views stay, and so does
        every object that can: by now the script has read them from the container.
        """
        tensors = self._kept_in(self.target)  # held here, so that their ids stay theirs
        self._views = set(map(id, _views(tensors, self.shared.tensors)))
        self._were_views = None if notes is None else set(map(id, notes.get("views", ())))
        is_noted = notes is not None and "moments" in notes
        self._moments = set(map(id, _views(tensors, self.shared.moments) if is_noted else ()))
        self._were_moments = set(map(id, notes["moments"] if is_noted else ()))
        self._filled, done = filled, set[int]()
        self._fill(self.target, state, done)
        return done

    def _keeps(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor that is in the container now takes the saved values in place."""
        return tensor.is_leaf

    def _fill(self, live: Any, saved: Any, done: set[int]) -> None:
        done.add(id(live))
        if isinstance(live, set | deque):
            live.clear()
            # A subclass's own method may count or convert.
            set.update(live, saved) if isinstance(live, set) else deque.extend(live, saved)
            return
        if _is_flat(saved) and not self.members:
            live[:] = saved
            return
        old = dict(elements(live))
        values = {
            key: self._merged(old.get(key), new, done)
            for key, new in elements(saved)
            if not isinstance(new, Member) or new.name in self.members or key in old
        }
        if staying := {id(self.members[name]) for name in self._skipped if name in self.members}:
            values |= {k: v for k, v in old.items() if k not in values and id(v) in staying}
        if isinstance(live, dict):
            live.clear()
            live.update(values)
        else:
            live[:] = values.values()

    def _merged(self, live: Any, saved: Any, done: set[int]) -> Any:
        """The saved value, in the live object if that can be. ``done`` guards against aliases."""
        if isinstance(saved, Member):
            return self.members.get(saved.name, live)
        if live is saved:
            return live
        if id(live) in done or (id(live) in self._filled and not same(live, saved)):
            live = None
        is_replay = self._were_views is None
        if not isinstance(saved, torch.Tensor) and taken_apart(saved):
            if live is None:
                return saved
            done.add(id(live))
            if is_replay and redecoded(live, saved) is live:
                return live
            merged = restored_instance(live, saved, lambda a, b: self._merged(a, b, done))
            if merged is live and is_refillable(live, saved):
                self._fill(live, saved, done)
            return merged
        if type(live) is not list and _is_flat(saved):
            return saved
        if isinstance(saved, dict | list):
            live = live if type(live) is type(saved) else copy.copy(saved)
            self._fill(live, saved, done)
        elif type(saved) is tuple:
            old = live if type(live) is tuple and len(live) == len(saved) else [None] * len(saved)
            return tuple(self._merged(a, b, done) for a, b in zip(old, saved, strict=True))
        elif id(live) in self._views:
            return live if self._were_views is None or id(saved) in self._were_views else saved
        elif id(live) in self._moments and id(saved) not in self._were_moments:
            return saved
        elif isinstance(live, torch.Tensor) and self._keeps(live) and not misfit(saved, live):
            copy_into(live, saved)
            with_attributes(live, attributes_of(saved) if is_built_in(saved) else {})
        elif type(live) is type(saved) is np.ndarray and _takes(live, saved):
            live[...] = saved
        elif is_refillable(live, saved):
            self._fill(live, saved, done)
        elif is_replay and type(live) is type(saved) and type(live) in NAMESPACES:
            self._fill(vars(live), vars(saved), done)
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
        state = refilled(self.target, mark["small"], self.shared.tensors())
        for key in mark.get("large", ()):
            if key in self.target:
                state[key] = self.target[key]
        self._load(state)

    def hold(self) -> Action:
        state, before = copied(self.capture().state), list(elements(self.target))
        live = skeleton(self.target)

        def undo() -> None:
            if isinstance(self.target, dict):  # so that whoever holds a value still holds ours
                self.target.update({k: v for k, v in before if k not in self.target})
            self._load(refilled(live, state, self.shared.tensors()))

        return undo


class ExtraAdapter(ContainerAdapter):
    """The manager's ``extra``."""

    def _keeps(self, tensor: torch.Tensor) -> bool:
        # Others may be views of something else, as the tensors of a `state_dict()` are.
        return tensor.is_leaf and tensor.requires_grad


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    waiting, seen = [value], {id(value)}
    while waiting:
        for _, item in () if _is_flat(value := waiting.pop()) else elements(value):
            if isinstance(item, torch.Tensor):
                yield item
            elif type(item) not in _LEAVES and id(item) not in seen:
                plain = vars(item) if type(item) in NAMESPACES else as_plain(item)
                if isinstance(plain, dict | list | tuple):
                    seen.add(id(item))
                    waiting.append(plain)


def _views(
    tensors: list[torch.Tensor], of: Callable[[], Iterable[torch.Tensor]]
) -> list[torch.Tensor]:
    """Those whose memory is a registered object's, as the tensors of a ``state_dict()``."""
    taken = set(map(storage, of())) - {0} if tensors else ()
    return [tensor for tensor in tensors if storage(tensor) in taken]


def _takes(live: "np.ndarray[Any, Any]", saved: "np.ndarray[Any, Any]") -> bool:
    return live.flags.writeable and (live.shape, live.dtype) == (saved.shape, saved.dtype)


def _standing_in(value: Any, names: dict[int, str]) -> Any:
    if id(value) in names:
        return Member(names[id(value)])
    if _is_flat(value):
        return value
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _standing_in(item, names)
        return result
    if type(value) in (list, tuple):
        return type(value)(_standing_in(item, names) for item in value)
    return value
