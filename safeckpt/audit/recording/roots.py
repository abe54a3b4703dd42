"""Scratch directories stand in for the managers' roots, and for all else that safeckpt writes."""

import os
from pathlib import Path

import xxhash

from safeckpt.audit.records import Folder, Plan
from safeckpt.storage.root import Name

#: Beside the roots: what was written anywhere else, under its whole path.
FILES = "files"


class Roots:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.plan = folder, Plan.model_validate_json(folder.plan.read_bytes())
        tallies = [tally for status in self.plan.first.values() for tally in status.managers]
        self._names = {tally.root: tally.scratch for tally in tallies}

    def add(self, root: str, name: str | None) -> str:
        """The name of the root's stand-in. ``name`` is for one that has none yet."""
        return self._names.setdefault(root, name or xxhash.xxh3_64_hexdigest(root.encode()))

    def stand_in(self, location: str, *, writing: bool = False) -> Path | None:
        """Where a root, one of its checkpoints or a file that the script has saved is now."""
        ours = self.folder.roots.resolve(), self.folder.next.resolve()
        if any(map(Path(location).is_relative_to, ours)):  # a root may hold TMPDIR
            return None
        # Those of the run's other processes too: a trainer may start one that evaluates.
        statuses = self.folder.statuses().values()
        names = {tally.root: tally.scratch for each in statuses for tally in each.managers}
        names |= self._names
        location = as_text(location)
        for root in sorted(names, key=len, reverse=True):
            rest = location.removeprefix(root).replace(os.sep, "/")
            if location.startswith(root) and rest[:1] in ("", "/"):
                path = self.folder.roots / names[root] / rest[1:]
                if writing or not rest or Name.parse(rest.split("/")[1]) or path.exists():
                    return path
        path = self.folder.roots / FILES / location.replace(":", "").lstrip("/")
        if writing:
            path.parent.mkdir(parents=True, exist_ok=True)
        return path if writing or path.is_file() else None


def as_text(location: str) -> str:
    """A path need not be valid text, and the records are JSON."""
    return location.encode(errors="backslashreplace").decode()
