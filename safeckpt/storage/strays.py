"""What a root holds that is no checkpoint, and yet shows that the root is not a new one."""

import contextlib
import os
import re
from pathlib import Path

from safeckpt.storage.base import join
from safeckpt.storage.root import MANIFEST, Name, Root, is_staged_manifest

_LIKE_A_NAME = re.compile(r"step.\d+.w\d+.[0-9a-f]{16}", re.IGNORECASE)
_MOST_FOLDERS = 64  # of the user's own, to look into


def unusable(root: Root, name: Name) -> str | None:
    """Why a directory that has no manifest is more than the remains of a save. It must stay."""
    store, directory = root.store, root.directory(name)
    where = store.describe(directory)
    if store.is_link(directory):
        return f"{where} is a link that leads to no checkpoint. Is its target mounted?"
    try:
        files = store.names(directory)
    except NotADirectoryError:
        return f"{where} is a file, not a directory. Was a link copied as text?"
    if store.is_link(join(directory, MANIFEST)):
        return f"{where} has a manifest that is a broken link. Is its target mounted?"
    for file in files:
        plain = file.lower().lstrip(".")
        if plain.startswith("manifest") and ".json" in plain and not _is_ours(file):
            return f"{where} has {file} and no {MANIFEST}. Is a copy unfinished?"
    return None


def _is_ours(file: str) -> bool:
    return file == MANIFEST or is_staged_manifest(file)


def signs_of_a_run(root: Root) -> list[str]:
    """For a root in which no checkpoint was found: why one might have been expected."""
    store, found = root.store, []
    if root.spelled is not None:
        found += [
            f"{path} is a link to {os.readlink(path)}, which is not there. Is it mounted?"
            for path in (Path(root.spelled), *Path(root.spelled).parents)
            if os.path.islink(path) and not os.path.exists(path)
        ]
    if root.records():
        found.append(f"{root} has been a job's mirror, and has none of its checkpoints.")
    folders = []
    for entry in sorted(store.names(root.path)):
        where = store.describe(join(root.path, entry))
        if name := Name.parse(entry):
            if name.save > 1:
                found.append(f"{where} has no manifest, and the saves before it are gone.")
        elif _LIKE_A_NAME.search(entry):
            found.append(f"{where} looks like a checkpoint that was renamed or packed.")
        elif not entry.startswith("."):
            folders.append(entry)
    for entry in folders[:_MOST_FOLDERS]:
        with contextlib.suppress(OSError):  # a file, or none of our business
            inside = store.names(join(root.path, entry))
            where = store.describe(join(root.path, entry))
            if any(map(Name.parse, inside)):
                found.append(f"{where} holds checkpoints, one level too deep.")
            elif MANIFEST in inside and any(file.endswith(".safetensors") for file in inside):
                found.append(f"{where} looks like a checkpoint that was renamed.")
    return found
