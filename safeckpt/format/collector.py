"""Keeps the garbage collector out of loops that make objects by the hundred thousand."""

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The objects form no cycles, yet collecting among them took half the time of a large table.

    Only on the main thread: a loader worker forked during another's pause would never resume.
    """
    pausing = gc.isenabled() and threading.current_thread() is threading.main_thread()
    if pausing:
        gc.disable()
    try:
        yield
    finally:
        if pausing:
            gc.enable()
