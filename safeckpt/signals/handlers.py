"""Turning a signal into a flag, and the flag into an exit once the state is saved."""

import atexit
import functools
import os
import signal
import threading
from collections.abc import Iterable
from numbers import Integral
from types import FrameType
from typing import Any, NoReturn

from safeckpt.errors import Preempted, warn
from safeckpt.signals import workers

# No handler can put these off until the end of a step, and SIGCHLD comes with every epoch.
_UNFIT = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGCHLD")
_REMEDY = 'Give "auto", None, or signals such as ["SIGTERM", signal.SIGUSR1].'

_installed: list["SignalWatch"] = []  # outermost first
_stopping: set[int] = set()  # the signals of a watch that got one: the process is about to exit


class SignalWatch:
    """The manager's ``signals``. ``received`` is the number of the first that came, or 0."""

    def __init__(self, signals: object) -> None:
        self._chosen = None if isinstance(signals, str) and signals == "auto" else _parse(signals)
        self._earlier: dict[int, Any] = {}  # the handler that each watched signal had before
        self._interrupted = False
        self.has_stopped = False
        self.received = 0
        self.in_block = False
        #: What ``received`` was when the last block ended.
        self.ended_by = 0

    def install(self) -> None:
        """Take the signals over, and forget any that came before."""
        if self in _installed:
            raise RuntimeError(
                "This manager is inside a `with` block already. Leave that before starting another."
            )
        numbers = self._numbers()
        self.received, self._interrupted, self.has_stopped = 0, False, False
        self.in_block, self.ended_by = True, 0
        self._earlier = {number: signal.getsignal(number) for number in numbers}
        if not numbers:
            return
        _register_fork_hooks()
        _installed.append(self)
        _stopping.clear()
        _tell_workers()
        for number in numbers:
            signal.signal(number, _handle)

    def uninstall(self) -> None:
        """Put the earlier handlers back, unless other code has set its own since."""
        if self not in _installed:
            return
        self._put_back()
        if self.received:
            self._prepare_exit()
        _tell_workers()

    def end_block(self) -> None:
        """Outside the block a signal stops nothing."""
        self.in_block, self.ended_by, self.received = False, self.received, 0

    def stop(self, signum: int) -> NoReturn:
        """End the run after its last save. The signal may have come to another rank only."""
        self.received = self.received or signum
        self._prepare_exit()
        earlier = self._users_handler(signum)
        had_stopped, self.has_stopped = self.has_stopped, True
        if earlier is not None and not had_stopped:
            earlier(signum, None)
        if signum == signal.SIGINT:
            raise KeyboardInterrupt
        raise Preempted(128 + signum)

    def _numbers(self) -> list[int]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if self._chosen is not None:
            if self._chosen and not on_main_thread:
                raise ValueError(
                    f"signals={[signal.Signals(n).name for n in self._chosen]} cannot be handled "
                    "here: Python handles signals on the main thread only. Enter the `with` "
                    "block there, or pass signals=None."
                )
            return self._chosen
        if not on_main_thread:
            warn(
                f"This `with` block is on the thread {threading.current_thread().name!r}, and "
                "Python handles signals on the main thread only, so SIGTERM will end the run "
                "without a save. Train on the main thread, or rely on save_every and pass "
                "signals=None."
            )
            return []
        # Ignored is what nohup asks for. None is a handler set in C, which cannot be put back.
        return [
            n for n in workers.STOP_SIGNALS if signal.getsignal(n) not in (signal.SIG_IGN, None)
        ]

    def _put_back(self) -> None:
        later = _installed[_installed.index(self) + 1 :]
        for number, earlier in self._earlier.items():
            heir = next((watch for watch in later if number in watch._earlier), None)
            if heir is not None:  # blocks can end out of order, as in generators
                if heir._earlier[number] is _handle:
                    heir._earlier[number] = earlier
            elif signal.getsignal(number) is _handle:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        _installed.remove(self)

    def _users_handler(self, signum: int) -> Any:
        """The handler from before this watch and those around it, unless it is Python's own."""
        for watch in (self, *reversed(_installed)):
            earlier = watch._earlier.get(signum, _handle)
            if earlier is not _handle:
                is_own = callable(earlier) and earlier is not signal.default_int_handler
                return earlier if is_own else None
        return None

    def _prepare_exit(self) -> None:
        if self._earlier:
            _stopping.update(self._earlier)
            _tell_workers()
            atexit.unregister(_ignore_repeats)
            atexit.register(_ignore_repeats)  # the last to be registered runs first


def _handle(signum: int, frame: FrameType | None) -> None:
    watches = [watch for watch in _installed if signum in watch._earlier]
    if signum == signal.SIGINT and any(watch._interrupted for watch in watches):
        raise KeyboardInterrupt
    for watch in watches:
        watch.received = watch.received or signum
        watch._interrupted |= signum == signal.SIGINT


def _tell_workers() -> None:
    watched = {number for watch in _installed for number in watch._earlier}
    # A worker that cannot tell who signals must obey again, or its parent could not close it.
    workers.set_watched(watched | _stopping if workers.KNOWS_SENDER else watched)


def _ignore_repeats() -> None:
    """Let the interpreter shut down in peace: with torch loaded that takes a good while."""
    for number in _stopping - {signal.SIGINT}:
        signal.signal(number, signal.SIG_IGN)


@functools.cache
def _register_fork_hooks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=workers.before_fork,
            after_in_parent=functools.partial(workers.after_fork, in_child=False),
            after_in_child=_after_fork_in_child,
        )


def _after_fork_in_child() -> None:
    """Nobody reads the flag in a child, so our handler would make it deaf to ``terminate()``."""
    while _installed:
        _installed[-1]._put_back()
    _stopping.clear()
    workers.after_fork(in_child=True)


def _parse(signals: object) -> list[int]:
    if signals is None or signals is False:
        return []
    if isinstance(signals, str | bytes) or not isinstance(signals, Iterable):
        return [_number(signals)]
    return sorted({_number(one) for one in signals})


def _number(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise TypeError(f"signals: {value!r} is not a signal's name or number. {_REMEDY}")
    try:
        if isinstance(value, str) and not value.strip().isdecimal():
            found = signal.Signals["SIG" + value.strip().upper().removeprefix("SIG")]
        else:
            found = signal.Signals(int(value))
    except (KeyError, ValueError):
        raise ValueError(f"signals: this system has no signal {value!r}. {_REMEDY}") from None
    if found.name in _UNFIT:
        raise ValueError(f"signals: {found.name} cannot be a request to save and stop. {_REMEDY}")
    return int(found)
