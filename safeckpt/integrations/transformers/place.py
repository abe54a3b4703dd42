"""Where in the trainer's loops a checkpoint was made, and where they go on."""

from typing import NamedTuple


class Place(NamedTuple):
    epoch: int = 0
    #: The optimizer steps taken in that epoch.
    updates: int = 0
    #: Whether the epoch has no more batches to train on.
    is_spent: bool = False
    #: Whether ``on_epoch_end`` has run, with its log and evaluation.
    is_closed: bool = False

    def resumed(self, *, is_finished: bool, scale: float) -> "Place | None":
        """Where the loop over epochs starts, or None if it has nothing left to do.

        ``scale`` is the samples of a step then, over those of a step now.
        """
        if self.is_closed and is_finished:
            return None
        if self.is_closed and self.is_spent:
            return Place(self.epoch + 1)
        # Rounded down, since the trainer copes with an epoch that ends early.
        updates = self.updates and max(int(self.updates * scale), 1)
        return Place(self.epoch, updates, self.is_spent or is_finished)
