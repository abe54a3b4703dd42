"""The processes that a command has started, those in sessions of their own too, as ranks are."""

import contextlib
import os
import sys

import psutil


class Family:
    def __init__(self, leader: int) -> None:
        """``leader`` is a child of this process, and leads a session."""
        self._leader = leader
        # psutil tells a process from a later one with its id.
        self._members: set[psutil.Process] = set()
        self._strangers: set[psutil.Process] = set()

    def members(self) -> list[psutil.Process]:
        """Those that live. Call it often: one whose parent has ended can no longer be traced."""
        processes = set(psutil.process_iter())
        self._members &= processes
        self._strangers &= processes
        for process in processes - self._members - self._strangers:
            with contextlib.suppress(psutil.Error, OSError):
                is_ours = any(map(self._belongs, [process, *process.parents()]))
                (self._members if is_ours else self._strangers).add(process)
        return list(filter(_lives, self._members))

    def _belongs(self, process: psutil.Process) -> bool:
        session = process.pid if sys.platform == "win32" else os.getsid(process.pid)
        return session == self._leader or process in self._members

    def importing_torch(self) -> list[int]:
        """The Pythons that have begun to load torch, but for forks, which only copy another."""
        found = []
        if sys.platform != "darwin":  # there, a process's libraries cannot be listed
            for process in self.members():
                with contextlib.suppress(psutil.Error):
                    parent = process.parent()
                    if (
                        os.path.basename(process.exe()).startswith("python")
                        and (parent is None or process.cmdline() != parent.cmdline())
                        and any("torch_python" in each.path for each in process.memory_maps())
                    ):
                        found.append(process.pid)
        return found


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
