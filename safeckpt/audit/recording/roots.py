"""In the script's process: scratch directories stand in for the roots of its managers."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from safeckpt.audit.records import VARIABLE, Folder, Plan
from safeckpt.storage import Location, Options, resolve
from safeckpt.storage.base import Store
from safeckpt.storage.root import Name

_resolve = resolve  # the real one, which divert_reads replaces wherever it has its own name


class Roots:
    def __init__(self, folder: Folder) -> None:
        if not folder.plan.exists():
            raise RuntimeError(
                f"safeckpt audit started this process, but its directory {folder.path} is not "
                "here. On several machines, set TMPDIR to a directory that they share."
            )
        self.folder, self.plan = folder, Plan.model_validate_json(folder.plan.read_bytes())
        tallies = [tally for status in self.plan.first.values() for tally in status.managers]
        self._names = {tally.root: tally.scratch for tally in tallies}

    def add(self, root: str, name: str | None) -> str:
        """The name of the root's stand-in. ``name`` is for one that has none yet."""
        return self._names.setdefault(root, name or xxhash.xxh3_64_hexdigest(root.encode()))

    def stand_in(self, location: str, *, writing: bool = False) -> Path | None:
        """Where a root, one of its checkpoints or a file that was saved into it is now."""
        for root in sorted(self._names, key=len, reverse=True):
            rest = location.removeprefix(root).replace(os.sep, "/")
            if location.startswith(root) and rest[:1] in ("", "/"):
                path = self.folder.roots / self._names[root] / rest[1:]
                if writing or not rest or Name.parse(rest.split("/")[1]) or path.exists():
                    return path
        return None


@functools.cache
def roots() -> Roots:
    return Roots(Folder(os.environ[VARIABLE]))


def spelled(location: Location, storage_options: Options = None) -> str:
    """One spelling for each place, free of secrets. Nothing is contacted."""
    store, path = _resolve(location, storage_options)
    return store.describe(path).encode(errors="backslashreplace").decode()


def divert_reads(_: ModuleType) -> None:
    """So that ``checkpoints(root)`` and its like see what the manager sees."""

    def diverted(location: Location, storage_options: Options = None, *_: str) -> tuple[Store, str]:
        stand_in = roots().stand_in(spelled(location, storage_options))
        return _resolve(stand_in) if stand_in else _resolve(location, storage_options)

    for name, module in list(sys.modules.items()):
        if name.startswith("safeckpt.") and vars(module).get("resolve") is _resolve:
            vars(module)["resolve"] = diverted


def divert_saves(files: ModuleType) -> None:
    """So that ``safeckpt.save(best, f"{root}/best.safetensors")`` replaces no real file."""
    save: Callable[..., None] = files.save

    @functools.wraps(save)
    def diverted(obj: Any, f: Any, **options: Any) -> None:
        if isinstance(f, str | os.PathLike):
            location = spelled(f, options.get("storage_options"))
            if stand_in := roots().stand_in(location, writing=True):
                stand_in.parent.mkdir(parents=True, exist_ok=True)
                return save(obj, stand_in)
        return save(obj, f, **options)

    vars(files)["save"] = diverted
