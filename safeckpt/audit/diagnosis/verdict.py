"""From recordings to a verdict. It asks for a further resume only when that can tell more.

Only batches, random streams and registered state decide. Other variables are suspects.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

from safeckpt.audit.diagnosis import compare
from safeckpt.audit.diagnosis.compare import Difference, Run
from safeckpt.audit.diagnosis.strays import HEAVY, Stray, idle_schedulers, strays

#: Makes one more resume. Its argument asks for the first run's order of sets.
Resume = Callable[[bool], Run]
#: Makes a resume that, after its first step, gets the first run's state and these variables.
PutBack = Callable[[list[str]], Run | None]

_STEERING = ("scheduler", "optimizer", "scaler")


@dataclass
class Verdict:
    saved_at: int
    last_step: int
    ranks: int
    difference: Difference | None = None
    cause: str | None = None
    #: The names that the cause is about, each with its kind.
    suspects: dict[str, str] = field(default_factory=dict)
    #: What is worth knowing and decides nothing: names, by the kind of note.
    notes: dict[str, list[str]] = field(default_factory=dict)
    #: The kinds of save that were resumed from. A difference follows the last.
    saves: list[str] = field(default_factory=list)
    #: Whether a scheduler or the like has started over, and may yet have its effect.
    is_pending: bool = False


def diagnose(first: Run, resume: Resume, put_back: PutBack, *, hashes_vary: bool = True) -> Verdict:
    lead = first[min(first)]
    saved_at = lead.status.saved_at or 0
    steps = [each.step for each in lead.moments if each.manager == lead.status.lead]
    verdict = Verdict(saved_at, steps[-1] if steps else saved_at, len(first))
    plain = resume(False)
    if _decisive(first, plain, set()) or any(s.starts_over for s in strays(first, plain, plain)):
        _explain(verdict, first, plain, resume, put_back, hashes_vary)
    if verdict.difference is None:
        verdict.notes["scheduler"] = idle_schedulers(first)
        resuming = [each.root for each in lead.status.managers if each.asked_to_restore]
        verdict.notes["managers"] = resuming if len(resuming) > 1 else []
    roots = {tally.root for each in first.values() for tally in each.status.managers}
    restored = [t.root for each in plain.values() for t in each.status.managers if t.restored]
    verdict.notes["root"] = sorted(set(restored) - roots)
    verdict.notes = {kind: names for kind, names in verdict.notes.items() if names}
    return verdict


def _decisive(a: Run, b: Run, clocks: set[str], since: int = 0) -> Difference | None:
    """The first difference, if anything registered differs. A stray loader may only validate."""
    found = compare.differences(a, b, clocks, since)
    own = next((each for each in found if each.kind != "foreign batch"), None)
    if own is None or own.kind in ("batch", "position"):
        return own
    return next((each for each in found if each.turn == own.turn), own)


def _explain(
    verdict: Verdict, first: Run, plain: Run, resume: Resume, put_back: PutBack, hashes_vary: bool
) -> None:
    alike = resume(True)
    clocks = _clocks(first, plain, alike)
    loose = strays(first, alike, plain)
    if found := _decisive(first, alike, clocks):
        cause, suspects = _plain_cause(found, first, alike, clocks) or ("", {})
        if not cause and (culprit := _culprit(first, found, loose, clocks, put_back)):
            is_drawn = culprit.kind in ("tensor", "module") and _is_built_otherwise(culprit)
            cause, suspects = "unseeded" if is_drawn else "unregistered", _named([culprit])
        if not cause:
            cause, suspects = _likely_cause(found, alike, plain, loose, clocks)
        if cause == "nondeterministic" and hashes_vary:  # or two faults: a set, and lost state
            twin = resume(True)
            cause, suspects = _likely_cause(found, alike, twin, strays(first, alike, twin), clocks)
    elif found := _decisive(first, plain, clocks):
        cause = "hash-order" if hashes_vary else "nondeterministic"
        built = [each for each in strays(first, plain, alike) if _is_built_otherwise(each)]
        suspects = _named(built) if hashes_vary else {}
    else:
        verdict.notes["clock"] = sorted(clocks)
        lost = (each for each in loose if each.starts_over)  # counts are mostly only printed
        verdict.notes["restarts"] = list(_named(sorted(lost, key=lambda s: s.kind == "count")))
        verdict.is_pending = any(s.starts_over and s.kind in _STEERING for s in loose)
        return
    verdict.difference, verdict.cause, verdict.suspects = found, cause, suspects


def _clocks(first: Run, plain: Run, alike: Run) -> set[str]:
    """The user's plain values that differ in all three runs, as a time does."""
    sides = (first, plain), (first, alike), (plain, alike)
    names = [{d.name for d in compare.differences(*pair) if d.kind == "value"} for pair in sides]
    return set.intersection(*names)


def _plain_cause(
    found: Difference, first: Run, resume: Run, clocks: set[str]
) -> tuple[str, dict[str, str]] | None:
    """One that the recordings show by themselves."""
    is_data = found.kind in ("batch", "position")
    if is_data and compare.reads_ahead(first, resume, found.name, found.rank):
        return "read-ahead", {found.name: "loader"}
    if names := [name for name in compare.not_restored(first, resume) if name not in clocks]:
        return "not-restored", dict.fromkeys(names, "value")
    if found.kind == "foreign batch":
        return "unregistered", {found.name: "loader"}
    if is_data and any(
        d.kind == "position" and d.turn <= found.turn for d in compare.differences(first, resume)
    ):
        return "loop", {found.name: "loader"}
    return ("length", {}) if found.kind == "end" else None


def _culprit(
    first: Run, found: Difference, loose: list[Stray], clocks: set[str], put_back: PutBack
) -> Stray | None:
    """The variable without which a resume is not exact, if putting them all back makes it so."""
    names = list(_named([each for each in loose if not each.difference.turn]))
    if not names or found.kind == "batch":  # what shapes a dataset may be in its workers
        return None

    def is_exact(count: int) -> bool:
        run = put_back(names[:count])
        has_gone_on = run and any(turn for _, turn, _, _ in compare.pairs(first, run))
        return bool(run and has_gone_on and not _decisive(first, run, clocks, since=1))

    if not is_exact(len(names)):
        return None
    needed = bisect.bisect_left(range(len(names)), True, key=is_exact)
    return next(s for s in loose if s.difference.name == names[needed - 1]) if needed else None


def _likely_cause(
    found: Difference, resume: Run, twin: Run, loose: list[Stray], clocks: set[str]
) -> tuple[str, dict[str, str]]:
    """No variable is proven, so these suspects are only worth a look."""
    unsteady = _decisive(resume, twin, clocks)
    early = [each for each in loose if each.difference.turn <= found.turn]
    lost = [s for s in early if s.starts_over and s.kind in (*HEAVY, "generator", "count")]
    if unsteady is None or unsteady.place > found.place:
        return "random" if found.kind == "random" else "missing-state", _named(lost)
    if found.kind in ("batch", "position"):
        return "data", _named([each for each in early if _is_built_otherwise(each)])
    return "nondeterministic", _named([each for each in lost if each.kind != "count"])


def _is_built_otherwise(stray: Stray) -> bool:
    return stray.kind in ("data", "tensor", "module") and not stray.moves and not stray.repeats


def _named(found: list[Stray]) -> dict[str, str]:
    return {each.difference.name: each.kind for each in found}
