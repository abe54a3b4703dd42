"""The audit's way into a script: this directory goes in front on PYTHONPATH.

Every Python that the command starts runs this file, launchers and loader workers too. So it only
waits for safeckpt to be imported, and then runs the ``sitecustomize`` that it hides.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

#: After each of these modules has run, the function in safeckpt.audit.recording that changes it.
_PATCHES = {
    "safeckpt": ("roots", "divert_reads"),
    "safeckpt.files": ("roots", "divert_saves"),
    "safeckpt.manager": ("recorder", "install"),
}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _PATCHES:
            return None
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many modules
                home, function = _PATCHES[name]
                getattr(importlib.import_module("safeckpt.audit.recording." + home), function)(
                    module
                )

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _run_hidden() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    others = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    directory = os.environ.get("SAFECKPT_AUDIT")
    if directory:
        sys.meta_path.insert(0, _Finder())
        if os.path.isdir(directory):
            open(os.path.join(directory, "reached", str(os.getpid())), "w").close()
    _run_hidden()


if __name__ == "sitecustomize":
    _start()
