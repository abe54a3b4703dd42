"""Which W&B run a root belongs to. A small file in it, and in its mirror, has the id."""

import os
from collections.abc import Sequence
from typing import Any

import wandb

from safeckpt.engine import arguments
from safeckpt.errors import ConflictError, warn
from safeckpt.integrations.trackers import is_first_rank
from safeckpt.storage import Location, Options
from safeckpt.storage.base import join
from safeckpt.storage.root import Root

ID_FILE = "wandb-run-id"


def init(
    root: Location,
    *,
    mirror: "Location | None" = None,
    storage_options: Options = None,
    rank: int | None = None,
    **options: Any,
) -> wandb.Run:
    """``wandb.init(**options)``, which continues the root's own run if it has one.

    ``root``, ``mirror`` and ``storage_options`` are the manager's. Ranks other than 0 get a
    disabled run with the same config; ``rank`` overrules the launcher.
    """
    sides = [side for side in arguments.roots(root, mirror, storage_options) if side]
    if not (is_first_rank() if rank is None else rank == 0):
        return wandb.init(**{**options, "mode": "disabled"})
    known = next(filter(None, map(_id_in, reversed(sides))), None)  # the mirror outlasts the root
    given = options.get("id") or os.environ.get("WANDB_RUN_ID")  # as a sweep's agent sets it
    if known and given in (None, "", known):
        # A fork or a rewind has happened in the first job, and must not again.
        options |= {"fork_from": None, "resume_from": None, "resume": "allow"}
        options |= {} if given else {"id": known}
    elif given and not (options.get("fork_from") or options.get("resume_from")):
        options["resume"] = options.get("resume") or "allow"
    run = wandb.init(**options)
    if not run.disabled:
        claim(sides, run, is_chosen=True)
    return run


def claim(
    sides: Sequence[Root], run: wandb.Run, *, is_chosen: bool = False, has_saved: bool = False
) -> None:
    """Note that a root and its mirror are this run's. Only one that ``is_chosen`` takes over."""
    owners = {side: _id_in(side) for side in sides}
    for side, owner in owners.items():
        is_unknown = not (has_saved or any(owners.values()))
        is_anothers = owner not in (None, run.id)
        if run.sweep_id and (is_anothers or (is_unknown and side.names())):
            whose = f"the W&B run {owner}" if owner else "an earlier run"
            raise ConflictError(
                f"{side} belongs to {whose}, and this is the trial {run.id} of a sweep. Give each "
                "trial a root of its own: f\"runs/{os.environ['WANDB_RUN_ID']}\"."
            )
        if is_anothers and not is_chosen:
            warn(
                f"{side} belongs to the W&B run {owner}, and this job logs to {run.id}. To keep "
                "one run, start it with safeckpt.integrations.wandb.init(root, mirror=mirror)."
            )
            return
    for side, owner in owners.items():
        if owner != run.id:
            _write_id(side, run.id)


def _id_in(root: Root) -> str | None:
    path = join(root.path, ID_FILE)
    try:
        data = root.store.read(path, 0, root.store.size(path))
    except FileNotFoundError:
        return None
    return data.decode(errors="replace").strip() or None


def _write_id(root: Root, run_id: str) -> None:
    data = f"{run_id}\n".encode()
    root.store.make_directory(root.path)
    root.store.publish(join(root.path, ID_FILE), len(data), lambda: [data])
