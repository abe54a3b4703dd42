"""Where to save and how far to go on, when the user has not said."""

from typing import NamedTuple

_SHORT_EPOCH = 100


class Window(NamedTuple):
    at: int
    steps: int


def default_window(epoch_length: int | None) -> Window:
    """With short epochs, an epoch ends on each side of the checkpoint.

    Otherwise it is at a prime, so that whatever happens every few steps is caught part-way.
    """
    short = epoch_length if epoch_length and epoch_length <= _SHORT_EPOCH else 0
    return Window(max(7, short + 3), max(10, short))
