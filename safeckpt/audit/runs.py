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
from functools import partial
from pathlib import Path

from filelock import FileLock

from safeckpt.audit.diagnosis.compare import Run
from safeckpt.audit.diagnosis.verdict import Verdict, diagnose
from safeckpt.audit.processes.launch import CannotAudit as CannotAudit
from safeckpt.audit.processes.launch import check_command, launch
from safeckpt.audit.processes.tail import tail
from safeckpt.audit.records import Folder, Plan, Recording, Site, copy_root
from safeckpt.storage.root import Name

_FURTHER = 10  # times as many steps, for a schedule that has had no effect yet
_PATIENCE = 3  # times as many steps, for a save by the clock to come again


def audit(
    command: Sequence[str], at: int | None, steps: int | None, say: Callable[[str], None]
) -> Verdict:
    check_command(command)
    with _ending_cleanly(), tempfile.TemporaryDirectory(prefix="safeckpt-audit-") as scratch:
        runs = _Runs(command, Path(scratch), say)
        with FileLock(runs.folder.lock):
            return _each_save(runs, at, steps)


def _each_save(runs: "_Runs", at: int | None, steps: int | None) -> Verdict:
    """The audit's own checkpoint, then each kind of the script's, then the one at its end."""
    first = runs.first(at, steps)
    status, ended = first[min(first)].status, runs.as_it_ended(first)
    verdict = runs.diagnose(first)
    if verdict.is_pending and steps is None and status.closer is not None:
        return _each_save(runs, verdict.saved_at, _FURTHER * (verdict.last_step - verdict.saved_at))
    verdict.saves = [_named(status.site)]

    def others() -> Iterator[tuple[str, Run]]:
        for site in (each for each in status.sites if each != status.site):
            if run := runs.first_at(site, _PATIENCE * verdict.last_step, steps):
                yield _named(run[min(run)].status.site), run
            else:
                verdict.notes.setdefault("missed", []).append(_named(site))
        if ended:
            runs.keep_the_end()
            yield "the save at the end", ended

    for name, run in () if verdict.difference else others():
        verdict.saves.append(name)
        if (other := runs.diagnose(run)).difference:
            other.saves = verdict.saves
            site = run[min(run)].status.site
            is_own = run is not ended and site and not site.is_scheduled
            if is_own and other.cause != "unregistered":  # as step()'s has shown
                other.cause, other.suspects = "early-save", {name: "save"}
            return other
    if status.closer is not None and not verdict.difference:
        verdict.notes["later"] = [str(verdict.last_step)]
    return verdict


def _named(site: Site | None) -> str:
    if site and site.is_scheduled:
        return f"the scheduled save in step {site.step}"
    return f"save() at {os.path.basename(site.line)} in step {site.step}" if site else "step()"


class _Runs:
    def __init__(self, command: Sequence[str], scratch: Path, say: Callable[[str], None]) -> None:
        self._command, self._say = command, say
        self._folders = (Folder(scratch / f"run-{number}") for number in itertools.count())
        self.folder = next(self._folders)
        # Each run has another order of sets, as it would anyway. Knowing it lets one be repeated.
        chosen = os.environ.get("PYTHONHASHSEED", "")
        self.vary = not chosen.isdecimal()
        self._hash_seed = _new_hash_seed() if self.vary else chosen
        self._resumes, self._end = 0, scratch / "end"

    def diagnose(self, first: Run) -> Verdict:
        self._resumes, calls = 0, set()

        def resume(alike: bool) -> Run:
            run = self._resume(first, alike)
            calls.add(tuple(each.step for each in run[min(run)].moments))
            return run

        verdict = diagnose(first, resume, partial(self._put_back, first), hashes_vary=self.vary)
        if len(calls) > 1 and not any(each.steps for each in first[min(first)].status.managers):
            raise self._failure(
                "The script never calls step(), and saves at other steps in each run, as by the "
                "clock. That leaves nothing to compare. Call ckpt.step() after each step."
            )
        return verdict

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
            return self.first(middle, steps)
        raise self._failure(
            f"The script ended at step {calls[-1]}, so no step came after a checkpoint at step "
            f"{at}. Pass --at {max(middle, 1)}, or let it train for longer."
        )

    def first_at(self, site: Site, until: int, steps: int | None) -> Run | None:
        self._say(f"running the script again, up to {_named(site)}")
        plan = Plan(at=until, steps=steps, site=site)
        run = self._run("The script", plan, self._hash_seed)
        return run if run and all(each.status.lead is not None for each in run.values()) else None

    def as_it_ended(self, first: Run) -> Run | None:
        """A run that takes no step, if the script has ended by itself with its last step saved."""
        lead = first[min(first)]
        index, last = lead.status.lead, [m for m in lead.moments if m.manager == lead.status.lead]
        tally = lead.status.managers[index or 0]
        names = map(Name.parse, (path.name for path in (self._end / tally.scratch).glob("*")))
        latest = max(filter(None, names), default=None)
        if latest is None or (tally.steps and latest.step != last[-1].step):
            return None
        statuses = {rank: each.status.model_copy(deep=True) for rank, each in first.items()}
        for status in statuses.values():
            status.saved_at = latest.step
            for each in status.managers:
                each.compared = 0
        return {rank: Recording(status) for rank, status in statuses.items()}

    def keep_the_end(self) -> None:
        copy_root(self._end, self.folder.kept)

    def _put_back(self, first: Run, names: list[str]) -> Run | None:
        with contextlib.suppress(CannotAudit):  # the script need not stand that
            return self._resume(first, True, names)
        return None

    def _resume(self, first: Run, alike: bool, put_back: list[str] | None = None) -> Run:
        plan = Plan(first={rank: each.status for rank, each in first.items()}, put_back=put_back)
        step, self._resumes = plan.first[min(first)].saved_at, self._resumes + 1
        how = " again" * (self._resumes > 1)
        how += "" if put_back is None else f", with {len(put_back)} of its variables put back"
        self._say(f"resuming from step {step}{how}")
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
        for path in () if plan.first else (folder.kept, folder.next, folder.values):
            shutil.rmtree(path, ignore_errors=True)
        status = launch(self._command, folder, plan, hash_seed, self._say)
        if status == 0 and not (plan.first or plan.site):
            copy_root(folder.roots, self._end)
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
