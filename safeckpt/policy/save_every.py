"""When a save is due."""

import math
import re
import time
from datetime import timedelta
from numbers import Integral

from safeckpt.policy.durations import read_time

_STEPS = re.compile(r"(\d+(?:_\d+)*)\s*(?:steps?)?")
_REMEDY = 'Give a number of steps (500), a time ("10min", "1h30m", a timedelta) or None.'


class Schedule:
    """The manager's ``save_every``, as two plain attributes that are cheap to read at each step.

    A save is due when ``steps`` is not 0 and divides the step count, or when ``time.monotonic()``
    has reached ``deadline``.
    """

    def __init__(self, save_every: int | str | timedelta | None) -> None:
        self.steps, self._seconds = _parse(save_every)
        self.is_set = save_every is not None
        self.deadline = math.inf
        self.restart()

    def is_passed(self, before: int, step: int) -> bool:
        """Whether a count that went from ``before`` to ``step`` has reached a multiple."""
        return bool(self.steps) and step // self.steps > before // self.steps

    def restart(self) -> None:
        """Set the deadline one interval from now."""
        self.deadline = time.monotonic() + self._seconds


def _parse(save_every: object) -> tuple[int, float]:
    """The interval in steps (0 for none) and in seconds (infinite for none)."""
    if save_every is None:
        return 0, math.inf
    amount = _read(save_every) if isinstance(save_every, str) else save_every
    if isinstance(amount, timedelta):
        if amount > timedelta(0):
            return 0, amount.total_seconds()
    elif isinstance(amount, Integral) and not isinstance(amount, bool):
        if int(amount) > 0:
            return int(amount), math.inf
    else:
        raise TypeError(
            f"save_every={save_every!r} is neither a whole number nor a time. {_REMEDY}"
        )
    raise ValueError(f"save_every={save_every!r} is not above zero. {_REMEDY}")


def _read(text: str) -> int | timedelta:
    if match := _STEPS.fullmatch(text.strip().lower()):
        return int(match[1])
    if (length := read_time(text, f"save_every={text!r}", _REMEDY)) is None:
        raise ValueError(
            f"save_every={text!r} is neither a number of steps nor a time in s, min, h or d. "
            f"{_REMEDY}"
        )
    return length
