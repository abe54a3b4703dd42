"""Warnings of what a resumed run has otherwise than the saved one."""

from collections.abc import Iterable, Mapping
from typing import Any

from safeckpt.errors import warn


def of_folders(states: Mapping[str, Any], checkpointers: Iterable[Any]) -> None:
    """A ``ModelCheckpoint`` forgets its scores in another folder, so as not to delete from it."""
    for each in checkpointers:
        then = states.get(each.state_key, {})
        if then.get("monitor") and then.get("best_k_models") and then["dirpath"] != each.dirpath:
            warn(
                f"ModelCheckpoint wrote to {then['dirpath']} in the saved run, and writes to "
                f"{each.dirpath} now, so it forgets its best {then['monitor']}. Give it "
                f"dirpath={then['dirpath']!r}, since a logger takes a new version for each job."
            )


def of_lists(top: Mapping[str, int], saved: Mapping[str, int], now: Mapping[str, int]) -> None:
    """From the lengths of the module's lists at the epoch's start, at the save, and now."""
    for name, length in saved.items():
        if length > max(top.get(name, 0), now.get(name, 0)):
            warn(
                f"The module's list {name} had {length} items in the saved run, and has "
                f"{now.get(name, 0)} now. What the epoch's end computes from it will lack the "
                "earlier batches, or fail if none is left. Store it in on_save_checkpoint and "
                "on_load_checkpoint, or add up with self.log(..., on_epoch=True) or torchmetrics."
            )


def of_metrics(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if lost := sorted(saved.keys() - now.keys()):
        warn(
            f"The saved run had the metric {', '.join(lost)}, and this one has not made it yet, so "
            "it will lack what it had added up. Build it in __init__."
        )
