"""Which of the script's unregistered variables a resume loses. Pure functions over recordings."""

from collections import defaultdict
from dataclasses import dataclass

from safeckpt.audit.diagnosis.compare import Difference, Run, moments, pairs
from safeckpt.audit.records import Live

#: Those that training is made of, the likeliest to be forgotten first.
_HEAVY = ("scheduler", "optimizer", "scaler", "module", "weights")
_ORDER = (*_HEAVY, "generator", "count", "tensor", "number", "data")
_ROLES = ("kept", "passing", "aside")


@dataclass(frozen=True)
class Stray:
    """A variable that is not registered, and that differs between the first run and a resume."""

    difference: Difference
    role: str
    moves: bool  # within a run, which the step that a run started at does not
    lasts: bool  # to the last step compared, which a sum over one epoch does not
    repeats: bool  # in two resumes, which a clock does not

    @property
    def kind(self) -> str:
        return self.difference.kind

    @property
    def is_lost(self) -> bool:
        """Whether it is a fault even if nothing registered depends on it."""
        if self.role == "aside" or not self.lasts:
            return False
        if self.role == "passing" and self.kind == "weights":  # a batch may have such a shape
            return False
        if self.kind in _HEAVY:  # a copy of weights that were drawn unseeded does not repeat
            return self.moves or self.repeats
        is_state = self.kind in ("count", "tensor") and self.role == "kept"
        return is_state and self.moves and self.repeats

    @property
    def is_notable(self) -> bool:
        """Whether it starts over, and may or may not be only for a log."""
        return self.role != "aside" and self.moves and (self.repeats or self.kind == "generator")


def strays(first: Run, resume: Run, twin: Run) -> list[Stray]:
    """The likeliest causes first. ``twin`` is a second resume."""
    sides: dict[tuple[int, str], list[tuple[int, int, Live, Live]]] = defaultdict(list)
    for rank, turn, one, other in pairs(first, resume):
        for name in one.live.keys() & other.live.keys():
            sides[rank, name].append((turn, one.step, one.live[name], other.live[name]))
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
                x.role,
                moves=len(before) > 1 or len({each[3].text for each in steps}) > 1,
                lasts=differing[-1] is steps[-1],
                repeats=(rank, name) not in unsteady,
            )
            found.append(stray)
    return sorted(found, key=_likelihood)


def _likelihood(stray: Stray) -> tuple[object, ...]:
    where = stray.difference
    role, kind = _ROLES.index(stray.role), _ORDER.index(stray.kind)
    return not stray.is_lost, role, kind, where.turn, where.rank, where.name


def idle_schedulers(first: Run) -> list[str]:
    """The schedulers that are not registered, whether or not they have moved."""
    saved = [each for recording in first.values() for each in moments(recording, "saved").values()]
    names = {name for each in saved for name, live in each.live.items() if live.kind == "scheduler"}
    return sorted(names)
