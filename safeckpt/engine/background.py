"""The save in flight. No failure is lost, at interpreter exit either."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from safeckpt.engine import at_exit

T = TypeVar("T")


class Background(Generic[T]):
    """Ctrl-C may strike the caller anywhere, so only bare locks and assignments track the thread.

    Before Python 3.13, an interrupted ``Thread.join()`` marks a running thread as ended.
    """

    def __init__(self) -> None:
        #: Whether a save has started that ``finish`` has not seen yet.
        self.in_flight = False
        #: That save's result or exception, once it has one.
        self.outcome: T | BaseException | None = None
        #: The failure of a finished save, until someone takes it.
        self.failure: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._starter: threading.Thread | None = None
        self._running = threading.Lock()

    def start(self, work: Callable[[], T]) -> "Future[T]":
        """Run ``work`` in a thread. The one before must have been finished."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        running, turn = threading.Lock(), threading.Lock()
        running.acquire()

        def run() -> None:
            if not turn.acquire(blocking=False):
                return
            try:
                result = work()
            except BaseException as error:
                self.outcome = error
                future.set_exception(error)
            else:
                if self.failure is None:
                    at_exit.forget(self)
                self.outcome = result
                future.set_result(result)
            finally:
                running.release()

        thread = threading.Thread(target=run, name="safeckpt-save", daemon=True)
        try:
            self._thread, self._running, self.in_flight = thread, running, True
            self._starter = threading.current_thread()
            at_exit.watch(self, self._settle)
            thread.start()
        except BaseException:
            if turn.acquire(blocking=False):  # the work has not begun, and now never will
                running.release()
            raise
        return future

    @property
    def is_this_thread(self) -> bool:
        """True in a done-callback of the future."""
        return self._thread is threading.current_thread()

    @property
    def is_for_another_thread(self) -> bool:
        """Whether the thread that started the save is alive, and is not this one."""
        starter = self._starter
        return bool(starter and starter is not threading.current_thread() and starter.is_alive())

    def join(self) -> None:
        """Wait for the save in flight, and for its future's done-callbacks."""
        if not self.is_this_thread:
            with self._running:
                pass

    def finish(self) -> T | None:
        """Wait for the save's outcome. Gives its result once; an exception goes to ``failure``."""
        if self.outcome is None:
            self.join()
        outcome = self.outcome
        if isinstance(outcome, BaseException):
            outcome.__context__ = outcome.__context__ or self.failure
            self.failure, outcome = outcome, None
        self.outcome, self.in_flight = None, False
        return outcome

    def take_failure(self) -> BaseException | None:
        """Whoever takes it must report it."""
        if not self.in_flight:
            at_exit.forget(self)
        failure, self.failure = self.failure, None
        return failure

    def abandon(self) -> None:
        """Let the process exit without the save in flight."""
        at_exit.forget(self)

    def _settle(self) -> None:
        self.join()
        self.finish()
        if (failure := self.take_failure()) is not None:
            raise failure
