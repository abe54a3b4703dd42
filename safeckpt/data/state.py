"""A loader's saved state: whether one can be read, and its form in memory and in a checkpoint."""

import copy
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from safeckpt.data.position.points import EpochStart, Pass, ResumePoint
from safeckpt.data.reading.mapped import resolved
from safeckpt.data.reading.notices import START_OVER
from safeckpt.errors import FormatVersionError, MismatchError

VERSION = 2
_FIELDS = {"seed", "common_seed", "world_size", "iterable", "built_length", "built_digest"}
_FIELDS |= {"fingerprint", "drift", "place", "anchor", "in_epochs"}
# The stored names of each record's fields, in its order.
_POINT = "next_epoch", "passes", "body", "cut", "marked"
_PASS = "epoch", "turn", "position", "cursor", "drift", "ahead"
_START = "epoch", "mark", "turns", "above", "drift"
_SHARED = frozenset({str, bytes, int, float, bool, type(None), torch.Tensor, np.ndarray})


def passes_of(state: Any) -> list[Pass]:
    """The passes that a state would continue. Raises if it is not one that this release reads."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise FormatVersionError(
            f"The loader's state has version {version}, and this release reads up to {VERSION}. "
            "Upgrade safeckpt."
        )
    try:
        if version in (1, VERSION) and state.keys() >= _FIELDS:
            trees = [state["place"], *filter(None, [state["anchor"]])]
            return [one for tree in trees for one in _point(tree).passes]
    except (KeyError, TypeError, AttributeError):
        pass
    raise MismatchError(
        f"The saved state is not that of a safeckpt.DataLoader. Use the old loader, or {START_OVER}"
    )


def to_saved(state: dict[str, Any]) -> dict[str, Any]:
    """In the lowest version that can hold it."""
    state = _fresh(state | {key: state[key] and _tree(state[key]) for key in ("place", "anchor")})
    is_new = _convert(state, pickle.loads) or "origins" in state
    return {"version": VERSION if is_new else 1, **state}


def from_saved(saved: Mapping[str, Any], digest: str) -> dict[str, Any]:
    """Changes fit only a sampler or a dataset that was built alike: ``digest`` tells."""
    state = copy.deepcopy(dict(saved))
    _convert(state, pickle.dumps)
    if state["built_digest"] != digest:
        state["drift"] = None
        for point in filter(None, (state["place"], state["anchor"])):
            for one in filter(None, [*point["passes"], point["body"]]):
                one["drift"] = None
    return state | {key: state[key] and _point(state[key]) for key in ("place", "anchor")}


def _tree(point: ResumePoint) -> dict[str, Any]:
    passes = [dict(zip(_PASS, resolved(one), strict=True)) for one in point.passes]
    start = point.start and dict(zip(_START, point.start, strict=True))
    return dict(zip(_POINT, point, strict=True)) | {"passes": passes, "body": start}


def _point(tree: dict[str, Any]) -> ResumePoint:
    records = [{"ahead": False} | one for one in tree["passes"]]  # 0.1.0 does not store it
    passes = tuple(Pass(*(one[key] for key in _PASS)) for one in records)
    start = tree["body"] and EpochStart(*map(tree["body"].get, _START))
    start = start and start._replace(peeks=start.peeks or 0)
    return ResumePoint(tree["next_epoch"], passes, start, tree["cut"], tree["marked"])


def _convert(state: dict[str, Any], convert: Callable[[Any], Any]) -> bool:
    """Copies of the user's objects are pickles in memory, and plain values in a checkpoint.

    Returns whether there is anything that version 1 lacks.
    """
    holders: list[tuple[Any, Any]] = [(state, "drift")]
    is_new = False
    for key in ("place", "anchor"):
        # Fresh, since a checkpoint may have brought back one object for several places.
        point = state[key] = state[key] and _fresh(state[key])
        holders += [(point["body"], "drift")] if point and point["body"] else []
        for one in point["passes"] if point else ():
            cursor = one["cursor"] or {}
            readers = cursor.get("readers", [])
            holders += [(one, "drift"), (cursor.get("sampler", {}), "changes")]
            holders += [(readers, index) for index in range(len(readers))]
            for worker in cursor.get("workers", ()):
                if worker["snapshot"] is not None:
                    snapshot = worker["snapshot"] = convert(worker["snapshot"])
                    is_new |= isinstance(snapshot, dict) and "iterator" in snapshot
            is_new |= "sampler" in cursor
    for holder, key in holders:
        if holder and (changes := holder[key] if isinstance(holder, list) else holder.get(key)):
            holder[key] = {name: convert(value) for name, value in changes.items()}
            is_new |= not all(name.partition(".")[0].isdigit() for name in changes)
    return is_new


def _fresh(value: Any) -> Any:
    """A copy that shares only arrays, which nothing here changes. ``deepcopy`` is too slow."""
    kind = type(value)
    if kind is dict:
        return {key: _fresh(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(value if _SHARED.issuperset(map(type, value)) else map(_fresh, value))
    return value if kind in _SHARED else copy.deepcopy(value)
