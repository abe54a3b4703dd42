"""A lock that stops a second live writer early. Correctness does not rest on it."""

import logging
import os
import threading
import weakref

import filelock

from safeckpt.errors import ConflictError
from safeckpt.storage.base import join
from safeckpt.storage.root import Root

_WAIT_SECONDS = 5
_log = logging.getLogger("safeckpt")


class Lock:
    """Held until its last reference goes. The managers of one process share it."""

    def __init__(self, root: Root) -> None:
        path = join(root.path, ".safeckpt.lock")
        # A soft lock would outlive a killed job, and stop its replacement.
        lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
        try:
            lock.acquire(timeout=_WAIT_SECONDS)
        except filelock.Timeout:
            raise ConflictError(
                f"Another live process is writing to {root}. Stop it, or give this run a root of "
                "its own. Nothing was saved."
            ) from None
        except (OSError, NotImplementedError) as error:
            _log.debug("Going on without a lock on %s: %s", root, error)
        else:
            weakref.finalize(self, _release, lock, os.getpid())


def _release(lock: filelock.BaseFileLock, pid: int) -> None:
    if os.getpid() == pid:
        lock.release()


_held: "weakref.WeakValueDictionary[tuple[int, str], Lock]" = weakref.WeakValueDictionary()
_taking = threading.Lock()


def take_lock(root: Root) -> Lock | None:
    if not root.store.os_path(root.path):
        return None
    root.store.make_directory(root.path)
    with _taking:
        key = (os.getpid(), root.path)
        lock = _held[key] = _held.get(key) or Lock(root)
    return lock
