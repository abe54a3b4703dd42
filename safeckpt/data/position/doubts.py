"""Signs that a loop trains where no resume can follow it. A save looks for them."""

from collections import deque

from safeckpt.data.position.passes import Loop, Passes
from safeckpt.data.position.points import ResumePoint, Status, Visit


class Resumption:
    """What becomes of a restored pass outside ``epochs()``, where any new iterator takes it."""

    def __init__(self, point: ResumePoint | None = None) -> None:
        self._one = point.passes[-1] if point and point.position else None
        if point and self._one and (self._one.cursor or {}).get("last"):
            self._one = None
        self._cap = point and point.cap
        self._visit: Visit | None = None
        self._was_overtaken = False  # another pass began before any step
        self._later: deque[Visit] = deque(maxlen=2)
        self.steps: int | None = None  # the host's, as the first pass since began

    def began(self, visit: Visit, steps: int | None) -> None:
        self.steps = steps if self.steps is None else self.steps
        if self._one and visit.counted.key == self._one.key:
            self._visit = visit
        else:
            self._later.append(visit)
            self._was_overtaken |= steps == self.steps

    def numbered(self, epoch: int) -> None:
        if self._one and epoch > self._one.epoch:  # the script means to leave it
            self._one = None

    def doubt(self, steps: int) -> str | None:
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
