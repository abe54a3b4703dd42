"""A loader's saved state: whether one can be read, and its form in memory and in a checkpoint."""

import copy
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from safeckpt.data.places import Pass, Place
from safeckpt.errors import FormatVersionError, MismatchError

VERSION = 1
START_OVER = "restore with this loader's name in skip=[...] to start its epochs over."
_FIELDS = {"seed", "common_seed", "world_size", "iterable", "built_length", "built_digest"}
_FIELDS |= {"fingerprint", "drift", "place", "anchor", "in_epochs"}


def passes_of(state: Any) -> list[Pass]:
    """The passes that a state would continue. Raises if it is not one that this release reads."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise FormatVersionError(
            f"The loader's state has version {version}, and this release reads up to {VERSION}. "
            "Upgrade safeckpt."
        )
    try:
        if version == VERSION and state.keys() >= _FIELDS:
            trees = [state["place"], *filter(None, [state["anchor"]])]
            return [one for tree in trees for one in Place.from_tree(tree).passes]
    except (KeyError, TypeError):
        pass
    raise MismatchError(
        f"The saved state is not that of a safeckpt.DataLoader. Use the old loader, or {START_OVER}"
    )


# Snapshots of the user's objects are pickles in memory, which is the quickest way to copy them and
# to pass them between processes. No pickle is saved, and none that was saved is read.


def to_saved(state: dict[str, Any]) -> dict[str, Any]:
    return _converted(state, pickle.loads)


def from_saved(state: Mapping[str, Any]) -> dict[str, Any]:
    return _converted(dict(state), pickle.dumps)


def forget_drift(state: dict[str, Any]) -> None:
    state["drift"] = None
    for place in filter(None, (state["place"], state["anchor"])):
        for one in filter(None, [*place["passes"], place["body"]]):
            one["drift"] = None


def _converted(state: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    state = copy.deepcopy(state)
    drifts = [state["drift"]]
    for place in filter(None, (state["place"], state["anchor"])):
        place["passes"] = copy.deepcopy(place["passes"])  # the two may share theirs
        if body := place["body"]:
            body["drift"] = copy.deepcopy(body.get("drift"))
            drifts.append(body["drift"])
        for one in place["passes"]:
            drifts.append(one["drift"])
            for cursor in (one["cursor"] or {}).get("workers", ()):
                if cursor["snapshot"] is not None:
                    cursor["snapshot"] = convert(cursor["snapshot"])
    for drift in filter(None, drifts):
        drift.update({key: convert(value) for key, value in drift.items()})
    return state
