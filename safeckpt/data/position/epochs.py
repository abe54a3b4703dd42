"""Numbers a loader's epochs, and gets back into the middle of one."""

from collections.abc import Iterator
from typing import Any

import torch

from safeckpt.data.position.doubts import Pace, Resumption, outside_the_loop
from safeckpt.data.position.passes import LoaderSet, Loop, Passes
from safeckpt.data.position.points import EpochStart, Pass, ResumePoint, Status, Visit
from safeckpt.errors import warn


class Position(Passes):
    """Adds the loop of ``epochs()``, in which an epoch may have several passes."""

    def __init__(self, loaders: LoaderSet, point: ResumePoint) -> None:
        super().__init__(loaders, point)
        self._anchor = point  # where epochs() goes on, whatever other passes come first
        self._in_epochs = False  # whether the run has used it
        self._call: object = None  # the latest of it
        self._turn = 0  # of the next pass; behind the epoch's `turns` in a replay
        #: The epoch's latest pass; whether it began under no_grad; the steps then, if it was new.
        self._latest: tuple[Visit, bool, int | None] | None = None
        # Passes begun before any epochs() of the set: by this script, until one begins, and by the
        # run that was saved. A script makes them again on resume, so they continue nothing.
        self._early: int | None = 0
        self._early_saved = 0
        self._early_changes: dict[str, Any] | None = None
        self.resumption, self.pace = Resumption(), Pace()
        self._set_aside: tuple[Pass, ...] = ()  # restored, of another epoch than set_epoch's

    def capture(self, *, stopping: bool) -> dict[str, Any]:
        point = self.where(stopping=stopping)
        # Passes outside epochs() count only in a run that has no other loop.
        aside = self._in_epochs or (self.only_peeked and not self.having(Status.OPEN))
        apart = aside and self.loop is Loop.OUTSIDE and point is not self._anchor
        anchor, early = self._anchor if apart else None, self._early_saved
        return {"place": point, "anchor": anchor, "in_epochs": self._in_epochs, "early": early}

    def doubt(self, steps: int) -> str | None:
        """Why this loop cannot resume exactly, if it has shown that."""
        text = self.resumption.doubt(steps) or self.pace.doubt(in_epochs=self._call is not None)
        return text or outside_the_loop(self, steps)

    def load(self, state: dict[str, Any], changes_before: dict[str, Any] | None) -> None:
        point = self.restored = state["place"]
        self._anchor, self._in_epochs = state["anchor"] or point, state["in_epochs"]
        self._early_saved, self._early_changes = state.get("early", 0), changes_before
        self.only_peeked = bool(state["anchor"]) or point == ResumePoint()
        self.resumption = Resumption(point if self.loop is Loop.OUTSIDE else None)
        self._set_aside = ()
        self.jump(point)
        if self.loop is not Loop.OUTSIDE:  # a rollback, which replaces what a replay would undo
            start = point.start or EpochStart(point.epoch)
            self.known, self._turn = self.known._replace(start=start), start.turns
            self.loop, self._in_epochs, self.loaders.undo = Loop.INNER, True, None
            for member in self.loaders.members:
                member.restored = None

    def begin(self, visit: Visit | None = None) -> Visit:
        """Give a pass to a new iterator, or to one whose pass a restore has replaced."""
        start = self.known.start
        if start is None:
            one = (None if visit else self._early_pass()) or self.next_pass(visit)
            self.give(visit := visit or Visit(one), one)
            self.resumption.began(visit, self.loaders.host.steps())
            return visit
        ours = waiting = self.known.passes
        if not visit and self.loop is Loop.REPLAY and self._turn < start.peeks:
            ours = tuple(one for one in waiting if one.key == (start.epoch, self._turn))
        if ours:
            one = ours[0]
        else:
            start = self._with_peek(start)
            one = Pass(start.epoch, self._turn, changes=None if self._turn else start.changes)
        if one.epoch == start.epoch:
            self._turn = max(self._turn, one.turn + 1)
            start = start._replace(turns=max(start.turns, self._turn))
        self.known = self.known._replace(next_epoch=start.epoch + 1, start=start)
        self.give(visit := visit or Visit(one), one)
        steps = None if one.position else self.loaders.host.steps()
        self._latest = visit, not torch.is_grad_enabled(), steps
        if self.loop is Loop.REPLAY and one is waiting[-1]:
            self._end_replay()
            self._turn = start.turns
        for member in self.loaders.members:
            member.loop = Loop.INNER if member.loop is Loop.TOP else member.loop
        return visit

    def advanced(self, visit: Visit, one: Pass) -> None:
        super().advanced(visit, one)
        self.pace.advanced(one, self)
        self._set_aside = ()

    def _early_pass(self) -> Pass | None:
        if self._early is None:
            return None
        self._early += 1
        changes, self._early_changes = self._early_changes, None
        return (
            Pass(self._early - 1, 0, changes=changes) if self._early <= self._early_saved else None
        )

    def _with_peek(self, start: EpochStart) -> EpochStart:
        """A pass at the top of an epoch that did not train was not its inner loop."""
        if self._latest is None or start.peeks != self._turn - 1:
            return start
        visit, without_grad, steps = self._latest
        is_short = visit.counted.position <= 1 and not visit.has_ended
        if is_short or without_grad or (steps is not None and steps == self.loaders.host.steps()):
            changes = start.changes if start.peeks else visit.counted.changes
            return start._replace(peeks=start.peeks + 1, changes=changes)
        return start

    def run(self, count: int) -> Iterator[int]:
        if self.loop is not Loop.OUTSIDE:
            self._stop()
        for other in self._others():  # the script had done to them before what it did just now
            other.forget_left()
            if self._in_epochs and other.restored:
                other.jump(other.restored, to_iterators=True)
                other.undo_peeks()
            other.undo_peeks = object
        for member in self.loaders.members:
            member.restored = None
            if isinstance(member, Position):
                member.resumption = Resumption()
                if member._early is not None:
                    member._early_saved, member._early = member._early, None
        self.undo_peeks()
        self.jump(self._anchor)
        self._in_epochs = True
        call = self._call = object()
        # A restored pass may have no batch left.
        is_fresh = self._anchor.epoch < count and not self._anchor.passes
        began = self.loaders.clock, self.loaders.host.steps()
        self.pace.ran_empty = False
        while call is self._call and self._anchor.epoch < count:  # a later call takes over
            self._enter(self._anchor)
            try:
                yield self._anchor.epoch
            except BaseException:  # GeneratorExit: a break, a return or an error
                if call is self._call:
                    self._stop()
                raise
            if call is self._call:
                self._leave()
        if call is self._call and is_fresh:
            self.pace.ran_empty = began == (self.loaders.clock, self.loaders.host.steps())

    def _others(self) -> list[Passes]:
        return [m for m in self.loaders.members if m is not self and m.loop is Loop.OUTSIDE]

    def _enter(self, point: ResumePoint) -> None:
        loaders, start, passes = self.loaders, point.start, self.known.passes
        if start is None and passes:  # saved from another kind of loop
            start, passes = EpochStart(point.epoch), passes[-1:]
        elif start is None:
            start = EpochStart(point.epoch, loaders.host.mark())
            for other in self._others():
                other.settle()
                other.known = other.known._replace(marked=other.known.next_epoch)
                other.pinned = other.pinned and other.pinned._replace(marked=other.known.marked)
        elif start.mark is not None and not loaders.undo:
            loaders.undo = loaders.host.replay(start.mark)
            for other in self._others():
                loaders.held[other] = other.where()
                other.known = other.known._replace(next_epoch=other.known.marked)
        loaders.held.pop(self, None)
        next_epoch = point.epoch + bool(passes)
        self.known = self.known._replace(next_epoch=next_epoch, passes=passes, start=start)
        self.loop = Loop.REPLAY if passes else Loop.TOP
        self.pinned, self._turn, self._latest = None, 0, None
        self.note_idle()

    def _end_replay(self) -> None:
        if self.loop is not Loop.REPLAY:
            return
        if self.known.start and self.known.start.peeks:
            self.undo_peeks()
        loaders, self.loop = self.loaders, Loop.INNER
        for other, point in list(loaders.held.items()):
            other.jump(point, to_iterators=True)
        undo, loaders.undo = loaders.undo, None
        if undo:
            undo()

    def _leave(self) -> None:
        """The epoch's body has run to its end."""
        start = self.known.start
        assert start is not None
        if self.loop is Loop.REPLAY and self._turn:
            warn(
                f"Epoch {start.epoch} ended on resume before the pass that it was saved in, so it "
                f"did not resume exactly: it had looked at the loader {start.peeks} times above "
                "its inner loop, and now less often. Do that equally often in every run."
            )
        self._end_replay()
        self.pace.epoch_ended(self.loaders.host)
        for member in self.loaders.members:
            member.settle()
        if self.pinned is None:  # else a rollback came last, and the loop goes on from there
            self.pinned = self.known = ResumePoint(start.epoch + 1, cap=self.known.cap)
        self._close(self.pinned)

    def _stop(self) -> None:
        """Training has stopped in the epoch's body."""
        self._end_replay()
        for other in self._others():
            other.pinned = other.restored = other.where(stopping=True)
        self._close(self.where(stopping=True))
        self.known = self.known._replace(passes=())

    def _close(self, point: ResumePoint) -> None:
        self._anchor = self.pinned = point
        self.loop, self.known = Loop.OUTSIDE, self.known._replace(start=None)
        self.loaders.exhausted, self.undo_peeks = None, object
        for visit in self.having(Status.OPEN):
            visit.status = Status.IDLE

    def set_epoch(self, epoch: int, *, is_ahead: bool) -> None:
        """``is_ahead`` says that a wrapper calls it, while the loop is still in the pass before."""
        if (start := self.known.start) is not None:
            if start.epoch != epoch:
                raise ValueError(
                    f"set_epoch({epoch}) was called in epoch {start.epoch} of loader.epochs(), "
                    "which numbers the epochs itself. Use one of the two."
                )
            return
        if self.restored and self._has_gone_on(self.restored, epoch):
            self.restored, self.undo_peeks = None, object
        self.resumption.numbered(epoch)
        if is_ahead or self in self.loaders.held:  # in a replay, the saved run has gone on from it
            is_begun = any(one.epoch == epoch and one.is_ahead for one in self.known.passes)
            self.known = self.known._replace(next_epoch=epoch + is_begun)
            return
        # An iterator that was made before this call, and has given nothing, follows it.
        reading = [v for v in self.having(Status.OPEN, Status.IDLE) if v.has_advanced]
        unread = [v.counted for v in self.having(Status.OPEN, Status.LEFT) if not v.has_advanced]
        waiting = self.restored.passes if self.restored else (*self.known.passes, *unread)
        waiting = (*waiting, *self._set_aside)
        passes = tuple(one for one in waiting if one.epoch == epoch)[-1:]
        passes += tuple(one for one in waiting if passes and one.is_ahead and one.epoch > epoch)
        self._set_aside = () if passes else tuple(one for one in waiting if one.position)
        self.undo_peeks()
        self.visits = [visit for visit in self.visits if visit not in reading]
        for visit in reading:
            visit.status = Status.IDLE
        # Peeks in the restored pass have used up numbers.
        used = self.restored.next_epoch if self.restored and passes and passes[0].position else 0
        self._anchor = ResumePoint(max(epoch + len(passes), used), passes, marked=self.known.marked)
        self.jump(self._anchor)
        self.visits += reading
        self.restored, self.undo_peeks, self._early_saved = None, object, 0

    def _has_gone_on(self, restored: ResumePoint, epoch: int) -> bool:
        """Whether what was read since the restore was training, and not a peek."""
        if (steps := self.loaders.host.steps()) is not None:
            return self.resumption.steps not in (None, steps)
        return restored.epoch < epoch == self.where().epoch
