"""The loop of ``loader.epochs()``, and how it gets back into the middle of an epoch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from safeckpt.data.passes import Passes, Ticket
from safeckpt.data.places import Body, Pass, Place
from safeckpt.errors import warn


class Epochs:
    """Numbers the passes of a loader, inside ``epochs()`` and outside it."""

    def __init__(self, passes: Passes, start: Place) -> None:
        self.passes = passes
        passes.jump(start)
        self._anchor = start  # where epochs() goes on, whatever other passes come first
        self._used = False  # whether this run has been in epochs()
        self._turn = 0  # of the next iter() in this epoch; behind `body.turns` in a replay
        self._inner: Pass | None = None  # the restored pass that ends the replay
        self._undo: Callable[[], None] | None = None
        self._latest: tuple[Ticket, bool] | None = None  # of this epoch; whether under no_grad
        self._steps: int | None = None  # the manager's as that pass began, if it began anew
        self._runs = 0

    def capture(self, *, stopping: bool) -> dict[str, Any]:
        passes = self.passes
        place = passes.where(stopping=stopping)
        # Passes outside epochs() count only in a run that has no other loop.
        aside = self._used or (passes.only_peeked and not passes.open())
        apart = aside and passes.body is None and place is not self._anchor
        return {
            "place": place.to_tree(),
            "anchor": self._anchor.to_tree() if apart else None,
            "in_epochs": self._used,
            "early": passes.early_saved,
        }

    def load(self, state: dict[str, Any]) -> None:
        passes, place = self.passes, Place.from_tree(state["place"])
        self._anchor = Place.from_tree(state["anchor"]) if state["anchor"] else place
        self._used = state["in_epochs"]
        passes.early_saved = state.get("early", 0)
        passes.only_peeked = bool(state["anchor"]) or place == Place()
        passes.group.restored[passes] = place
        passes.group.above = False
        passes.jump(place)
        if self._undo is not None:  # what it would bring back has just been replaced
            self._undo, passes.group.replaying = None, False
        if passes.body is not None:  # a rollback from inside the loop
            passes.body = replace(place.body or Body(place.epoch, None))
            self._turn, self._inner, self._used = passes.body.turns, None, True
            passes.group.restored.clear()

    def begin(self, ticket: Ticket) -> Pass:
        """Give an iterator its pass."""
        passes, body = self.passes, self.passes.body
        if body is None:
            return passes.begin(ticket)
        passes.group.above = False
        one = self._restored_pass(ticket, body)
        if one is None:
            self._count_look(body)
            one = Pass(body.epoch, self._turn, drift=None if self._turn else body.drift)
        passes.give(ticket, one)
        passes.next_epoch = body.epoch + 1
        self._latest = ticket, not torch.is_grad_enabled()
        self._steps = None if one.position or passes.group.steps is int else passes.group.steps()
        if one.epoch == body.epoch:
            self._turn = max(self._turn, one.turn + 1)
            body.turns = max(body.turns, self._turn)
        if one is self._inner:
            self._end_replay()
            self._turn = body.turns
        return one

    def _restored_pass(self, ticket: Ticket, body: Body) -> Pass | None:
        """The saved pass that an iterator continues, unless it only repeats a look."""
        pending = self.passes.pending
        if ticket.key is None and self._inner is not None and self._turn < body.above:
            return next((one for one in pending if one.key == (body.epoch, self._turn)), None)
        return pending[0] if pending else None

    def _count_look(self, body: Body) -> None:
        """A peek or a pass that did not train, at the top of an epoch, was not its inner loop."""
        if self._latest is None or body.above != self._turn - 1:
            return
        ticket, without_grad = self._latest
        peek = ticket.held and ticket.held.position <= 1 and not ticket.ended
        if peek or without_grad or self._steps == self.passes.group.steps():
            if not body.above and ticket.held is not None:
                body.drift = ticket.held.drift
            body.above += 1

    def run(self, count: int) -> Iterator[int]:
        passes = self.passes
        if passes.body is not None:
            self._stop()
        for member in passes.group.members:
            member.end_early()
        self._return_siblings()
        passes.undo_looks()
        self._used = True
        run = self._runs = self._runs + 1
        passes.jump(self._anchor)
        while self._anchor.epoch < count:
            self._enter(self._anchor)
            try:
                yield self._anchor.epoch
            except BaseException:  # GeneratorExit: a break, a return or an error
                if run == self._runs:
                    self._stop()
                raise
            if run != self._runs:  # a later call has taken over
                return
            self._leave()

    def _siblings(self) -> list[Passes]:
        members = self.passes.group.members
        return [other for other in members if other is not self.passes and other.body is None]

    def _return_siblings(self) -> None:
        """Undo what the script did to other loaders on its way here: it had done so before."""
        group = self.passes.group
        for other in self._siblings():
            other.dropped = None  # a peek says nothing about where the loop caps its passes
            if self._used and other in group.restored:
                other.jump(group.restored[other], adopt=True)
                other.undo_looks()
            other.undrift = None
        group.restored.clear()

    def _enter(self, place: Place) -> None:
        passes, group = self.passes, self.passes.group
        passes.body = replace(place.body or Body(place.epoch, None))
        passes.next_epoch = place.epoch + bool(place.passes)
        passes.resting = passes.rewound = None
        self._turn, self._latest = 0, None
        self._inner = passes.pending[-1] if passes.pending else None
        group.above = self._inner is None
        if self._inner is not None and place.body is None:  # saved from another kind of loop
            del passes.pending[:-1]
        elif place.body is None:
            self._mark(passes.body)
        elif place.body.mark is not None and not group.replaying:
            self._replay(place.body.mark)

    def _mark(self, body: Body) -> None:
        body.mark = self.passes.group.host.mark()
        for other in self._siblings():
            other.settle()
            other.marked = other.next_epoch
            if other.resting is not None:
                other.resting = replace(other.resting, marked=other.marked)

    def _replay(self, mark: Any) -> None:
        group, siblings = self.passes.group, self._siblings()
        undo = group.host.replay(mark)
        for other in siblings:
            other.rewound, other.next_epoch = other.where(), other.marked

        def undo_all() -> None:
            group.replaying = False
            for other in siblings:
                if other.rewound is not None:  # unless its own epochs() has begun since
                    other.jump(other.rewound, adopt=True)
            undo()

        self._undo, group.replaying = undo_all, True

    def _end_replay(self) -> None:
        passes = self.passes
        if self._inner is not None and passes.body is not None and passes.body.above:
            passes.undo_looks()
        undo, self._undo, self._inner = self._undo, None, None
        if undo is not None:
            undo()

    def _leave(self) -> None:
        """The epoch's body has run to its end."""
        passes, body = self.passes, self.passes.body
        assert body is not None
        if self._inner is not None and self._turn:
            warn(
                f"Epoch {body.epoch} ended on resume before the pass that it was saved in, so it "
                f"did not resume exactly: it had looked at the loader {body.above} times above "
                "its inner loop, and now less often. Do that equally often in every run."
            )
        self._end_replay()
        for member in passes.group.members:
            member.settle()
        if passes.resting is None:
            self._anchor = passes.resting = Place(body.epoch + 1, cut=passes.cut)
            passes.next_epoch, passes.pending = body.epoch + 1, []
        else:  # a rollback came last, and the loop goes on from there
            self._anchor = passes.resting
        self._close()

    def _stop(self) -> None:
        """Training has stopped in the epoch's body."""
        self._end_replay()
        for other in self._siblings():
            other.resting = other.where(stopping=True)
            self.passes.group.restored[other] = other.resting
        self._anchor = self.passes.resting = self.passes.where(stopping=True)
        self.passes.pending = []
        self._close()

    def _close(self) -> None:
        passes = self.passes
        passes.body, passes.group.exhausted, passes.group.above = None, None, False
        passes.undrift = None
        for ticket in passes.tickets:
            ticket.idle = True
