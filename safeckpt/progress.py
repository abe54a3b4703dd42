"""Progress bars for long transfers."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_DELAY_SECONDS = 1.0


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool | None) -> Iterator[Callable[[int], object]]:
    """Gives a function that any thread may call with the bytes it has moved.

    With ``show=None`` the bar appears on a terminal only, and once the work has proved long.
    """
    if show is False or (show is None and not (sys.stderr and sys.stderr.isatty())):
        yield int
        return
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no thread that outlives the bar

    Bar.set_lock(threading.RLock())  # tqdm's own would fix multiprocessing's start method
    lock, bar, done = threading.Lock(), None, 0
    due = time.monotonic() + (0 if show else _DELAY_SECONDS)
    style: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False}

    def advance(count: int) -> None:
        nonlocal bar, done
        with lock:
            done = min(done + count, total)  # a retried transfer counts twice
            if bar is None and time.monotonic() >= due:
                bar = Bar(desc=label, total=total, initial=done, **style)
            elif bar is not None:
                bar.update(done - bar.n)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 1000 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
