"""Work in the background is finished at interpreter exit, and no failure of it is lost."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be registered before ours)
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable

_unsettled: dict[object, Callable[[], None]] = {}


def watch(owner: object, finish: Callable[[], None]) -> None:
    """``finish`` waits for the owner's work, and raises any failure that nobody was told of."""
    _register_hooks()
    _unsettled[owner] = finish


def forget(owner: object) -> None:
    _unsettled.pop(owner, None)


@functools.cache
def _register_hooks() -> None:
    # Unlike atexit's, this hook runs while thread pools still work, which uploads need.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_settle)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_unsettled.clear)


def _settle() -> None:
    failed = False
    while True:  # a save that ends gives the mirror more to do
        try:
            _, finish = _unsettled.popitem()
        except KeyError:
            break
        try:
            finish()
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
