"""What a run starts from: its root, or what ``resume_from_checkpoint`` names."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from safeckpt.checkpoint import Checkpoint, open_checkpoint
from safeckpt.engine.choice import choose
from safeckpt.errors import CheckpointNotFoundError, warn
from safeckpt.integrations.transformers import exports
from safeckpt.integrations.transformers.options import ROOT


def find(request: Any, folder: Path, place: dict[str, Any]) -> Checkpoint | Path | None:
    """One of our checkpoints, the folder of a stock one, or None on a first run. Collective."""
    latest, root = choose(**place), place["root"]
    last = max(exports.steps_in(folder), default=None)
    if request is True and not latest:
        if last is None:
            raise ValueError(
                f"resume_from_checkpoint is True, and there is no checkpoint in {root} or "
                f"{folder}. Leave it out: train() resumes whenever it can."
            )
        request = exports.path(folder, last)
    if not request or request is True:
        if not latest and last is not None:
            warn(
                f"Training starts from the beginning, since {root} has no checkpoint, and will "
                f"overwrite {exports.path(folder, last)} and those before it. To take over a stock "
                "Trainer's run, pass resume_from_checkpoint=True."
            )
        return latest
    named = request.path if isinstance(request, Checkpoint) else os.fspath(request)
    options = None if place["mirror"] else place["storage_options"]
    is_folder = (Path(named) / TRAINER_STATE_NAME).is_file()
    is_stock = is_folder and (Path(named) / SCHEDULER_NAME).is_file()
    step = _step_of(Path(named)) if is_folder else 0
    if not latest:
        if is_stock:
            return Path(named)
        if is_folder:
            return _behind(Path(named), Path(named).parent / ROOT, step, None)
        return open_checkpoint(request, storage_options=place["storage_options"])
    # The argument stays in the script, so the root comes first, unless it names this run's past.
    earlier = None
    if is_stock and step > latest.step:
        warn(
            f"{named} is ahead of {latest.path}, from which the run resumes. To take it over, "
            "give the run another output_dir."
        )
    elif is_folder and not is_stock and Path(named).parent.samefile(folder):
        if step != last:
            earlier = _behind(Path(named), root, step, options)
        elif step < latest.step:
            there = at_step(step, place)
            warn(
                f"{named} is passed over, and the run goes on from step {latest.step}: the newest "
                "folder stands for the newest checkpoint, so that a requeued job loses nothing. "
                + (
                    f"To go back, pass resume_from_checkpoint={there.path!r}."
                    if there
                    else f"{root} no longer has step {step}. To go back, start a new run from the "
                    "folder's weights with from_pretrained."
                )
            )
    elif _parent(named) == _parent(latest.path):
        earlier = open_checkpoint(request, storage_options=options)
    if earlier is None or earlier == latest:
        return latest
    warn(
        f"The run goes back from step {latest.step} to step {earlier.step}. Remove "
        "resume_from_checkpoint before the job is requeued, or it will go back again."
    )
    return earlier


def at_step(step: int | None, place: dict[str, Any]) -> Checkpoint | None:
    """From the root, or else from its mirror."""
    mirror, options = place["mirror"], place["storage_options"]
    sides = [(place["root"], None), (mirror, options)] if mirror else [(place["root"], options)]
    for root, storage_options in sides if step is not None else ():
        with contextlib.suppress(CheckpointNotFoundError):
            return open_checkpoint(root, step or 0, storage_options=storage_options)
    return None


def _step_of(folder: Path) -> int:
    return int(json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"])


def _parent(location: str) -> str:
    return os.path.dirname(
        location.rstrip("/") if "://" in location else os.path.realpath(location)
    )


def _behind(export: Path, root: Any, step: int, options: Any) -> Checkpoint:
    """The checkpoint that an export was made with."""
    try:
        return open_checkpoint(root, step, storage_options=options)
    except CheckpointNotFoundError:
        raise CheckpointNotFoundError(
            f"{export} has no optimizer state, and {root} has no checkpoint of step {step}, so no "
            "run can resume there. Name the root that it was saved with, or start a new run from "
            "its weights with from_pretrained."
        ) from None
