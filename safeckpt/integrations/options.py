"""The options that an integration passes on, to its manager and to that one's ``restore``."""

import inspect
from collections.abc import Mapping
from typing import Any

from safeckpt.manager import CheckpointManager

#: The name of the object that holds a trainer's own state.
TRAINER = "trainer"

_REGISTERED = ("model", "optimizer", "scheduler", "scaler", "loader")


def split_options(given: Mapping[str, Any], taker: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the manager, and those of ``restore``."""
    building = [k for k in inspect.signature(CheckpointManager).parameters if k not in _REGISTERED]
    restoring = list(inspect.signature(CheckpointManager.restore).parameters)[2:]
    if unknown := given.keys() - {*building, *restoring}:
        raise TypeError(
            f"{taker} has {min(unknown)!r}, and takes only {', '.join(building + restoring)}. "
            f"The trainer registers its own {', '.join(_REGISTERED)}."
        )
    if TRAINER in (given.get("objects") or ()):
        raise ValueError(f"{TRAINER!r} names the trainer's own state. Rename that object.")
    return {k: given[k] for k in building if k in given}, {
        k: given[k] for k in restoring if k in given
    }
