"""Records what a loader's iterators do, and gives each its pass.

Python does not say that a loop was left by ``break``, but it does free the iterator. So a pass is
open while its iterator lives and has not ended.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from safeckpt.data.host import Host
from safeckpt.data.position.points import Pass, ResumePoint, Status, Visit, last_left, resume_point


class Loop(Enum):
    OUTSIDE = auto()  # of this loader's epochs()
    TOP = auto()  # of an epoch, before its first pass
    REPLAY = auto()  # of that top, until the loop comes to the pass that was saved
    INNER = auto()


@dataclass(eq=False)
class LoaderSet:
    """The loaders of one host, which serve one training loop."""

    host: Host
    members: list["Passes"] = field(default_factory=list)
    clock: int = 0  # batches that the loop got
    exhausted: tuple[int, int] | None = None  # the clock when such a pass began and ended
    undo: Callable[[], None] | None = None  # ends the host's replay
    #: Where the other loaders truly are during that replay.
    held: dict["Passes", ResumePoint] = field(default_factory=dict)


class Passes:
    def __init__(self, loaders: LoaderSet, point: ResumePoint) -> None:
        self.loaders, self.loop = loaders, Loop.OUTSIDE
        loaders.members.append(self)
        self.lock = threading.RLock()  # a prefetcher's thread may begin a pass
        self.known = point
        self.visits: list[Visit] = []
        self.pinned: ResumePoint | None = point  # where it was put or stopped, until it moves on
        self.restored: ResumePoint | None = None  # until the loop takes that up
        self.undo_peeks: Callable[[], object] = object  # what they did to a restored sampler
        self.only_peeked = True
        self._steps: int | None = 0  # the host's, at the last batch
        #: The host's steps and the set's clock when a pass last ended, or an epoch began.
        self.idle_since: tuple[int | None, int] = None, 0

    def where(self, *, stopping: bool = False) -> ResumePoint:
        with self.lock:
            fixed = self.loaders.held.get(self) or self.pinned
            return fixed or resume_point(self.known, self.visits, stopping=stopping)

    def having(self, *statuses: Status) -> list[Visit]:
        return [visit for visit in self.visits if visit.status in statuses]

    def jump(self, point: ResumePoint, *, to_iterators: bool = False) -> None:
        """With ``to_iterators``, the point's passes go to live iterators and not to new ones."""
        with self.lock:
            self.loaders.held.pop(self, None)
            self.known = point._replace(start=self.known.start)
            keys, takers = {one.key for one in point.passes}, self.having(Status.OPEN)
            takers += self.having(Status.REPLACED)
            self.visits = takers + self.having(Status.IDLE)
            for visit in self.visits:
                visit.status, visit.restores = Status.REPLACED, visit.restores + 1
            for visit in sorted(takers * to_iterators, key=lambda v: v.counted.key not in keys):
                if one := self._restored_for(visit):
                    self.give(visit, one)
            self.pinned = point

    def next_pass(self, visit: Visit | None) -> Pass:
        """Where every pass is an epoch. ``visit`` is that of an iterator which is not new."""
        loaders = self.loaders
        if not visit and not loaders.undo and any(m.loop is Loop.TOP for m in loaders.members):
            self.known = self.known._replace(passes=())  # the loop makes it anew in each epoch
        if self not in loaders.held and (one := self._restored_for(visit)):
            return one
        if not self.having(Status.OPEN):
            self.settle()
        self.known = self.known._replace(next_epoch=self.known.next_epoch + 1)
        return Pass(self.known.next_epoch - 1, 0)

    def _restored_for(self, visit: Visit | None) -> Pass | None:
        # A pass that later ones overtook belongs to its old iterator, if the script holds that.
        taken = {v.counted.key for v in self.having(Status.REPLACED) if v is not visit}
        newest, key = self.known.next_epoch - 1, visit and visit.counted.key
        free = [one for one in self.known.passes if one.key not in taken or one.epoch == newest]
        return min(free, key=lambda one: one.key != key, default=None)

    def give(self, visit: Visit, one: Pass) -> None:
        self.known = self.known._replace(passes=tuple(p for p in self.known.passes if p is not one))
        visit.counted, visit.unused, visit.began = one, None, self.loaders.clock
        visit.has_advanced = visit.has_ended = False
        self._move_on(visit)

    def advanced(self, visit: Visit, one: Pass) -> None:
        """The loop has got a batch."""
        self.loaders.clock += 1
        visit.has_advanced = True
        steps = self.loaders.host.steps()
        follows_step = steps is not None and (steps != self._steps or (steps and one.position == 1))
        visit.unused, visit.counted = visit.counted if follows_step else None, one
        self._steps, self.only_peeked = steps, self.only_peeked and one.position <= 1
        self._move_on(visit)
        for member in self.loaders.members if self.loop is not Loop.OUTSIDE else ():
            member.settle()

    def exhausted(self, visit: Visit) -> None:
        self.loaders.exhausted, self.only_peeked = (visit.began, self.loaders.clock), False
        self._move_on(visit)
        self.note_idle()
        visit.status, visit.has_ended, self.known = Status.DONE, True, self.known._replace(cap=None)

    def released(self, visit: Visit) -> None:
        """Its iterator is gone. The garbage collector may call this, so it takes no lock."""
        if visit.status is Status.OPEN:
            self.note_idle()
        if visit.status is not Status.OPEN:
            visit.status = Status.LEFT if visit.status is Status.LEFT else Status.DONE
        elif self.loaders.exhausted == (visit.began, self.loaders.clock):  # a zip's longer side
            visit.status, self.known = Status.DONE, self.known._replace(cap=None)
        else:
            # A loop that tests its step limit first takes one more batch than it uses.
            is_unused = self.loaders.host.steps() == self._steps
            visit.status, visit.unused = Status.LEFT, visit.unused if is_unused else None

    def note_idle(self) -> None:
        self.idle_since = self.loaders.host.steps(), self.loaders.clock

    def settle(self) -> None:
        """The loop has gone on, so a pass that it left is over."""
        if left := last_left(self.visits):
            self.known = self.known._replace(cap=left.counted.position)
            self.forget_left()

    def forget_left(self) -> None:
        self.visits = self.having(Status.OPEN, Status.IDLE, Status.REPLACED)

    def _move_on(self, visit: Visit) -> None:
        visit.status, self.pinned = Status.OPEN, None
        if self.visits != [visit]:
            self.forget_left()
            self.visits += [visit] * (visit not in self.visits)
