"""Signs that a loop trains where no resume can follow it. A save looks for them."""

from collections import deque
from typing import Any

import torch

from safeckpt.data.host import Host
from safeckpt.data.position.passes import Loop, Passes
from safeckpt.data.position.points import Pass, ResumePoint, Status, Visit
from safeckpt.errors import warn


class Resumption:
    """What becomes of a restored pass outside ``epochs()``, where any new iterator takes it."""

    def __init__(self, point: ResumePoint | None = None) -> None:
        self._one = point.passes[-1] if point and point.position else None
        self._key = self._one and self._one.key  # even if that pass has no batch left
        if point and self._one and (self._one.cursor or {}).get("last"):
            self._one = None
        self._cap = point and point.cap
        self._visit: Visit | None = None
        self._was_overtaken = False  # another pass began before any step
        self._went_without_grad = False  # the pass went to an iterator made under no_grad
        self._was_evaluated = False  # and the one that overtook it was not made so
        self._later: deque[Visit] = deque(maxlen=2)
        self.steps: int | None = None  # the host's, as the first pass since began

    def began(self, visit: Visit, steps: int | None) -> None:
        self.steps = steps if self.steps is None else self.steps
        if visit.counted.key == self._key:
            self._went_without_grad = not torch.is_grad_enabled()
        elif self._went_without_grad and torch.is_grad_enabled() and steps == self.steps:
            self._was_evaluated = True
        if self._one and visit.counted.key == self._one.key:
            self._visit = visit
        else:
            self._later.append(visit)
            self._was_overtaken |= steps == self.steps

    def numbered(self, epoch: int) -> None:
        if self._one and epoch > self._one.epoch:  # the script means to leave it
            self._one = None

    def doubt(self, steps: int) -> str | None:
        if self._was_evaluated and steps != self.steps:
            return (
                "The pass that the loader was restored in went to a read under torch.no_grad(), "
                "and training went on with another, so this run did not resume exactly. Evaluate "
                "through a second loader over the same dataset."
            )
        one, visit = self._one, self._visit
        if not one or not self._was_overtaken or self.steps is None or steps < self.steps + 2:
            return None
        position = visit.counted.position if visit else one.position
        has_ended = visit and (visit.has_ended or visit.status is Status.DONE)
        if has_ended or position > one.position + 1 or position == self._cap:
            return None
        # The loop may cap its passes there. In the first epoch, only a later pass can tell.
        is_longer = any(v.has_ended or v.counted.position > position for v in self._later)
        if visit and one.epoch == 0 and not is_longer:
            return None
        return (
            f"The loader was restored {one.position} batches into epoch {one.epoch}, and training "
            "went on with another pass, so the rest of that one was skipped. A peek such as "
            "next(iter(loader)) counts as an epoch: make it before restore() and set_epoch(), or "
            "loop over loader.epochs(n). To end every pass early, use loader.take(n)."
        )


def outside_the_loop(position: Passes, steps: int) -> str | None:
    """One step after the inner loop is usual: for each epoch, or for the last gradients."""
    start, (then, clock) = position.known.start, position.idle_since
    if start is None or position.loop is Loop.REPLAY or then is None or position.where().passes:
        return None
    members = position.loaders.members
    has_other = any(v.began >= clock for m in members for v in m.having(Status.OPEN))
    if steps - then < (1 if has_other else 2):
        return None
    return (
        f"This save comes after steps outside the loop over the loader, in epoch {start.epoch} of "
        "its epochs(). A resume would skip or repeat those steps' data. Train inside one loop "
        "over the loader in each epoch: zip several loaders, and write loader.track(wrapper) for "
        "what reads ahead, as list(loader) does."
    )


class Pace:
    """Whether ``epochs()`` keeps step with the batches that the loop trains on."""

    def __init__(self) -> None:
        self.ran_empty = False  # it came to its end, and its epochs had no batch and no step
        self._doubt: str | None = None
        self._outside: set[int | None] = set()  # step counts at batches outside any epochs()
        self._late: Any = None  # the host's mark after a step that followed the pass's end
        self._has_warned = False

    def asked_again(self, position: Passes) -> None:
        """An iterator that has ended was asked for a batch, as a loop over chunks of it does."""
        host, start = position.loaders.host, position.known.start
        has_stepped = host.steps() != position.idle_since[0]
        if start and has_stepped and not self._has_warned and not position.where().passes:
            self._late = host.mark()

    def epoch_ended(self, host: Host) -> None:
        late, self._late = self._late, None
        if late is not None and (names := host.changed_since(late)):
            self._has_warned = True
            warn(
                "An epoch's last step came after the loader had run out, as in a loop that takes "
                "several batches for a step. A resume from a save in such a step skips the code "
                f"after the loop, which changes {', '.join(names)}. Take one batch at a time, and "
                "step the optimizer by loader.position."
            )

    def advanced(self, one: Pass, position: Passes) -> None:
        start, loaders = position.known.start, position.loaders
        self._late = None
        is_counting = position.loop is Loop.OUTSIDE and len(self._outside) < 3
        if is_counting and all(m.loop is Loop.OUTSIDE for m in loaders.members):
            self._outside.add(loaders.host.steps())
        if start and one.epoch < start.epoch:
            self._doubt = (
                f"The loop got a batch of epoch {one.epoch} in epoch {start.epoch} of "
                "loader.epochs(), so a resume from near an epoch's end would skip data. Make the "
                "iterator or prefetcher anew in each epoch, or count steps and leave epochs() out."
            )
        elif not start and self.ran_empty:
            self._doubt = (
                "loader.epochs() ran to its end before the loop read a batch, as in "
                "list(loader.epochs(n)), so a resumed run would find no epoch left. Loop over it "
                "directly, and give a progress bar total=n."
            )

    def doubt(self, *, in_epochs: bool) -> str | None:
        if not self._doubt and in_epochs and len(self._outside) == 3:
            return (
                "The loop trains on the loader before or after its epochs(), and a save in that "
                "phase does not resume exactly. Put each phase under it: loader.epochs(10), then "
                "loader.epochs(12)."
            )
        return self._doubt
