"""Saves that may fail while the store is down. The ranks go by rank 0's clock."""

import logging
import time
from typing import Literal

from safeckpt.checkpoint import Checkpoint
from safeckpt.engine.checkpointer import Capture, Checkpointer
from safeckpt.errors import warn
from safeckpt.policy.outage import Outage
from safeckpt.storage import may_pass

_log = logging.getLogger("safeckpt")


class Tolerance:
    def __init__(self, checkpointer: Checkpointer, outage: Outage) -> None:
        self._checkpointer, self._outage = checkpointer, outage

    def allows_a_try(self) -> bool:
        """On every rank, with no save in flight: whether a save that is due should be made."""
        outage = self._outage
        if outage.since is None:
            return True
        group = self._checkpointer.group
        if is_due := group.from_first("step()", lambda: time.monotonic() >= outage.retry_at):
            outage.trying()
        return is_due

    def succeeded(self, checkpoint: Checkpoint) -> None:
        """After any save."""
        if self._outage.since is not None:
            self._outage.end()
            _log.warning("Saves work again: %s is saved.", checkpoint.path)

    def write(self, capture: Capture, stall: float | None = None) -> Checkpoint | Literal[False]:
        """Like the checkpointer's, but False after a failure that is worth waiting out."""
        engine, outage = self._checkpointer, self._outage
        try:
            return engine.write(capture, stall)
        except OSError as error:
            is_first, is_late = outage.since is None, outage.has_lasted_too_long(capture.started)
            gives_up = is_late or not may_pass(error)
            if not outage.limit or engine.group.from_first("a failed save", lambda: gives_up):
                raise
            text = f"Saves to {engine.root} are failing: {error}"
        outage.failed(capture.started)
        if is_first:
            warn(
                f"{text} Training goes on without new checkpoints, and stops if none can be saved "
                f"for {outage.limit:.0f} s."
            )
        else:
            _log.info("%s", text)
        return False
