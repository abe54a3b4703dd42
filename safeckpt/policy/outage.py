"""The manager's ``tolerate_outage``: when to try a failed save again, and when to give up."""

import math
import time
from datetime import timedelta

from safeckpt.policy.durations import parse_duration

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_PAUSE_PER_TRY = 9  # so that failed saves take at most a tenth of the time


class Outage:
    def __init__(self, limit: str | timedelta | None) -> None:
        self.limit = 0.0 if limit is None else parse_duration("tolerate_outage", limit)
        #: When the first save of those that have failed in a row began.
        self.since: float | None = None
        self.retry_at = math.inf
        self._pause = 0.0

    def has_lasted_too_long(self, started: float) -> bool:
        """For a save that began then, and has just failed."""
        return time.monotonic() - (started if self.since is None else self.since) >= self.limit

    def trying(self) -> None:
        """The next try is not due while this one runs, and still comes if this one raises."""
        self.retry_at = time.monotonic() + _LONGEST_PAUSE

    def failed(self, started: float) -> None:
        now = time.monotonic()
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self.retry_at = now + max(self._pause, _PAUSE_PER_TRY * (now - started))
        self.since = started if self.since is None else self.since

    def end(self) -> None:
        self.since, self.retry_at, self._pause = None, math.inf, 0.0
