"""Records of where a loader stands, and the one function that says where a save resumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple


class Pass(NamedTuple):
    """One iteration over the data, as of one of its batches."""

    epoch: int
    turn: int  # how many passes came before it in its epoch
    position: int = 0
    cursor: dict[str, Any] | None = None  # how far its reader got
    changes: dict[str, Any] | None = None  # of the sampler and the dataset as it began
    is_ahead: bool = False  # a wrapper had begun it at the save, and the loop had not come to it

    @property
    def key(self) -> tuple[int, int]:
        return self.epoch, self.turn


class EpochStart(NamedTuple):
    """An epoch of ``epochs()`` that has begun."""

    epoch: int
    mark: Any = None  # the host's record of how it began
    turns: int = 0  # passes begun
    peeks: int = 0  # how many of the first were read above the inner loop, and not trained on
    changes: dict[str, Any] | None = None  # as the first of those began


class ResumePoint(NamedTuple):
    next_epoch: int = 0  # of the next pass that does not continue one
    passes: tuple[Pass, ...] = ()  # restored: to be continued, oldest first
    start: EpochStart | None = None
    cap: int | None = None  # the position at which the loop last left a pass, and went on
    marked: int = 0  # `next_epoch` when an epoch of any loader of the set last began

    @property
    def epoch(self) -> int:
        return (self.start or self.passes[-1]).epoch if self.passes else self.next_epoch

    @property
    def position(self) -> int:
        return self.passes[-1].position if self.passes else 0


class Status(Enum):
    OPEN = auto()
    IDLE = auto()  # its iterator has outlived its epoch, and its next batch opens it again
    REPLACED = auto()  # by a restore: its iterator asks for another pass
    LEFT = auto()  # its iterator was freed, as by a break, and the loop has done nothing since
    DONE = auto()


@dataclass(eq=False)
class Visit:
    """An iterator's pass."""

    counted: Pass  # as of the last batch that the loop got
    status: Status = Status.OPEN
    began: int = 0  # the set's clock then
    has_advanced: bool = False
    has_ended: bool = False
    restores: int = 0  # how often `counted` was replaced
    unused: Pass | None = None  # before the last batch, if that came right after a step


def resume_point(known: ResumePoint, visits: Sequence[Visit], *, stopping: bool) -> ResumePoint:
    """``known`` has what no iterator holds. With ``stopping``, training is over."""
    passes = [*known.passes, *(v.counted for v in visits if v.status is Status.OPEN)]
    left, cap = last_left(visits), known.cap
    if left and stopping and not known.passes:
        # A loop that left the pass before at this very position caps every pass there.
        is_capped = left.counted.position == cap
        is_peek = passes and left.counted.position <= 1
        if not is_capped and not is_peek:
            passes.append(left.unused or left.counted)
            # With those that a prefetcher had begun after it.
            later = [v.counted for v in visits if v.status is Status.LEFT]
            passes += [one for one in later if one.key > left.counted.key and not one.position]
    if left and not passes:
        cap = left.counted.position
    passes.sort(key=lambda one: one.key)
    start = known.start if passes else None
    return ResumePoint(known.next_epoch, tuple(passes), start, cap, known.marked)


def last_left(visits: Sequence[Visit]) -> Visit | None:
    """Of iterators that were freed together, the loop's is the newest that was more than a peek."""
    left = [visit for visit in visits if visit.status is Status.LEFT]
    return max(left, key=lambda v: (min(v.counted.position, 2), v.counted.key)) if left else None
