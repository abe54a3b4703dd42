"""Code of your own that a manager runs at restores, saves and preemptions."""

import logging
from collections.abc import Iterable
from signal import Signals
from typing import TYPE_CHECKING, Any

from safeckpt import rng
from safeckpt.errors import warn
from safeckpt.interrupts import uninterrupted
from safeckpt.state.copies import copied, is_small, same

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

    def notify(self, hook: str, manager: "CheckpointManager", *arguments: object) -> None:
        """Only an exception in ``before_save`` is raised at once, since it must stop the save."""
        is_too_late = hook in ("on_save", "on_preempt")
        before = _small(manager.extra) if is_too_late else None
        errors: list[BaseException] = []
        with uninterrupted(), rng.preserved():
            for callback in self._callbacks:
                try:
                    getattr(callback, hook)(manager, *arguments)
                except (Exception, SystemExit) as error:
                    errors.append(error)
        if is_too_late and not same(before, _small(manager.extra)):
            try:
                warn(
                    f"A callback's {hook} has changed manager.extra after the save, so a run that "
                    "resumes from that checkpoint will lack the change. Make it in before_save."
                )
            except Warning as warning:
                errors.append(warning)
        first = errors.pop(0) if errors and (hook == "before_save" or not self._error) else None
        for other in errors:
            _log.error("Another callback has failed too.", exc_info=other)
        if first is not None and hook == "before_save":
            raise first
        self._error = self._error or first

    def raise_kept(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


def _small(extra: dict[Any, Any]) -> dict[Any, Any]:
    return {key: copied(value) if is_small(value) else None for key, value in extra.items()}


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
