"""Code of your own that a manager runs at restores, saves and preemptions."""

import logging
from collections.abc import Callable, Iterable
from signal import Signals
from typing import TYPE_CHECKING

from safeckpt import rng
from safeckpt.interrupts import uninterrupted

if TYPE_CHECKING:
    from safeckpt.checkpoint import Checkpoint
    from safeckpt.manager import CheckpointManager

_log = logging.getLogger("safeckpt")


class Callback:
    """Override any of these, and pass an instance in the manager's ``callbacks``.

    They run on every rank, on the training thread, and what they draw from the global random
    generators is undone. An exception in one reaches the caller and harms no checkpoint.
    """

    def on_restore(self, manager: "CheckpointManager", checkpoint: "Checkpoint | None") -> None:
        """After ``restore()``. The checkpoint is None on a first run."""

    def before_save(self, manager: "CheckpointManager") -> None:
        """Before the state is captured. What this puts in ``manager.extra`` is saved."""

    def on_save(self, manager: "CheckpointManager", checkpoint: "Checkpoint") -> None:
        """Once the checkpoint is durable, and before retention can delete it."""

    def on_preempt(self, manager: "CheckpointManager", signal: Signals) -> None:
        """After the last save and its ``on_save``, before ``Preempted`` is raised."""


class Dispatcher:
    """Runs all of a manager's callbacks. An exception is kept until it can harm no save."""

    def __init__(self, callbacks: Callback | Iterable[Callback] | None) -> None:
        several = isinstance(callbacks, Iterable) and not isinstance(callbacks, Callback | str)
        given = list(callbacks) if several else [callbacks]  # type: ignore[arg-type]
        self._callbacks = [_checked(each) for each in given if each is not None]
        self._error: BaseException | None = None

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    @property
    def prepares_saves(self) -> bool:
        return any(type(each).before_save is not Callback.before_save for each in self._callbacks)

    def run(self, call: Callable[[Callback], object]) -> BaseException | None:
        """Returns the first exception. Later ones are logged."""
        first = None
        with uninterrupted(), rng.preserved():
            for callback in self._callbacks:
                try:
                    call(callback)
                except (Exception, SystemExit) as error:
                    first = _earlier(first, error)
        return first

    def keep(self, error: BaseException | None) -> None:
        if error is not None:
            self._error = _earlier(self._error, error)

    def raise_kept(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


def _earlier(first: BaseException | None, second: BaseException) -> BaseException:
    if first is None:
        return second
    _log.error("Another callback has failed too.", exc_info=second)
    return first


def _checked(callback: object) -> Callback:
    if isinstance(callback, Callback):
        return callback
    if isinstance(callback, type) and issubclass(callback, Callback):
        name = callback.__name__
        raise TypeError(f"callbacks has the class {name}. Pass an instance: {name}().")
    raise TypeError(
        f"callbacks has a {type(callback).__module__}.{type(callback).__name__}. Derive your "
        "class from safeckpt.Callback, and pass an instance of it."
    )
