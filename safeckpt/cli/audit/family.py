"""The processes that a command has started, those in sessions of their own too, as ranks are.

This needs Linux's /proc. Elsewhere the family is empty, and the process group has to do.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class _Stat(NamedTuple):
    parent: int
    session: int
    started: int  # tells a process from a later one with its id


def _stat(pid: int) -> _Stat | None:
    """None once the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else _Stat(int(fields[1]), int(fields[3]), int(fields[19]))
    except (OSError, IndexError):
        return None


def _pids() -> set[int]:
    with contextlib.suppress(OSError):
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()}
    return set()


class Family:
    def __init__(self, leader: int) -> None:
        self._leader = leader
        self._members: dict[int, _Stat] = {}
        self._strangers: set[int] = set()

    def members(self) -> list[int]:
        """Those that live. Call it often: one whose parent has ended can no longer be traced."""
        pids = _pids()
        self._strangers &= pids
        stats = {pid: stat for pid in pids - self._strangers if (stat := _stat(pid))}
        known, self._members = self._members, {}
        for pid, stat in sorted(stats.items(), key=lambda pair: (pair[1].started, pair[0])):
            is_known = pid in known and known[pid].started == stat.started
            if is_known or stat.session == self._leader or stat.parent in self._members:
                self._members[pid] = stat
            else:
                self._strangers.add(pid)
        return list(self._members)

    def importing_torch(self) -> list[int]:
        """The Pythons that have begun to load torch, but for forks, which only copy another."""
        found = []
        for pid in self.members():
            with contextlib.suppress(OSError):
                own, parent = Path(f"/proc/{pid}"), Path(f"/proc/{self._members[pid].parent}")
                if (
                    (own / "exe").readlink().name.startswith("python")
                    and (own / "cmdline").read_bytes() != (parent / "cmdline").read_bytes()
                    and b"libtorch_python" in (own / "maps").read_bytes()
                ):
                    found.append(pid)
        return found
