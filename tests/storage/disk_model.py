"""Watches a directory at every system call, and works out what a crash or a power cut leaves.

The model grants only what POSIX does: a file's bytes are safe once that file was fsynced, and a
name's creation or removal once its directory was. It looks at the real directory, so it knows
nothing of how safeckpt writes.
"""

import os
import stat
from pathlib import Path

_CALLS = ("write", "fsync", "replace", "rename", "link", "unlink", "remove", "mkdir", "rmdir")


class DiskModel:
    def __init__(self, top, monkeypatch, ignored_fsync=lambda is_directory: False):
        #: Set by the test: what a state from now on must still hold.
        self.acknowledged = None
        #: Each state that was seen, and the most that was acknowledged by then. A state is a
        #: sorted tuple of (path, bytes), with None for a directory.
        self.crashes, self.power_cuts = {}, {}
        self._path, self._ignored = top, ignored_fsync
        self._pinned = {}  # open files, so that no inode number is used twice
        self._bytes, self._synced_bytes = {}, {}  # by inode
        #: By directory and name, every inode that it has meant since the last fsync, or None.
        self._entries = {}
        self._top = self._scan(top)
        for name in _CALLS:
            monkeypatch.setattr(os, name, self._watched(name, getattr(os, name)))

    def acknowledge(self, what):
        self.acknowledged = what
        self._look()

    def close(self):
        for descriptor in self._pinned.values():
            os.close(descriptor)

    def _watched(self, name, call):
        def watched(*arguments, **keywords):
            self._look()
            result = call(*arguments, **keywords)
            if name == "fsync":
                self._synced(os.fstat(arguments[0]).st_ino)
            self._look()
            return result

        return watched

    def _synced(self, inode):
        if self._ignored(inode in self._entries):
            return
        for history in self._entries.get(inode, {}).values():
            del history[:-1]
        if inode in self._bytes:
            self._synced_bytes[inode] = self._bytes[inode]

    def _scan(self, path):
        status = os.stat(path)
        inode = status.st_ino
        if inode not in self._pinned:
            self._pinned[inode] = os.open(path, os.O_RDONLY)
        if not stat.S_ISDIR(status.st_mode):
            self._bytes[inode] = os.pread(self._pinned[inode], status.st_size, 0)
            return inode
        now = {name: self._scan(os.path.join(path, name)) for name in os.listdir(path)}
        entries = self._entries.setdefault(inode, {})
        for name in entries.keys() | now.keys():
            history = entries.setdefault(name, [None])
            if history[-1] != now.get(name):
                history.append(now.get(name))
        return inode

    def _look(self):
        self._scan(self._path)
        self.crashes[self._state(-1, {}, self._bytes)] = self.acknowledged
        # A disk may keep any change that was not synced. All are lost, or all are kept, or either
        # with any one exception.
        exceptions = [
            {(directory, name): inode}
            for directory, entries in self._entries.items()
            for name, history in entries.items()
            for inode in (history if len(history) > 1 else ())
        ]
        for rule in (0, -1):
            for exception in ({}, *exceptions):
                self.power_cuts[self._state(rule, exception, self._synced_bytes)] = (
                    self.acknowledged
                )

    def _state(self, rule, exception, contents):
        def walk(directory, prefix):
            for name, history in sorted(self._entries[directory].items()):
                inode = exception.get((directory, name), history[rule])
                if inode in self._entries:
                    yield prefix + name, None
                    yield from walk(inode, f"{prefix}{name}/")
                elif inode is not None:
                    yield prefix + name, contents.get(inode, b"")

        return tuple(walk(self._top, ""))


def lay_out(state, top):
    os.mkdir(top)
    for path, data in state:
        if data is None:
            Path(top, path).mkdir()
        else:
            Path(top, path).write_bytes(data)
