"""Tries an operation again while its failures may pass, for a bounded time."""

import errno
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

#: Seconds from a request's first failure until it is given up.
PATIENCE = 30.0
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 4.0

_log = logging.getLogger("safeckpt")
_jitter = random.SystemRandom()  # the global generator is part of the training state


class TransientError(OSError):
    """A failure that may pass, so the operation is worth trying again."""


class Retrier:
    """The retries of one store."""

    def __init__(self) -> None:
        self._down_until = 0.0

    def run(self, attempt: Callable[[], T]) -> T:
        attempts, pause, first_failure = 0, FIRST_PAUSE, None
        while True:
            attempts += 1
            try:
                result = attempt()
            except TransientError as error:
                number, reason = error.errno, error.strerror or str(error)
            else:
                self._down_until = 0.0
                return result
            now = time.monotonic()
            first_failure = first_failure or now
            # Once one request was given up, those that clean up after it must not each wait as
            # long again.
            patience = PATIENCE / 15 if now < self._down_until else PATIENCE
            if now - first_failure >= patience:
                self._down_until = now + PATIENCE / 3
                raise OSError(
                    number or errno.EIO,
                    f"{reason} Gave up after {attempts} attempts in {now - first_failure:.0f} s. "
                    "Check the store and the network to it, then try again.",
                )
            _log.info("%s Trying again.", reason)
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(pause * 2, LONGEST_PAUSE)
