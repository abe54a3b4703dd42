"""One run of the command, from its start until none of its processes is left."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from safeckpt.audit.processes.family import Family
from safeckpt.audit.records import Folder, Plan
from safeckpt.hooks import AUDIT_VARIABLE

_BOOT = Path(__file__).with_name("boot")
_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 60  # for a first step, before a hint; and for other ranks, once one has stopped
_GRACE_SECONDS = 5
_NO_WAY_IN = (
    "The audit gets into the script through PYTHONPATH. Leave out Python's -I, -E and -S, and let "
    'a wrapper add to the variable, as in PYTHONPATH="$PYTHONPATH:src", rather than replace it.'
)


class CannotAudit(Exception):
    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise CannotAudit("No command was given. Try: safeckpt audit -- python train.py")
    if Path(command[0]).name.startswith("python"):
        for before, word in itertools.pairwise(command):
            if re.fullmatch(r"-[bBdOPqsuv]*[IES].*", word):
                raise CannotAudit(f"With {word}, the script would use its real root. {_NO_WAY_IN}")
            if word in ("-c", "-m") or not (word.startswith("-") or before in ("-W", "-X")):
                break


def launch(
    command: Sequence[str], folder: Folder, plan: Plan, hash_seed: str, say: Callable[[str], None]
) -> int | None:
    """The command's exit status, or None if it was stopped because it had done enough."""
    folder.reached.mkdir(parents=True)
    folder.plan.write_text(plan.model_dump_json(), "utf-8")
    path = os.pathsep.join(filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "PYTHONHASHSEED": hash_seed, "PYTHONUNBUFFERED": "1"}
    with open(folder.output, "wb") as output:
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, **settings, AUDIT_VARIABLE: str(folder.path)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            hint = f" Try: python {command[0]}" if command[0].endswith(".py") else ""
            raise CannotAudit(f"{command[0]} cannot be run: {error.strerror}.{hint}") from None
    family = Family(process.pid)
    try:
        return _follow(process, family, folder, plan, say)
    finally:
        _end(process, family)


def _follow(
    process: "subprocess.Popen[bytes]",
    family: Family,
    folder: Folder,
    plan: Plan,
    say: Callable[[str], None],
) -> int | None:
    hint_at: float | None = time.monotonic() + _PATIENCE_SECONDS
    give_up_at: float | None = None
    while True:
        status, statuses = process.poll(), list(folder.statuses().values())
        if folder.refused.exists():
            raise CannotAudit(folder.refused.read_text("utf-8"))
        stopped = {each.rank for each in statuses if each.closer is not None}
        training = {each.rank for each in statuses if each.is_training} | set(plan.first)
        if stopped:
            give_up_at = give_up_at or time.monotonic() + _PATIENCE_SECONDS
            if training <= stopped or time.monotonic() > give_up_at:
                return None
        if status is not None:
            return status
        if statuses:
            family.members()
        elif any(not (folder.reached / str(pid)).exists() for pid in family.importing_torch()):
            raise CannotAudit(
                "The command started a Python that would use the real root, and was stopped while "
                f"it imported torch. {_NO_WAY_IN}"
            )
        if hint_at and time.monotonic() > hint_at:
            hint_at = None
            if not any(each.is_training for each in statuses):
                say("still waiting for a CheckpointManager's first step() or save()")
        time.sleep(_POLL_SECONDS)


def _end(process: "subprocess.Popen[bytes]", family: Family) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        process.wait()
        return

    def signal_all(number: int) -> None:
        # The group first and at once, so that a shell wrapper starts no next command.
        members = family.members()
        with contextlib.suppress(OSError):
            os.killpg(process.pid, number)
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.send_signal(number)

    def wait() -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while (process.poll() is None or family.members()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)

    try:
        signal_all(signal.SIGTERM)
        wait()
    finally:  # a second Ctrl-C only cuts the wait short
        signal_all(signal.SIGKILL)
        wait()
