import errno
import os
import threading
import time

import safeckpt
from safeckpt.storage.local import LocalStore

BEST = {"keep_best": 1, "monitor": "loss", "mode": "min"}


def train(job, *saves):
    job.restore()
    for step in saves:
        job.save(step)
        job.manager.wait()
    job.close()


def die(job):
    """As a kill would: nothing more is mirrored."""
    job.manager._checkpointer.release()


def steps(root, options=None):
    return [each.step for each in safeckpt.checkpoints(root, storage_options=options)]


def until(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("still waiting")


class Link:
    """Stands between safeckpt and one directory, which it can take down or hold up."""

    def __init__(self, directory, monkeypatch):
        self.is_down, self.refused, self.error = False, 0, errno.EIO
        self.open, self.held = threading.Event(), threading.Event()
        self.open.set()
        self._directory = str(directory)
        for name in ("names", "size", "make_directory", "write", "publish", "remove"):
            monkeypatch.setattr(LocalStore, name, self._watched(getattr(LocalStore, name)))

    def _watched(self, call):
        def watched(store, path, *arguments):
            if path.startswith(self._directory):
                if self.is_down:
                    self.refused += 1
                    raise OSError(self.error, os.strerror(self.error))
                if path.endswith(".safetensors") and arguments and not self.open.is_set():
                    self.held.set()
                    assert self.open.wait(60)
            return call(store, path, *arguments)

        return watched


class Clock:
    def __init__(self, monkeypatch):
        self.now = time.monotonic()
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
