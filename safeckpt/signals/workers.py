"""Loader workers that outlive a signal to the whole job.

Schedulers and terminals signal every process. A torch worker dies of that, and its parent then
raises in the middle of the last save. Ignoring the signals will not do, since SIGTERM is also how
a parent closes its workers. So a worker is born with them blocked, and one thread receives them:
it obeys the parent, drops what the parent is watching, and lets the rest act as usual.
"""

import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

STOP_SIGNALS = frozenset(
    int(getattr(signal, name))
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
)
KNOWS_SENDER = hasattr(signal, "sigwaitinfo")  # macOS does not
_HAS_MASKS = hasattr(signal, "pthread_sigmask")  # Windows does not
_LOADER_MODULES = ("torch.utils.data.", "torchdata.")


class _Link:
    """What a process shares with its workers."""

    def __init__(self) -> None:
        self.parent = os.getpid()
        self.blocked = set(STOP_SIGNALS)
        # Shared memory, so that workers learn of a `with` block that starts after they did.
        self.watched = multiprocessing.RawArray(ctypes.c_bool, signal.NSIG)


class _ThisThread(threading.local):
    starting = False  # inside starting_workers()
    mask: Collection[int] | None = None  # what to go back to after the fork in progress


class _Handover:
    """Reaches spawn and forkserver children, which inherit a pickle but no globals."""

    def __reduce__(self) -> tuple[Any, ...]:
        link = _own_link()
        if not _thread.starting:
            # The user's own child. A fork server that we started has the signals blocked.
            return signal.pthread_sigmask, (signal.SIG_UNBLOCK, link.blocked - _mask())
        # Again, since starting multiprocessing's resource tracker unblocks SIGTERM and SIGINT.
        signal.pthread_sigmask(signal.SIG_BLOCK, link.blocked)
        return _adopt, (link,)


_link: _Link | None = None
_thread = _ThisThread()
_shielded = False


@contextmanager
def starting_workers() -> Iterator[None]:
    """Wrap the call that starts workers, so that no signal kills them before ``shield_worker``."""
    if not _HAS_MASKS or _thread.starting:
        yield
        return
    # Every Process copies this dict from the current one. Nothing public travels that way.
    multiprocessing.current_process()._config["safeckpt"] = _Handover()  # type: ignore[attr-defined]
    mask = _mask()
    try:
        _thread.starting = True
        signal.pthread_sigmask(signal.SIG_BLOCK, _own_link().blocked)
        yield
    finally:
        _thread.starting = False
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def shield_worker() -> None:
    """Call first in a worker that was started under ``starting_workers``."""
    global _shielded
    if not _HAS_MASKS:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets every Ctrl-C too
        return
    if _shielded or _link is None or _link.parent == os.getpid():
        return
    _shielded, _thread.starting = True, False
    signal.pthread_sigmask(signal.SIG_BLOCK, _link.blocked)
    _keep_children_killable(_link.blocked)
    signal.signal(signal.SIGURG, lambda number, frame: None)  # for _pass_on
    inherited = signal.getsignal(signal.SIGTERM)
    for job, arguments in (_receive, (_link, inherited)), (_follow, (_link.parent,)):
        threading.Thread(target=job, args=arguments, name="safeckpt-shield", daemon=True).start()


def set_watched(signals: Collection[int]) -> None:
    """Tell this process's workers, present and future, which signals to leave to it."""
    if _HAS_MASKS:
        link = _own_link()
        link.blocked.update(signals)
        link.watched[:] = [number in signals for number in range(signal.NSIG)]


def before_fork() -> None:
    """Hold signals back until the child has its own handlers, or it would lose an early one."""
    if _link is not None and _link.parent == os.getpid() and any(_link.watched):
        _thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _link.blocked)


def after_fork(in_child: bool) -> None:
    """Shield a child that any torch loader forked. Everyone else gets their signals again."""
    mask, _thread.mask = _thread.mask, None
    if mask is None:
        return
    if in_child and _started_by_loader():
        shield_worker()
    else:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _own_link() -> _Link:
    global _link
    if _link is None or _link.parent != os.getpid():
        _link = _Link()
    return _link


def _adopt(link: _Link) -> None:
    global _link
    _link = link


def _mask() -> set[int]:
    return set(signal.pthread_sigmask(signal.SIG_BLOCK, ()))


def _started_by_loader() -> bool:
    """Whether the innermost ``Process.start()`` on the stack was called by a data loader."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not BaseProcess.start.__code__:
        frame = frame.f_back
    caller = frame.f_back if frame is not None else None
    return caller is not None and caller.f_globals.get("__name__", "").startswith(_LOADER_MODULES)


def _keep_children_killable(blocked: Collection[int]) -> None:
    """A mask outlives fork and exec: a decoder that a dataset runs would ignore ``terminate()``."""
    unblock = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, blocked)
    os.register_at_fork(after_in_child=unblock)
    # subprocess runs fork hooks only when it has a preexec_fn.
    with_hook = functools.partialmethod(subprocess.Popen.__init__, preexec_fn=unblock)
    subprocess.Popen.__init__ = with_hook  # type: ignore[method-assign,assignment]


def _receive(link: _Link, inherited: object) -> None:
    while True:
        if sys.platform != "darwin" and KNOWS_SENDER:  # the first test is for mypy
            info = signal.sigwaitinfo(link.blocked)
            number, from_parent = info.si_signo, info.si_pid == link.parent
        else:
            number = signal.sigwait(link.blocked)
            from_parent = not link.watched[number]
        if number == signal.SIGTERM and from_parent:
            if signal.getsignal(number) == inherited:  # no worker_init_fn has set a handler
                os._exit(0)  # as torch's handler does
        elif link.watched[number]:
            continue
        _pass_on(number)


def _pass_on(number: int) -> None:
    """Let a signal do what it would have done, had it not been blocked."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    # Python handlers run on the main thread, which is waiting for work. A harmless signal wakes it.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


def _follow(parent: int) -> None:
    """Exit with the parent. Torch looks only between batches, and not past a fork server."""
    is_own_child = os.getppid() == parent
    while os.getppid() == parent:
        time.sleep(0.25)
    if not is_own_child and (process := multiprocessing.parent_process()) is not None:
        process.join()
    os._exit(0)
