"""A lock that stops a second live writer early. Correctness does not rest on it."""

import contextlib
import json
import logging
import os
import socket
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import filelock
import psutil

from safeckpt.errors import ConflictError, warn
from safeckpt.storage.base import join
from safeckpt.storage.root import Root

_WAIT_SECONDS = 5
_log = logging.getLogger("safeckpt")


class _Holder(NamedTuple):
    """What the lock's file says of the process that last took it."""

    host: str
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "_Holder":
        return cls(socket.gethostname(), pid, psutil.Process(pid).create_time())

    @classmethod
    def read(cls, path: Path) -> "_Holder | None":
        try:
            host, pid, started = json.loads(path.read_bytes())
            return cls(str(host), int(pid), float(started))
        except (OSError, ValueError, TypeError):
            return None

    def runs_here(self) -> bool:
        try:
            live = self.of(self.pid)
        except (psutil.Error, ValueError):
            return False
        is_same = live.host == self.host and abs(live.started - self.started) < 2
        return is_same and self.pid != os.getpid()


class Lock:
    """Held until its last reference goes. The managers of one process share it.

    An NFS server can keep a dead node's lock for good. So a lock stops this process only while its
    holder is seen to run, and otherwise the rules for two writers decide.
    """

    def __init__(self, root: Root) -> None:
        path = Path(join(root.path, ".safeckpt.lock"))
        if self._take(path, _WAIT_SECONDS):
            return
        holder = _Holder.read(path)
        if holder and holder.runs_here():
            raise ConflictError(
                f"Another live process is writing to {root}. Stop it (its id is {holder.pid}), or "
                "give this run a root of its own. Nothing was saved."
            )
        with contextlib.suppress(OSError):
            path.unlink()  # the old lock stays with the old file
            self._take(path, 0)
        who = f"process {holder.pid} on {holder.host}" if holder else "another process"
        warn(
            f"Took over the lock on {root} from {who}, which cannot be seen from here and may "
            "have died with its node. If it still runs, it stops with ConflictError once this job "
            "has saved. To run both, give each a root of its own."
        )

    def _take(self, path: Path, seconds: float) -> bool:
        """False if it is held. A mount without locks does without."""
        # A soft lock would outlive a killed job, and stop its replacement.
        lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
        try:
            lock.acquire(timeout=seconds)
            weakref.finalize(self, _release, lock, os.getpid())
            path.write_text(json.dumps(_Holder.of(os.getpid())))
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError, psutil.Error) as error:
            _log.debug("Going on without a full lock on %s: %s", path, error)
        return True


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
