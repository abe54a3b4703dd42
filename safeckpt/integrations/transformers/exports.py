"""The ``checkpoint-N`` folders. Each is whole or absent, whenever the process dies."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from transformers.trainer import TRAINING_ARGS_NAME

from safeckpt.storage.local import LocalStore, fsync

_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]*)")
_STAGING = "_staging"  # pushes to the Hub leave out what starts with an underscore


def path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def step_of(export: str | Path | None) -> int | None:
    found = _NAME.fullmatch(Path(export or "").name)
    return int(found[1]) if found else None


def steps_in(folder: Path) -> list[int]:
    steps = (step_of(each) for each in folder.glob("checkpoint-*") if each.is_dir())
    return sorted(step for step in steps if step is not None)


def expired(steps: Collection[int], now: int, best: int | None, limit: int | None) -> list[int]:
    """As in the stock trainer, the best counts towards the limit, and stays with the newest.

    Later steps are left by a fallback, and stay until the run passes them.
    """
    if not limit or limit < 0:
        return []
    past = sorted((step for step in steps if step <= now), reverse=True)
    ranked = list(dict.fromkeys([*past[:1], *(step for step in past if step == best), *past]))
    return [step for step in ranked[limit:] if step != best]


@contextlib.contextmanager
def staging(folder: Path, *, is_writer: bool) -> Iterator[Path]:
    """An empty place on the same file system. Every rank gets it, and one writes there."""
    staged = folder / _STAGING
    if is_writer:
        shutil.rmtree(staged, ignore_errors=True)  # a killed job's
        staged.mkdir(parents=True, exist_ok=True)
    try:
        yield staged
    finally:
        if is_writer:
            shutil.rmtree(staged, ignore_errors=True)


def publish(staged: Path, export: Path) -> None:
    """Drop the one pickle of a staged folder, make it durable, and move it into place."""
    (staged / TRAINING_ARGS_NAME).unlink(missing_ok=True)
    store = LocalStore()
    for directory, _, files in os.walk(staged):
        for name in files:
            with open(os.path.join(directory, name), "r+b") as file:
                fsync(file.fileno())
        store.sync_directory(directory)
    if export.exists():
        shutil.move(export, staged.with_name("replaced"))
    shutil.move(staged, export)
    store.sync_directory(str(export.parent))


def remove(folder: Path, steps: Collection[int]) -> None:
    with staging(folder, is_writer=True) as away:
        for step in steps:
            shutil.move(path(folder, step), away)
