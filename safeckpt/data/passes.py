"""Which pass each iterator of a loader is on, and which passes a save has to keep.

Python does not say that a loop was left by ``break``, but it does release the iterator. So a pass
is open while its iterator lives and has not ended.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from safeckpt.data.host import Host
from safeckpt.data.places import Body, Pass, Place


@dataclass(eq=False)
class Ticket:
    """An iterator's hold on a pass."""

    held: Pass | None = None  # None once the loader has jumped: its next batch asks for another
    key: tuple[int, int] | None = None  # of the pass that it had last
    began: int = 0  # the group's clock then
    idle: bool = False  # left over from an earlier epoch
    ended: bool = False
    # Its pass's position and cursor before the last batch, if a step ended just before that.
    before: tuple[int, Any] | None = None


class Group:
    """The loaders of one host, which serve one training loop."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.members: list[Passes] = []
        self.clock = 0  # batches handed out
        self.exhausted: tuple[int, int] | None = None  # the clock when such a pass began and ended
        self.restored: dict[Passes, Place] = {}  # what was loaded, until an epochs() has begun
        self.replaying = False
        self.steps: Callable[[], int] = int  # the manager's count; always 0 without one
        self.above = False  # an epoch has begun, and its inner loop has not


_groups: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()


def group_of(host: Host) -> Group:
    return _groups.setdefault(id(host), Group(host))


class Passes:
    """The passes of one loader."""

    def __init__(self, group: Group) -> None:
        self.group = group
        group.members.append(self)
        self.tickets: list[Ticket] = []
        self.pending: list[Pass] = []  # restored, and not yet taken up by an iterator
        self.dropped: Pass | None = None  # left unfinished, and nothing has happened since
        self.to_resume: Pass | None = None  # the same, less a last batch that no step used
        self.steps = 0  # the group's, at the last batch
        self.next_epoch = 0
        self.cut: int | None = None
        self.marked = 0
        self.body: Body | None = None  # while this loader's epochs() is in one
        self.resting: Place | None = Place()  # where it was put or stopped, until it moves on
        # Its true place, while the code above another loader's inner loop runs again.
        self.rewound: Place | None = None
        self.only_peeked = True
        self.read_on: tuple[int, int] | None = None  # the last pass to give more than one batch
        # Passes begun before any epochs() of the group: by this script, until one begins, and by
        # the run that was saved. A script makes them again on resume, so they continue nothing.
        self.early: int | None = 0
        self.early_saved = 0
        self.early_drift: dict[str, Any] | None = None  # as it was before the restore
        self.undrift: Callable[[], None] | None = None  # undoes what looks did to the sampler

    def join(self, group: Group) -> None:
        self.group.members.remove(self)
        if self in self.group.restored:
            group.restored[self] = self.group.restored.pop(self)
        self.group = group
        group.members.append(self)

    def where(self, *, stopping: bool = False) -> Place:
        """Where a save made now would resume."""
        if (fixed := self.rewound or self.resting) is not None:
            return fixed
        passes = [*self.open(), *self.pending]
        if stopping and not self.pending and (dropped := self.dropped) is not None:
            # A loop that left the pass before at this very position caps every pass there.
            capped, peek = dropped.position == self.cut, passes and dropped.position <= 1
            if not capped and not peek:
                passes.append(self.to_resume or dropped)
        cut = self.cut if passes or self.dropped is None else self.dropped.position
        passes = sorted(map(replace, passes), key=lambda one: one.key)
        body = replace(self.body) if self.body and passes else None
        return Place(self.next_epoch, passes, body, cut, self.marked)

    def open(self) -> list[Pass]:
        return [one.held for one in self.tickets if one.held is not None and not one.idle]

    def jump(self, place: Place, *, adopt: bool = False) -> None:
        """Go to a place. With ``adopt`` its passes go to the live iterators, not to new ones."""
        self.pending = [replace(one) for one in place.passes]
        self.next_epoch, self.cut, self.marked = place.next_epoch, place.cut, place.marked
        self.dropped, self.resting, self.rewound = None, place, None
        keys = {one.key for one in self.pending}
        for ticket in sorted(self.tickets, key=lambda one: one.key not in keys):
            ticket.held = None
            if adopt and not ticket.idle and (one := self._pending_for(ticket)) is not None:
                self.give(ticket, one)
        self.resting = place

    def begin(self, ticket: Ticket) -> Pass:
        """Give an iterator its pass, where every pass is an epoch."""
        if self.group.above and not self.group.replaying and ticket.key is None:
            # The loop makes this iterator anew at the top of each epoch.
            self.pending.clear()
        one = self._early_pass(ticket) or (None if self.rewound else self._pending_for(ticket))
        if one is None:
            if not self.open():
                self.settle()
            one = Pass(self.next_epoch, 0)
            self.next_epoch += 1
        self.give(ticket, one)
        return one

    def _early_pass(self, ticket: Ticket) -> Pass | None:
        if self.early is None or ticket.key is not None:
            return None
        self.early += 1
        if self.early > self.early_saved:
            return None
        drift, self.early_drift = self.early_drift, None
        return Pass(self.early - 1, 0, drift=drift)

    def end_early(self) -> None:
        """An ``epochs()`` of the group begins."""
        if self.early is not None:
            self.early_saved, self.early = self.early, None

    def undo_looks(self) -> None:
        if self.undrift is not None:
            self.undrift()

    def give(self, ticket: Ticket, one: Pass) -> None:
        self.pending = [other for other in self.pending if other is not one]
        self.dropped = self.resting = None
        ticket.before = None
        ticket.held, ticket.key, ticket.began, ticket.idle = one, one.key, self.group.clock, False
        if ticket not in self.tickets:
            self.tickets.append(ticket)

    def advanced(self, ticket: Ticket, one: Pass, before: tuple[int, Any]) -> None:
        """An iterator has handed out a batch."""
        self.group.clock += 1
        steps = self.group.steps()
        follows_step = steps != self.steps or (steps > 0 and one.position == 1)
        ticket.before = before if follows_step else None
        self.steps, ticket.idle = steps, False
        self.dropped = self.resting = None
        if one.position > 1:
            self.only_peeked, self.read_on = False, one.key
        if self.body is not None:
            self.group.above = False
            for member in self.group.members:
                member.settle()

    def exhausted(self, ticket: Ticket) -> None:
        ticket.ended = True
        self.tickets.remove(ticket)
        self.group.exhausted = (ticket.began, self.group.clock)
        self.cut = self.dropped = self.resting = None
        self.only_peeked = False

    def released(self, ticket: Ticket) -> None:
        """An iterator is gone."""
        if ticket not in self.tickets:
            return
        self.tickets.remove(ticket)
        if ticket.held is None or ticket.idle:
            return
        if self.group.exhausted == (ticket.began, self.group.clock):
            self.cut = self.dropped = None  # the longer side of a zip
        elif self.body or not self.dropped or not self._is_old_peek(ticket.held):
            self.dropped, self.to_resume = ticket.held, None
            # A loop that tests its step limit first takes one more batch than it uses.
            if ticket.before is not None and self.group.steps() == self.steps:
                position, cursor = ticket.before
                self.to_resume = replace(ticket.held, position=position, cursor=cursor)

    def _is_old_peek(self, one: Pass) -> bool:
        return one.position <= 1 and self.read_on is not None and one.key < self.read_on

    def settle(self) -> None:
        """The loop has gone on, so the pass that it left is over."""
        if self.dropped is not None:
            self.cut, self.dropped = self.dropped.position, None

    def _pending_for(self, ticket: Ticket) -> Pass | None:
        # A pass that later ones overtook belongs to its old iterator, if the script holds that.
        taken = {one.key for one in self.tickets if one is not ticket and one.held is None}
        newest = self.next_epoch - 1
        free = [one for one in self.pending if one.key not in taken or one.epoch == newest]
        return next((one for one in free if one.key == ticket.key), free[0] if free else None)
