"""``ckpt_path`` counts only while the root is empty, so the argument can stay in a script."""

import os
from collections.abc import Mapping
from typing import Any

import xxhash

from safeckpt.engine.choice import latest_step
from safeckpt.errors import warn

_BESIDE = "safeckpt_root"
_PLACE = ("root", "mirror", "storage_options", "process_group")


class Takeover:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._place: dict[str, Any] = {key: options.get(key) for key in _PLACE}
        self._root = os.fspath(options["root"])
        self._digest = xxhash.xxh3_64_hexdigest(os.fsencode(self._root))  # a URL may have a secret

    def mark(self, file: dict[str, Any]) -> None:
        """As one of this run's."""
        file[_BESIDE] = self._digest

    def is_wanted(self, path: Any, file: Mapping[str, Any]) -> bool:
        """Whether Lightning is to load the file that it has read. Collective."""
        latest, step = latest_step(**self._place), file.get("global_step", 0)
        if latest is None:
            warn(
                f"{self._root} has no checkpoint, so the run goes on from {path}, at step {step}. "
                "That file has no random state and no place in the data, so this one resume is "
                "not exact. Later ones are, once SafeCheckpoint has saved."
            )
        elif step > latest and file.get(_BESIDE) != self._digest:
            warn(
                f"ckpt_path is at step {step}, ahead of {self._root}, from whose step {latest} the "
                "run resumes. To take it over, give SafeCheckpoint another root."
            )
        return latest is None
