"""The save in flight. No failure is lost, at interpreter exit either."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be registered before ours)
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: Those with a save in flight, or a failure that nobody has been told of.
_unsettled: "set[Background[Any]]" = set()


class Background(Generic[T]):
    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[], T]) -> "Future[T]":
        """Run ``work`` in a thread. The one before must have been waited for."""
        _register_hooks()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result = work()
            except BaseException as error:
                self.failure = error
                future.set_exception(error)
            else:
                _unsettled.discard(self)
                future.set_result(result)

        _unsettled.add(self)
        self._thread = threading.Thread(target=run, name="safeckpt-save", daemon=True)
        self._thread.start()
        return future

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure, once."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        failure, self.failure, self._thread = self.failure, None, None
        _unsettled.discard(self)
        if failure is not None:
            raise failure

    def abandon(self) -> None:
        """Let the process exit without the save in flight."""
        _unsettled.discard(self)


@functools.cache
def _register_hooks() -> None:
    # Unlike atexit's, this hook runs while thread pools still work, which uploads need.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_settle)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_unsettled.clear)


def _settle() -> None:
    failed = False
    for background in list(_unsettled):
        try:
            background.wait()
        except Exception as error:
            print("safeckpt: a background save failed, and nothing raised it:", file=sys.stderr)
            traceback.print_exception(error)
            failed = True
    if failed:
        # Nothing else can set the status now. The other exit handlers run first.
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
