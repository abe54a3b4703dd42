"""Which of the script's unregistered variables a resume loses. Pure functions over recordings."""

from collections import defaultdict
from dataclasses import dataclass

from safeckpt.audit.diagnosis.compare import ABSENT, Difference, Run, moments, pairs
from safeckpt.audit.records import Value

#: Those that training is made of, the likeliest to be forgotten first.
HEAVY = ("scheduler", "optimizer", "scaler", "module")
_ORDER = (*HEAVY, "generator", "count", "tensor", "data", "number")


@dataclass(frozen=True)
class Stray:
    """A variable that is not registered, and that differs between the first run and a resume."""

    difference: Difference
    moves: bool  # within a run, which the step that a run started at does not
    repeats: bool  # in two resumes, which a clock does not

    @property
    def kind(self) -> str:
        return self.difference.kind

    @property
    def starts_over(self) -> bool:
        """What was drawn unseeded does not repeat, and is no clock."""
        if self.kind in HEAVY or self.difference.resumed == ABSENT.text:
            return self.moves or self.repeats
        return self.moves and (self.repeats or self.kind in ("generator", "tensor", "data"))


def strays(first: Run, resume: Run, twin: Run) -> list[Stray]:
    """The likeliest causes first. ``twin`` is a second resume."""
    sides: dict[tuple[int, str], list[tuple[int, int, Value, Value]]] = defaultdict(list)
    made = {(rank, name) for rank, _, _, other in pairs(first, resume) for name in other.live}
    for rank, turn, one, other in pairs(first, resume):
        for name, value in one.live.items():
            is_never_made = (rank, name) not in made and value.kind in (*HEAVY, "data")
            if name in other.live or is_never_made:
                sides[rank, name].append((turn, one.step, value, other.live.get(name, ABSENT)))
    unsteady = {
        (rank, name)
        for rank, _, one, other in pairs(resume, twin)
        for name in one.live.keys() & other.live.keys()
        if one.live[name].text != other.live[name].text
    }
    found = []
    for (rank, name), steps in sides.items():
        if differing := [each for each in steps if each[2].text != each[3].text]:
            turn, step, x, y = differing[0]
            saved = [each.live.get(name) for each in moments(first[rank], "saved").values()]
            before = {live.text for live in (*saved, *(each[2] for each in steps)) if live}
            stray = Stray(
                Difference(turn, step, rank, x.kind, name, x.text, y.text),
                moves=len(before) > 1 or len({each[3].text for each in steps}) > 1,
                repeats=(rank, name) not in unsteady,
            )
            found.append(stray)
    return sorted(found, key=_likelihood)


def _likelihood(stray: Stray) -> tuple[object, ...]:
    where = stray.difference
    return not stray.starts_over, _ORDER.index(stray.kind), where.turn, where.rank, where.name


def idle_schedulers(first: Run) -> list[str]:
    """The schedulers that are not registered, whether or not they have moved."""
    saved = [each for recording in first.values() for each in moments(recording, "saved").values()]
    names = {name for each in saved for name, live in each.live.items() if live.kind == "scheduler"}
    return sorted(names)
