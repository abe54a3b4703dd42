"""Counts a batch when the loop gets it, which under ``track`` is later than it is read."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from inspect import GEN_CREATED, getgeneratorstate, isgenerator
from typing import Any

from safeckpt.data.position.epochs import Position
from safeckpt.data.position.points import Pass, ResumePoint, Status, Visit
from safeckpt.data.seeds.threads import LoopThread
from safeckpt.errors import warn

_MOST_BEFORE_TRACK = 256  # batches that a wrapper may read as it is built


@dataclass(eq=False)
class Line:
    """Between one iterator and the loop."""

    visit: Visit
    read: Pass  # as of the last batch that the iterator gave
    first: Pass
    restores: int
    thread: int  # that read last
    #: Each batch that is out, and None for the end, with `restores` then. Without a tracker they
    #: are counted at once, and kept here only while one may still come.
    out: deque[tuple[Pass | None, int]] | None = field(default_factory=deque)
    is_tracked: bool = False
    is_freed: bool = False
    #: For its first three steps, the step count and how many batches were read under it.
    per_step: dict[int | None, int] = field(default_factory=dict)


class Counter:
    """Passes on to a loader's position what its iterators do."""

    def __init__(self, position: Position, loop: LoopThread) -> None:
        self.position, self.loop = position, loop
        self.tracker: Tracker | None = None  # the one that was used last
        self._lines: weakref.WeakSet[Line] = weakref.WeakSet()
        self._newest: list[Line] = []  # the last two, unless a tracker has them
        self._has_warned = False

    def where(self) -> ResumePoint:
        """Less the passes that a wrapper has begun, and the loop has not come to."""
        with self.position.lock:
            point = self.marked(self.position.where())
        passes = tuple(one for one in point.passes if not one.is_ahead)
        return point._replace(passes=passes) if passes else point

    def marked(self, point: ResumePoint) -> ResumePoint:
        """With ``is_ahead`` as it is now."""
        ahead = [line.visit.counted for line in self.tracker.lines][1:] if self.tracker else []
        ahead += [one for one in point.passes[1:] if one.is_ahead and not one.position]
        passes = [one._replace(is_ahead=any(one is p for p in ahead)) for one in point.passes]
        return point._replace(passes=tuple(passes))

    def begin(self) -> Line:
        with self.position.lock:
            tracker = self.tracker if self.tracker and self.tracker.is_reading() else None
            if tracker:
                tracker.expect_pass()
            visit = self.position.begin()
            line = Line(visit, visit.counted, visit.counted, visit.restores, threading.get_ident())
            self._lines.add(line)
            self._newest = [] if tracker else [*self._newest[-1:], line]
            if tracker:
                line.is_tracked = True
                tracker.lines.append(line)
            return line

    def set_epoch(self, epoch: int) -> None:
        with self.position.lock:
            tracker = self.tracker
            is_ahead = tracker is not None and tracker.is_reading() and tracker.is_past_the_loop()
            if not is_ahead:
                self.loop.claim()
            self.position.set_epoch(epoch, is_ahead=is_ahead)

    def follow_restore(self, line: Line) -> None:
        with self.position.lock:
            if line.visit.status is Status.REPLACED:
                self.position.begin(line.visit)
            line.read = line.first = line.visit.counted
            line.restores = line.visit.restores

    def opened(self, line: Line, began: Pass) -> None:
        with self.position.lock:
            if line.restores == line.visit.restores:
                line.visit.counted = line.first = line.read = began

    def report(self, line: Line, one: Pass | None) -> bool:
        """A batch was read, or with None the pass has ended. Returns whether the loop has it."""
        with self.position.lock:
            line.read, line.thread = one or line.read, threading.get_ident()
            if line.out is not None:
                line.out.append((one, line.restores))
                if line.is_tracked:
                    self.loop.has_batch()
                    if self.tracker and self.tracker.is_reading():
                        self.tracker.guessed = []
                    return False
            if one and len(line.per_step) < 3:
                steps = self.position.loaders.host.steps()
                line.per_step[steps] = line.per_step.get(steps, 0) + 1
                if line.out and (len(line.per_step) > 1 or len(line.out) > _MOST_BEFORE_TRACK):
                    line.out = None
            self.count(line, one)
            return True

    def count(self, line: Line, one: Pass | None) -> None:
        if one:
            self.position.advanced(line.visit, one)
        else:
            self.position.exhausted(line.visit)

    def release(self, line: Line) -> None:
        line.is_freed = True
        if not line.is_tracked:
            self.position.released(line.visit)

    def take_back(self, *, if_unread: bool) -> list[Line]:
        """The passes that a wrapper may have begun as it was built, with no batch counted."""
        lines, self._newest = self._newest, []
        if not lines or not self._is_fresh(lines[-1], if_unread):
            return []
        # One that cycles may have read the rest of a restored pass, and begun the next.
        first, last = lines[0], lines[-1]
        has_cycled = first.first.position and first.visit.has_ended and not last.first.position
        lines = lines if has_cycled and self._is_fresh(first, if_unread) else [last]
        for line in lines:
            line.is_tracked, line.per_step = True, {}
            self.position.give(line.visit, line.first)
        return lines

    def _is_fresh(self, line: Line, if_unread: bool) -> bool:
        if line.out is None or line.restores != line.visit.restores:
            return False
        if line.visit.status in (Status.LEFT, Status.IDLE) or (line.out and if_unread):
            return False
        return set(line.per_step) <= {self.position.loaders.host.steps()}

    def check_loop(self, length: Callable[[], int | None]) -> None:
        """Warn of one that cannot resume exactly. On its thread, as it saves."""
        steps = self.position.loaders.host.steps()
        self._check_read_ahead(length, steps)
        if steps is not None and not self._has_warned:
            with self.position.lock:
                text = self.position.doubt(steps)
            if text:
                self._has_warned = True
                warn(text)

    def _check_read_ahead(self, length: Callable[[], int | None], steps: int | None) -> None:
        with self.position.lock:
            lines = [each for each in self._lines if each.visit.status is Status.OPEN]
        for line in () if self._has_warned else lines:
            taken = [count for step, count in line.per_step.items() if step != steps]
            # The last step of a pass may be short.
            is_uneven = len(taken) > 1 and taken[0] > taken[1]
            is_uneven = is_uneven and (len(line.per_step) > 2 or line.read.position != length())
            if is_uneven or (line.per_step and line.thread != threading.get_ident()):
                self._has_warned = True
                how = "its first step took more batches than its second"
                warn(
                    f"Something reads from the loader ahead of the loop: "
                    f"{how if is_uneven else 'another thread takes the batches'}. A resume would "
                    "skip the batches that wait there. Write `for batch in loader.track(wrapper)`. "
                    "If the loop does train on all that it takes, use loader.track(loader)."
                )
                return


class Tracker:
    """Matches each item of one wrapper to the oldest batch that it has read."""

    def __init__(self, counter: Counter) -> None:
        self._counter, self.loop = counter, counter.loop
        self.lines: deque[Line] = deque()
        self.wrapper: Callable[[], object] = object  # a weak reference, if it can have one
        self.is_inside = self.is_active = False  # the loop is in the wrapper; it iterates that
        self.is_stale = False  # what is out is lost, if the wrapper now begins a pass
        self.guessed: list[Line] = []  # adopted, though they may be peeks of the script's
        self.user: int | None = None  # the id of the loop's newest iterator, while that lives
        self._has_warned = False

    def adopt(self, wrapper: object) -> None:
        """A wrapper may have begun to read before it was tracked."""
        has_not_run = isgenerator(wrapper) and getgeneratorstate(wrapper) == GEN_CREATED
        with self._counter.position.lock:
            is_free = all(line.is_freed for line in self.lines)
            if is_free and (lines := self._counter.take_back(if_unread=has_not_run)):
                self.lines, self.guessed = deque(lines), lines

    def is_reading(self) -> bool:
        """Whether an iterator that is made now is the wrapper's."""
        return self.is_inside or (self.is_active and not self.loop.is_this())

    def is_past_the_loop(self) -> bool:
        """Whether the wrapper is done with a pass that the loop is still in."""
        lines = [line for line in self.lines if line.visit.status is Status.OPEN]
        return any(line.is_freed or (line.out and line.out[-1][0] is None) for line in lines)

    def expect_pass(self) -> None:
        lines, self.guessed = self.guessed, []
        for line in lines:
            if not self.loop.is_this() and line.thread == threading.get_ident():
                continue
            # It was a peek. Had the wrapper's own thread made it, that would be cycling.
            self.lines.remove(line)
            line.is_tracked = False
            for one, restores in line.out or ():
                if restores == line.visit.restores:
                    self._counter.count(line, one)
            self._counter.position.released(line.visit)
        if self.is_stale:
            self.leave()
            self.lines.clear()
            self.is_stale = False

    def count_item(self) -> bool:
        """False if the item is from before a restore."""
        with self._counter.position.lock:
            self.is_stale, self.guessed = False, []
            while self.lines and (out := (line := self.lines[0]).out):
                one, restores = out.popleft()
                if is_current := restores == line.visit.restores:
                    self._counter.count(line, one)
                if one:
                    return is_current
                self.lines.popleft()
            if len(self.lines) > 1:  # the wrapper has left that pass for another
                self._counter.position.released(self.lines.popleft().visit)
                return self.count_item()
        self._warn("more items than it has read batches")
        return True

    def count_end(self) -> bool:
        """False if the wrapper ended with a pass from before a restore."""
        is_current, unused = True, 0
        with self._counter.position.lock:
            while self.lines and (out := self.lines[0].out) and out[-1][0] is None:
                line = self.lines.popleft()
                if is_current := out[-1][1] == line.visit.restores:
                    unused += len(out) - 1
                    self._counter.count(line, None)
                else:
                    self._counter.position.released(line.visit)
        if unused:
            self._warn("fewer items than it has read batches")
        return is_current

    def leave(self) -> None:
        """The loop has let go of the wrapper. The garbage collector may call this."""
        for line in list(self.lines):
            self._counter.position.released(line.visit)

    def _warn(self, fault: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The wrapper in loader.track() gave {fault} from this loader, so a resume will "
                "not be exact. Track only a wrapper that gives one item for each batch, and "
                "filter or regroup outside it."
            )


class Tracked:
    """What ``loader.track(wrapper)`` returns."""

    def __init__(
        self, wrapper: Iterable[Any], counter: Counter, tell: Callable[[Any], None]
    ) -> None:
        self._wrapper, self._counter, self._tell = wrapper, counter, tell
        if counter.tracker is None or counter.tracker.wrapper() is not wrapper:
            counter.tracker = Tracker(counter)
            with contextlib.suppress(TypeError):
                counter.tracker.wrapper = weakref.ref(wrapper)
        self._tracker = counter.tracker
        self._tracker.is_active = True
        counter.loop.claim()
        self._tracker.adopt(wrapper)

    def __len__(self) -> int:
        return len(self._wrapper)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return _TrackedIterator(self)


class _TrackedIterator:
    def __init__(self, tracked: Tracked) -> None:
        self._tracked, self._tracker = tracked, tracked._tracker
        self._start()

    def _start(self) -> None:
        tracker, wrapper = self._tracker, self._tracked._wrapper
        tracker.loop.claim(is_certain=True, is_waiting=True)
        if tracker.user not in (None, id(self)):  # a variable holds the old one until this is made
            tracker.leave()
        tracker.adopt(wrapper)
        tracker.is_active, tracker.user = True, id(self)
        tracker.is_stale = any(line.visit.status is not Status.OPEN for line in list(tracker.lines))
        self._items = self._call(iter, wrapper)
        # An iterator that began no pass just now goes on with what it holds.
        tracker.is_stale &= self._items is not wrapper

    def _call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        tracker = self._tracked._counter.tracker = self._tracker
        tracker.is_inside = True
        try:
            return function(argument)
        finally:
            tracker.is_inside = False

    def __iter__(self) -> "_TrackedIterator":
        return self

    def __len__(self) -> int:
        return len(self._tracked)

    def __next__(self) -> Any:
        tracker = self._tracker
        while True:
            try:
                item = self._call(next, self._items)
            except StopIteration:
                if tracker.count_end() or self._items is self._tracked._wrapper:
                    tracker.leave()
                    raise
                self._start()
                continue
            if tracker.count_item():
                self._tracked._tell(item)
                return item

    def __del__(self) -> None:
        if self._tracker.user == id(self):
            self._tracker.is_active, self._tracker.user = False, None
            self._tracker.leave()
