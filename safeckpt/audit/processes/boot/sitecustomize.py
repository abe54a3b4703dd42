"""The audit's way into a script: this directory goes in front on PYTHONPATH.

Every Python that the command starts runs this file, launchers and loader workers too. So it only
waits for safeckpt and torch to be imported, and then runs the ``sitecustomize`` that it hides.
That safeckpt may be any, so all that stops the script is in here, on the standard library alone.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

_DIRECTORY = os.environ.get("SAFECKPT_AUDIT", "")
_SECONDS_TO_BE_ENDED = 30
_STEPS_WITHOUT_A_MANAGER = 100


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in ("safeckpt", "torch"):
            return None
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many modules
                _watch() if name == "safeckpt" else _count_steps(module)

        spec.loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec


def _watch() -> None:
    if not os.path.isdir(_DIRECTORY):
        sys.stderr.write(
            f"safeckpt audit started this process, but its directory {_DIRECTORY} is not here. "
            "On several machines, set TMPDIR to a directory that they share.\n"
        )
        os._exit(1)
    try:
        from safeckpt.audit.recording.observer import install

        install(_DIRECTORY, _refuse)
    except Exception as error:
        _refuse(f"{type(error).__name__}: {error}")


def _count_steps(torch: Any) -> None:
    steps = itertools.count(1)

    def stepped(*_: object) -> None:
        if torch.compiler.is_compiling() or next(steps) != _STEPS_WITHOUT_A_MANAGER:
            return
        if not any(name.endswith(".status") for name in os.listdir(_DIRECTORY)):
            _halt(
                f"The script was stopped, since it took {_STEPS_WITHOUT_A_MANAGER} optimizer steps "
                "and has built no CheckpointManager. The audit needs a script that trains with one."
            )

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)


def _refuse(why: str) -> NoReturn:
    package = os.path.dirname(sys.modules["safeckpt"].__file__ or "")
    _halt(
        "The script was stopped, since it would use the real root: the audit cannot watch its "
        f"safeckpt, {package} ({why}). Run the audit with the script's own: "
        f"{sys.executable} -m safeckpt audit"
    )


def _halt(reason: str) -> NoReturn:
    """No exception, which the script could catch. Waiting keeps a shell from its next command."""
    try:
        staged = os.path.join(_DIRECTORY, f"{os.getpid()}.refused")
        with open(staged, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(reason)
        os.replace(staged, os.path.join(_DIRECTORY, "refused"))
        time.sleep(_SECONDS_TO_BE_ENDED)
    finally:
        os._exit(1)


def _run_hidden() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    others = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    if os.path.isdir(_DIRECTORY):
        open(os.path.join(_DIRECTORY, "reached", str(os.getpid())), "w").close()
    if _DIRECTORY and "safeckpt" in sys.modules:  # a .pth file has imported it
        _watch()
    if _DIRECTORY:
        sys.meta_path.insert(0, _Finder())
    _run_hidden()


if __name__ == "sitecustomize":
    _start()
