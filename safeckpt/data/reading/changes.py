"""What reading changes in a sampler or a dataset.

``random.shuffle(self.indices)`` or ``self.passes += 1`` makes a pass depend on all those before it,
which a new process has not made. Changes are a dict of pickles of plain data, with the keys that
docs/contributing/loader-state.md lists.
"""

import contextlib
import inspect
import io
import operator
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset, Sampler

from safeckpt import rng
from safeckpt.data.reading import plain
from safeckpt.data.reading.states import has_whole_state, is_stateful
from safeckpt.data.seeds import reach

Changes = dict[str, bytes]

_SMALL = 64 * 2**10  # bytes of an attribute that is copied at every batch
_NEAREST = 32  # objects whose attributes are compared at every batch
_ABSENT: Any = b""
_CONTAINERS = (*plain.CONTAINERS, np.ndarray, torch.Tensor)
_ALWAYS_WATCHED = (int, float, list, dict, np.ndarray, torch.Tensor)
_NOT_OWNERS = (torch.nn.Module, torch.Tensor, io.IOBase, *rng.GENERATOR_TYPES)
_NOT_CACHES = (list, tuple, np.ndarray, torch.Tensor, Dataset, os.PathLike, *rng.GENERATOR_TYPES)


class Unsaved(NamedTuple):
    """Attributes that reading changed, and that are not among the changes."""

    opaque: Sequence[str] = ()  # they are not plain data, or too large
    numbers: Sequence[str] = ()  # they may make sense only with those
    iterators: Sequence[str] = ()  # those of the opaque that have more to give


class _Slot(NamedTuple):
    owner: Any
    name: str
    original: bytes | None  # None if it was not plain data
    length: int
    kind: type  # of the original, or of the class's default

    @classmethod
    def of(cls, owner: object, name: str, value: Any, limit: int) -> "_Slot":
        if value is _ABSENT:
            return cls(owner, name, _ABSENT, -1, type(getattr(type(owner), name, 0)))
        return cls(owner, name, plain.dump(value, limit), plain.length(value), type(value))

    @property
    def value(self) -> Any:
        return vars(self.owner).get(self.name, _ABSENT)

    def key(self, path: str) -> str:
        """A change fits only an attribute that began alike."""
        return f"{path}@{xxhash.xxh32_hexdigest(self.original or b'')}"


class Watch:
    """Over ``roots`` and the objects that they hold. Each read of them goes inside ``with``.

    Args:
        name: Begins the keys of its changes.
        as_built: Also watch the roots' numbers and containers from now on, whoever changes them.
        may_cache: The root is a map-style dataset, most of whose changes are caches.
    """

    def __init__(
        self,
        name: str,
        roots: Sequence[Any],
        past: Sequence[object] = (),
        *,
        as_built: bool = False,
        may_cache: bool = False,
    ) -> None:
        self._name, self._roots, self._past, self._may_cache = name, roots, past, may_cache
        self._limit = _SMALL if may_cache else plain.LARGEST
        self._stateful = {
            f"{name}{number}()": root
            for number, root in enumerate(roots)
            if (has_whole_state(root) if isinstance(root, IterableDataset) else is_stateful(root))
        }
        self._own: dict[str, _Slot] = {}  # what reading was seen to change
        self._built: dict[str, _Slot] = {}
        self.saved_elsewhere: Sequence[object] = ()
        self._forget_pass()
        digest = xxhash.xxh3_64()
        for number, root in enumerate(roots if as_built else ()):
            for key, value in getattr(root, "__dict__", {}).items():
                if isinstance(value, _ALWAYS_WATCHED) and all(value is not one for one in past):
                    slot = _Slot.of(root, key, value, self._limit)
                    if slot.original is not None:
                        self._built[f"{number}.{key}"] = slot
                        digest.update(key.encode() + slot.original)
        self.digest = digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        twin = Watch.__new__(Watch)
        vars(twin).update(vars(self), saved_elsewhere=())
        twin._forget_pass()
        return vars(twin)

    def _forget_pass(self) -> None:
        self._owners: dict[str, Any] = {}
        self._dicts: list[tuple[str, dict[str, Any]]] = []
        self._before: list[dict[str, Any]] = []
        self._began: dict[str, _Slot] = {}  # the containers, as the pass began
        self._first: list[dict[str, Any]] = []
        self._too_large: set[str] = set()
        self._reads = 0
        #: After a pass's first read: iterators that an earlier pass has left, and this one uses.
        self.lasting: list[str] = []

    @staticmethod
    @contextlib.contextmanager
    def undoing(dataset: object) -> Iterator[None]:
        """For reads of a map-style dataset that torch's loader would not make."""
        watch = Watch("dataset", [dataset], may_cache=True)
        watch.begin_pass()
        before = watch.changes()
        try:
            with watch:
                yield
        finally:
            watch.apply(before)

    def begin_pass(self) -> None:
        self._forget_pass()
        self._owners = {p: o for p, o in self._walk().items() if not reach.is_hugging_face(o)}
        self._dicts = [(path, vars(o)) for path, o in islice(self._owners.items(), _NEAREST)]
        self._first = [attributes.copy() for _, attributes in self._dicts]
        self._own = {
            path: slot
            for path, slot in self._own.items()
            if self._owners.get(path.rpartition(".")[0]) is slot.owner
        }
        skipped = set(map(id, (*self._past, *self.saved_elsewhere)))
        for path, owner in self._owners.items():
            for name, value in vars(owner).items():
                if isinstance(value, _CONTAINERS) and id(value) not in skipped:
                    self._began[f"{path}.{name}"] = _Slot.of(owner, name, value, self._limit)

    def _walk(self) -> dict[str, Any]:
        owners: dict[str, Any] = {}
        for number, root in enumerate(self._roots):
            past = [o for o in (*self._past, *self.saved_elsewhere, *self._roots) if o is not root]
            for path, value, *_ in reach.reachable(root, f"{self._name}{number}", past):
                if len(owners) >= _NEAREST and self._may_cache:
                    break
                is_near = len(owners) < _NEAREST or issubclass(type(value), Dataset | Sampler)
                if is_near and _has_attributes(value):
                    owners[path] = value
        return owners

    def __enter__(self) -> None:
        self._before = [attributes.copy() for _, attributes in self._dicts]

    def __exit__(self, *exception: object) -> None:
        for (path, now), before in zip(self._dicts, self._before, strict=False):
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                for name, value in list(now.items()):
                    old, key = before.get(name, _ABSENT), f"{path}.{name}"
                    if old is not value and key not in self._own:
                        owner = self._owners[path]
                        self._note(
                            key, self._began.get(key) or _Slot.of(owner, name, old, self._limit)
                        )
        self._reads += 1
        if self._reads == 1:
            self._find_changed_in_place(object)
            self.lasting = self._lasting()

    def read_more(self) -> None:
        """The next read is still part of the first: that was only the call of ``iter()``."""
        self._reads = 0

    def _note(self, path: str, slot: _Slot) -> None:
        self._own[path] = self._built.get(path.removeprefix(self._name), slot)

    def _find_changed_in_place(self, kind: Any) -> None:
        """In the roots, and in the other objects of this kind."""
        for key, slot in self._began.items():
            if key not in self._own and (key.count(".") == 1 or isinstance(slot.owner, kind)):
                now = slot.original and plain.dump(slot.value, self._limit)
                if now != slot.original or plain.length(slot.value) != slot.length:
                    self._note(key, slot)

    def _lasting(self) -> list[str]:
        found = [type(root).__name__ for root in self._roots if _has_more(root)]
        for (path, now), before in zip(self._dicts, self._first, strict=False):
            if "." not in path and not is_stateful(owner := self._owners[path]):
                kept = [name for name, value in before.items() if now.get(name) is value]
                found += [f"{type(owner).__name__}.{name}" for name in kept if _has_more(now[name])]
        return found

    def changes(self, *, quick: bool = False) -> Changes:
        """With ``quick``, what is large counts as opaque."""
        if not (
            self._own or self._built or self._stateful or (self._reads and not self._may_cache)
        ):
            return {}
        if not quick and not self._may_cache and self._reads:
            self._find_changed_in_place(Dataset | Sampler)
        found = {}
        for key, slot in self._built.items():
            if plain.length(value := slot.value) == slot.length and value is not _ABSENT:
                dumped = isinstance(value, _ALWAYS_WATCHED) and plain.dump(value, self._limit)
                if dumped and dumped != slot.original:
                    found[key] = dumped
        return found | self._own_changes(found, quick) | self._states(quick)

    def _own_changes(self, known: Changes, quick: bool) -> Changes:
        if not self._own:
            return {}
        changed, opaque = {}, {}
        for path, slot in self._own.items():
            value = slot.value
            if path.removeprefix(self._name) in known or value is _ABSENT:
                continue
            dumped = None
            if not (quick and path in self._too_large):
                dumped = plain.dump(value, _SMALL if quick else self._limit)
            has_grown = self._may_cache and plain.length(value) != slot.length
            if dumped is None or has_grown:
                opaque[path] = value
                self._too_large |= {path} if isinstance(value, _CONTAINERS) else set()
            elif dumped != slot.original and not ("pid" in slot.name and value == os.getpid()):
                changed[path] = dumped
        # `self.shard = 3` must not come back without the `self.rows` that were loaded with it, nor
        # `self.is_open` without its file. An iterator or a generator is made anew for each pass.
        heavy = [
            path
            for path, value in opaque.items()
            if self._may_cache or not isinstance(value, (Iterator, *rng.GENERATOR_TYPES))
        ]
        found, numbers = {}, []
        for path, dumped in changed.items():
            slot, owner = self._own[path], path.rpartition(".")[0]
            if any(other.startswith(f"{owner}.") for other in heavy) or self._has_cache(slot.owner):
                numbers += [_label(slot)] * (
                    slot.kind in (int, float) and not self._is_saving(slot)
                )
            elif not (opaque and (slot.kind is type(None) or isinstance(slot.value, bool))):
                found[slot.key(path)] = dumped
        if opaque and not self._may_cache:
            iterators = [path for path, value in opaque.items() if _has_more(value)]
            found[f"{self._name}!"] = pickle.dumps((list(opaque), numbers, iterators))
        return found

    def _is_saving(self, slot: _Slot) -> bool:
        return any(slot.owner is root for root in self._stateful.values())

    def _has_cache(self, owner: object) -> bool:
        """Whether it holds something, such as an open file, that may have changed unseen."""
        return self._may_cache and not all(
            isinstance(value, _NOT_CACHES) or callable(value) or plain.dump(value, _SMALL)
            for value in vars(owner).values()
        )

    def _states(self, quick: bool) -> Changes:
        found = {}
        for key, root in self._stateful.items():
            if (quick and key in self._too_large) or not self._uses_state_of(root):
                continue
            if (state := _state_of(root)) is not None:
                found[key] = pickle.dumps(state)
                self._too_large |= (
                    {key} if len(found[key]) > _SMALL and not self._may_cache else set()
                )
        return found

    def _uses_state_of(self, root: object) -> bool:
        return not (self._may_cache and any(root is one for one in self.saved_elsewhere))

    def apply(self, changes: Mapping[str, bytes]) -> None:
        """Make these the only changes. Keys that are another's are ignored."""
        now = self.changes()
        owners = self._walk() if any(key not in now and "@" in key for key in changes) else {}
        for key in changes:
            path, _, _ = key.rpartition("@")
            owner, _, name = path.rpartition(".")
            if owner in owners and path not in self._own:
                value = vars(owners[owner]).get(name, _ABSENT)
                self._note(path, _Slot.of(owners[owner], name, value, self._limit))
        slots = {slot.key(path): slot for path, slot in self._own.items()} | self._built
        # First what goes back, since an attribute may be under one key now and another then.
        for key in sorted(slots, key=lambda key: key in changes):
            if now.get(key) != changes.get(key):
                owner, name, original, *_ = slots[key]
                if dumped := changes.get(key, original):
                    plain.put(owner, name, pickle.loads(dumped))
                elif dumped is not None:
                    del vars(owner)[name]
        for key, root in self._stateful.items():
            if key in changes and self._uses_state_of(root):
                self._load(root, pickle.loads(changes[key]), unsaved_in(changes).opaque)

    def _load(self, root: Any, state: Any, opaque: Sequence[str]) -> None:
        """Load what the attributes did not bring back, and leave no resume pending."""

        def shown() -> bytes | None:
            return plain.dump(_state_of(root), plain.ANY_SIZE)

        if shown() == plain.dump(state, plain.ANY_SIZE):
            return
        before = [(path, vars(owner), dict(vars(owner))) for path, owner in self._walk().items()]
        root.load_state_dict(state)
        loaded = shown()
        # Many note the state in an attribute for their next __iter__, which is to start afresh.
        for path, now, old in before:
            for name, was in old.items():
                value = now.get(name, was)
                if (
                    value is not was
                    and isinstance(was, int | None)
                    and f"{path}.{name}" not in opaque
                ):
                    now[name] = was
                    now[name] = was if shown() == loaded else value

    def unknown_to_first_release(self) -> list[str]:
        """After one read: what looks like a count of passes or a queue, and 0.1.0 did not save."""
        changes, found = self.changes(), []
        for path, slot in self._own.items():
            if slot.key(path) in changes and slot.kind in (int, *plain.CONTAINERS):
                default = getattr(type(slot.owner), slot.name, None)
                was = pickle.loads(slot.original) if slot.original else default
                if was is not None and (slot.kind is not int or slot.value == was + 1):
                    found.append(_label(slot))
        return found


def unsaved_in(changes: Mapping[str, bytes]) -> Unsaved:
    found = [pickle.loads(dumped) for key, dumped in changes.items() if key.endswith("!")]
    return Unsaved(
        *([name for part in parts for name in part] for parts in zip(*found, strict=True))
    )


def _state_of(root: Any) -> Any:
    """None if it has none yet, as before its first ``__iter__``, or none that is plain data."""
    try:
        state = root.state_dict()
    except Exception:
        return None
    return state if plain.dump(state, plain.ANY_SIZE) else None


def _label(slot: _Slot) -> str:
    return f"{type(slot.owner).__name__}.{slot.name}"


def _has_attributes(value: object) -> bool:
    """Of its own, and not the business of a model or of this package."""
    kind = type(value)
    return (
        bool(kind.__dictoffset__)
        and not issubclass(kind, (*_NOT_OWNERS, *reach.OPAQUE))
        and not kind.__module__.startswith(("builtins", "safeckpt."))
    )


def _has_more(value: object) -> bool:
    """Whether it is an iterator, with no attributes to watch, that is not known to have ended."""
    if inspect.isgenerator(value):
        return value.gi_frame is not None
    is_opaque = isinstance(value, Iterator) and not type(value).__dictoffset__
    return is_opaque and operator.length_hint(value, 1) > 0
