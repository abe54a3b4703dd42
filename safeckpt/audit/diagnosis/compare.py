"""Where two runs differ. Pure functions over their recordings."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from safeckpt.audit.records import Batches, Moment, Recording, Value

#: The recording of each rank.
Run: TypeAlias = Mapping[int, Recording]

# Within a step, causes come before their effects.
_ORDER = ("batch", "position", "random", "rate", "step", "setting", "value", "tensor", "end")
ABSENT = Value("", "absent")


class Difference(NamedTuple):
    turn: int  # how many steps had been compared before
    step: int
    rank: int
    kind: str
    name: str
    first: str
    resumed: str

    @property
    def place(self) -> tuple[int, int, int]:
        return self.turn, _ORDER.index(self.kind) if self.kind in _ORDER else 0, self.rank


def moments(recording: Recording, event: str) -> dict[tuple[str, int], Moment]:
    """By manager and count, in their order. A manager that only keeps the best is left out."""
    counts: dict[int, int] = {}
    found = {}
    for moment in recording.moments:
        tally = recording.status.managers[moment.manager]
        leads = moment.manager == recording.status.lead
        if moment.event == event and (leads or tally.steps or tally.asked_to_restore):
            count = counts[moment.manager] = counts.get(moment.manager, -1) + 1
            found[tally.scratch, count] = moment
    return found


def pairs(a: Run, b: Run) -> Iterator[tuple[int, int, Moment, Moment]]:
    """The rank, the turn and the two sides of each step that both runs have made."""
    for rank, recording in a.items():
        others = moments(b[rank], "step")
        for key, moment in moments(recording, "step").items():
            if key in others:
                yield rank, key[1], moment, others[key]


def differences(a: Run, b: Run, ignored: Collection[str] = (), since: int = 0) -> list[Difference]:
    """Where each batch or registered value first differs from a turn on, the earliest first."""
    found: dict[tuple[int, str, str], Difference] = {}
    for rank, turn, one, other in pairs(a, b):
        for kind, name, x, y in (*_batches(one, other, turn), *_values(one, other)):
            if name not in ignored and turn >= since:
                difference = Difference(turn, one.step, rank, kind, name, x, y)
                found.setdefault((rank, kind, name), difference)
    return sorted([*found.values(), *_ends(a, b)], key=lambda each: each.place)


def _batches(one: Moment, other: Moment, turn: int) -> Iterator[tuple[str, str, str, str]]:
    for name, batches in (one.batches | other.batches).items():
        x, y = (side.batches.get(name, Batches([])).digests for side in (one, other))
        if not turn:  # a resume has also made the script's peeks, on its way into the loop
            count = min(len(x), len(y))
            x, y = x[len(x) - count :], y[len(y) - count :]
        if x != y:
            kind = "batch" if batches.registered else "foreign batch"
            yield kind, name, " ".join(x[-3:]) or ABSENT.text, " ".join(y[-3:]) or ABSENT.text


def _values(one: Moment, other: Moment) -> Iterator[tuple[str, str, str, str]]:
    for name, value in (one.state | other.state).items():
        x, y = (side.state.get(name, ABSENT).text for side in (one, other))
        if x != y:
            yield value.kind, name, x, y


def _ends(a: Run, b: Run) -> Iterator[Difference]:
    for rank, recording in a.items():
        lead = recording.status.managers[recording.status.lead or 0].scratch
        x, y = (
            [moment.step for key, moment in moments(side, "step").items() if key[0] == lead]
            for side in (recording, b[rank])
        )
        if len(x) != len(y):
            turn = min(len(x), len(y))
            step = x[turn] if turn < len(x) else y[turn]
            texts = ("goes on", "has ended") if turn < len(x) else ("has ended", "goes on")
            yield Difference(turn, step, rank, "end", "training", *texts)


def not_restored(first: Run, resume: Run) -> list[str]:
    """The registered values that ``restore()`` did not bring back as they were saved."""
    names = []
    for rank, recording in first.items():
        restored = moments(resume[rank], "restored")
        for key, saved in moments(recording, "saved").items():
            if key in restored:
                names += [name for _, name, _, _ in _values(saved, restored[key])]
    return list(dict.fromkeys(names))


def reads_ahead(first: Run, resume: Run, name: str, rank: int) -> bool:
    """Whether a resume had to fill a queue: it began at the right batch, and then stayed ahead."""
    steps = [(x, y) for at, _, x, y in pairs(first, resume) if at == rank]
    sides = [[pair[side].batches.get(name, Batches([])) for pair in steps] for side in (0, 1)]
    if any(batches.threaded for side in sides for batches in side):
        return True
    if not steps:
        return False
    due = [digest for batches in sides[0] for digest in batches.digests]
    taken, usual = sides[1][0].digests, len(sides[0][0].digests)
    runs_on = (taken[start:] for start in range(len(taken) - usual))
    return bool(due) and any(each[: len(due)] == due[: len(each)] for each in runs_on)
