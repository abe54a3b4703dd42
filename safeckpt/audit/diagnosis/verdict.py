"""From recordings to a verdict. It asks for a further resume only when that can tell more."""

from collections.abc import Callable
from dataclasses import dataclass, field

from safeckpt.audit.diagnosis import compare
from safeckpt.audit.diagnosis.compare import Difference, Run
from safeckpt.audit.diagnosis.strays import Stray, idle_schedulers, strays

#: Makes one more resume. Its argument asks for the first run's order of sets.
Resume = Callable[[bool], Run]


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


def diagnose(first: Run, resume: Resume, *, hashes_vary: bool = True) -> Verdict:
    lead = first[min(first)]
    last_step = [each.step for each in lead.moments if each.manager == lead.status.lead][-1]
    verdict = Verdict(lead.status.saved_at or 0, last_step, len(first))
    plain = resume(False)
    loose = strays(first, plain, plain)
    if _decisive(first, plain, set()) or any(each.is_lost or each.is_notable for each in loose):
        _explain(verdict, first, plain, resume, hashes_vary)
    if verdict.difference is None:
        verdict.notes["scheduler"] = idle_schedulers(first)
    roots = {tally.root for each in first.values() for tally in each.status.managers}
    restored = [t.root for each in plain.values() for t in each.status.managers if t.restored]
    verdict.notes["root"] = sorted(set(restored) - roots)
    verdict.notes = {kind: names for kind, names in verdict.notes.items() if names}
    return verdict


def _decisive(a: Run, b: Run, clocks: set[str]) -> Difference | None:
    """The first difference, if anything registered differs. A stray loader may only validate."""
    found = compare.differences(a, b, clocks)
    own = next((each for each in found if each.kind != "foreign batch"), None)
    if own is None or own.kind in ("batch", "position"):
        return own
    return next((each for each in found if each.turn == own.turn), own)


def _explain(verdict: Verdict, first: Run, plain: Run, resume: Resume, hashes_vary: bool) -> None:
    alike = resume(True)
    clocks = _clocks(first, plain, alike)
    found, twin = _decisive(first, alike, clocks), plain
    loose = strays(first, alike, twin)
    if found is not None:
        cause, suspects = _cause(found, first, alike, twin, loose, clocks)
        if cause == "nondeterministic" and hashes_vary:  # or two faults: a set, and lost state
            twin = resume(True)
            loose = strays(first, alike, twin)
            cause, suspects = _cause(found, first, alike, twin, loose, clocks)
    elif (found := _decisive(first, plain, clocks)) is not None:
        cause = "hash-order" if hashes_vary else "nondeterministic"
        built = [each for each in strays(first, plain, alike) if _is_built_otherwise(each)]
        suspects = _named(built) if hashes_vary else {}
    elif lost := [each for each in loose if each.is_lost]:
        found, cause, suspects = lost[0].difference, "unregistered", _named(lost)
    else:
        verdict.notes["clock"] = sorted(clocks)
        verdict.notes["restarts"] = list(_named([each for each in loose if each.is_notable]))
        return
    verdict.difference, verdict.cause, verdict.suspects = found, cause, suspects
    others = _named([each for each in loose if each.is_lost and each.difference.turn <= found.turn])
    verdict.notes["lost"] = [name for name in others if name not in suspects]


def _clocks(first: Run, plain: Run, alike: Run) -> set[str]:
    """The user's plain values that differ in all three runs, as a time does."""
    sides = (first, plain), (first, alike), (plain, alike)
    names = [{d.name for d in compare.differences(*pair) if d.kind == "value"} for pair in sides]
    return set.intersection(*names)


def _cause(
    found: Difference, first: Run, resume: Run, twin: Run, loose: list[Stray], clocks: set[str]
) -> tuple[str, dict[str, str]]:
    unsteady = _decisive(resume, twin, clocks)
    repeats = unsteady is None or unsteady.place > found.place
    early = [each for each in loose if each.difference.turn <= found.turn]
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
    if not repeats:
        # An unseeded generator is missing state, though two resumes differ.
        drawn = [each for each in early if _is_drawn_from(each) and not each.repeats]
        if drawn and not is_data:
            return "unregistered", _named(drawn)
        built = [each for each in early if _is_built_otherwise(each)]
        if is_data:
            return "data", _named(built)
        arrays = [each for each in built if each.kind != "data"]
        if arrays:
            return "unseeded", _named(arrays)
        # A second network that is trained and not registered starts from other weights each time.
        modules = [each for each in early if each.kind == "module" and each.is_lost]
        return "nondeterministic", _named(modules)
    if suspects := [each for each in early if each.is_lost or _is_drawn_from(each)]:
        return "unregistered", _named(suspects)
    if found.kind == "end":
        return "length", {}
    cause = "random" if found.kind == "random" else "missing-state"
    return cause, _named([each for each in early if _may_matter(each)])


def _is_drawn_from(stray: Stray) -> bool:
    return stray.kind == "generator" and stray.moves


def _is_built_otherwise(stray: Stray) -> bool:
    is_bulk = stray.kind in ("data", "tensor", "weights", "module")
    return is_bulk and stray.role != "passing" and not stray.moves and not stray.repeats


def _may_matter(stray: Stray) -> bool:
    """The loop's own floats and tensors, such as the loss, differ as an effect."""
    is_effect = stray.role == "passing" and stray.kind != "count"
    return stray.moves and stray.repeats and not is_effect


def _named(found: list[Stray]) -> dict[str, str]:
    return {each.difference.name: each.kind for each in found}
