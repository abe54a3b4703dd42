"""The runs that make up an audit, and why one of them may be of no use."""

import contextlib
import itertools
import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from safeckpt.audit.diagnosis.compare import Run
from safeckpt.audit.diagnosis.verdict import Verdict, diagnose
from safeckpt.audit.processes.launch import CannotAudit as CannotAudit
from safeckpt.audit.processes.launch import check_command, launch
from safeckpt.audit.processes.tail import tail
from safeckpt.audit.records import Folder, Plan, Recording, copy_root


def audit(
    command: Sequence[str], at: int | None, steps: int | None, say: Callable[[str], None]
) -> Verdict:
    check_command(command)
    with _ending_cleanly(), tempfile.TemporaryDirectory(prefix="safeckpt-audit-") as scratch:
        runs = _Runs(command, Path(scratch), say)
        with FileLock(runs.folder.lock):
            first = runs.first(at, steps)
            return diagnose(first, lambda alike: runs.resume(first, alike), hashes_vary=runs.vary)


class _Runs:
    def __init__(self, command: Sequence[str], scratch: Path, say: Callable[[str], None]) -> None:
        self._command, self._say = command, say
        self._folders = (Folder(scratch / f"run-{number}") for number in itertools.count())
        self.folder = next(self._folders)
        # Each run has another order of sets, as it would anyway. Knowing it lets one be repeated.
        chosen = os.environ.get("PYTHONHASHSEED", "")
        self.vary = not chosen.isdecimal()
        self._hash_seed = _new_hash_seed() if self.vary else chosen
        self._resumes = 0

    def first(self, at: int | None, steps: int | None) -> Run:
        self._say("running the script from its start")
        run = self._run("The script", Plan(at=at, steps=steps), self._hash_seed)
        if not run:
            raise self._failure(
                "The command ended before any CheckpointManager called step() or save(). The "
                "audit needs a script that trains with one."
            )
        statuses = [recording.status for recording in run.values()]
        if all(s.lead is not None and s.managers[s.lead].compared for s in statuses):
            return run
        calls = max((tally.calls for each in statuses for tally in each.managers), key=len)
        if len(set(calls)) < 2:
            raise self._failure(
                "The script ended after one step() or save(), which leaves nothing to compare. "
                "Let it train for longer."
            )
        middle = calls[(len(calls) - 1) // 2]
        if at is None:
            self._say(f"it ended at step {calls[-1]}, so the checkpoint moves to step {middle}")
            shutil.rmtree(self.folder.kept, ignore_errors=True)
            return self.first(middle, steps)
        raise self._failure(
            f"The script ended at step {calls[-1]}, so no step came after a checkpoint at step "
            f"{at}. Pass --at {max(middle, 1)}, or let it train for longer."
        )

    def resume(self, first: Run, alike: bool) -> Run:
        plan = Plan(first={rank: recording.status for rank, recording in first.items()})
        step, self._resumes = plan.first[min(first)].saved_at, self._resumes + 1
        self._say(f"resuming from step {step}" + (" again" if self._resumes > 1 else ""))
        seed = _new_hash_seed() if self.vary and not alike else self._hash_seed
        run = self._run("The resume", plan, seed)
        if run.keys() != first.keys():
            raise self._failure(
                f"Ranks {sorted(first)} trained in the first run, and ranks {sorted(run)} in the "
                "resume. Does the script skip its training when its own output files exist?"
            )
        return {rank: run[rank] for rank in first}

    def _run(self, what: str, plan: Plan, hash_seed: str) -> dict[int, Recording]:
        folder = self.folder = next(self._folders)
        if plan.first:
            copy_root(folder.kept, folder.roots)
        status = launch(self._command, folder, plan, hash_seed, self._say)
        shutil.rmtree(folder.roots, ignore_errors=True)
        recordings = folder.recordings()
        if plan.first:
            self._check_restored(recordings, plan, status)
        if status:
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            raise self._failure(f"{what} failed with {how}.")
        training = [each for each in recordings if each.status.is_training]
        run = {each.status.rank: each for each in training}
        if len(run) < len(training):
            raise self._failure(
                "More than one process of the same rank has trained. Audit one script at a time."
            )
        # A resume that takes no step at all is a finding.
        idle = {each.status.rank: each for each in recordings if each.status.rank in plan.first}
        return idle | run

    def _check_restored(self, recordings: list[Recording], plan: Plan, status: int | None) -> None:
        tallies = [tally for each in recordings for tally in each.status.managers]
        restored = {tally.scratch for tally in tallies if tally.restored}
        # A script that failed on its way to restore(), or in it, is explained by its output.
        if not tallies or (status and "ConflictError" not in tail(self.folder.output)):
            return
        for first in plan.first.values():
            for index, tally in enumerate(first.managers):
                needed = index == first.lead or (tally.steps and tally.calls)
                if needed and tally.scratch not in restored:
                    raise self._failure(
                        f"The script does not resume: it never restored from {tally.root}. Call "
                        "restore() before the loop; on a first run it returns None. If an option "
                        "turns resuming on, add that to the command."
                    )

    def _failure(self, reason: str) -> CannotAudit:
        return CannotAudit(reason, tail(self.folder.output))


def _new_hash_seed() -> str:
    return str(1 + secrets.randbelow(2**32 - 1))


@contextlib.contextmanager
def _ending_cleanly() -> Iterator[None]:
    """Turn the signals that would end the audit into an exception, so that it tidies up."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in {"SIGTERM", "SIGHUP"} & set(signal.Signals.__members__):
                if signal.getsignal(number := signal.Signals[name]) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, leave))
        yield
