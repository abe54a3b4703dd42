"""The thread that fills a mirror. Its failures reach training only through a wait."""

import contextlib
import logging
import os
import queue
import threading
import time
import weakref
from collections.abc import Collection, Generator, Hashable, Iterable, Mapping

from safeckpt.engine import at_exit
from safeckpt.engine.mirror.target import Target, tell
from safeckpt.errors import ConflictError, CorruptCheckpointError
from safeckpt.format.notes import Notes
from safeckpt.format.stored import Stored
from safeckpt.policy.retention import Candidate, Retention
from safeckpt.progress import progress_bar
from safeckpt.storage.root import Name, Root

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
_POLL_SECONDS, _SLICE_POLLS = 0.01, 500

_log = logging.getLogger("safeckpt")
#: By process and place, since two threads must not copy one checkpoint.
_running: "weakref.WeakValueDictionary[Hashable, Uploader]" = weakref.WeakValueDictionary()


class Uploader:
    def __init__(self, source: Root, root: Root, retention: Retention) -> None:
        self.root, self.target = root, Target(source, root, retention)
        self._source, self._retention = source, retention
        #: Set once a later writer has taken the mirror over.
        self.conflict: ConflictError | None = None
        #: The source's checkpoints that proved damaged.
        self.damaged: dict[Name, CorruptCheckpointError] = {}
        #: Why the last copy failed, and how many waits had begun when it started.
        self.failure: tuple[Exception, int] | None = None
        #: How many waits have begun, have had the mirror looked at for them, and have ended.
        self._waits = self._waits_checked = self._waits_ended = 0
        self._lock = threading.Lock()  # so that what is chosen for a copy does not expire
        self._wanted: list[Name] = []  # oldest first
        self._lasting: set[Name] = set()
        self._parting: list[Name] = []  # expired, and with notes
        self._done: set[Name] = set()  # by full name: it has them, expired them or cannot get them
        self._copying: Name | None = None
        self._had_latest = False  # whether the last copy was of the latest
        self._sent: list[int] = []  # the pieces of that copy
        self._size = self._polls = 0
        self._thread: threading.Thread | None = None
        self._last_thread: threading.Thread | None = None  # which may still be ending
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def has_rival(self) -> bool:
        """Whether another manager in this process is filling the same mirror."""
        other = _running.get(self._key())
        return other is not None and other is not self and other._thread is not None

    def _key(self) -> Hashable:
        return os.getpid(), self.root.store.identity(self.root.path)

    def offer(
        self, kept: list[Candidate], leaving: Mapping[Name, Notes] = {}
    ) -> tuple[Collection[Name], Collection[Name]]:
        """``kept`` stay in the source, and are to be copied.

        One may be ``leaving`` because of a note, such as an unpin, that the mirror has to get too.
        Returns what is still in use, and all that has yet to be copied.
        """
        lasting = {each.name for each in self._retention.lasting(kept)}
        names = [name for each in kept if (name := Name.parse(each.name))]
        with self._lock:
            self._wanted, self._lasting = names, {n for n in names if str(n) in lasting}
            self._parting = [
                name
                for name, notes in leaving.items()
                if name.full in self._done or name[:2] != self.target.keeper.identity
                if notes.files
            ]
            in_use = [n for n in self._parting if not self.target.has_had(n, leaving[n])]
            in_use += [self._copying] if self._copying else []
            awaited = {*in_use, *self._lacking(names)}
        at_exit.watch(self, self._finish)
        self.start()
        return in_use, awaited

    def _lacking(self, names: Iterable[Name]) -> list[Name]:
        return [name for name in names if name.full not in self._done]

    def start(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            earlier = _running.get(self._key())
            before = earlier._last_thread if earlier else None
            if earlier is not None and earlier is not self:
                earlier.stop()
            _running[self._key()] = self
            self._thread = threading.Thread(
                target=self._run, args=(before,), name="safeckpt-mirror", daemon=True
            )
            self._thread.start()
            self._last_thread = self._thread
        self._wake.put(None)

    def stop(self) -> None:
        """A copy that is under way ends at its next piece."""
        at_exit.forget(self)
        was_running, self._thread = self._thread is not None, None
        self._wake.put(None)
        left = self._lacking(sorted(self._lasting))
        if was_running and left and not self._lacking(self._wanted[-1:]):
            tell(
                f"The mirror has the latest checkpoint, but not yet those of steps "
                f"{', '.join(str(name.step) for name in left[-9:])}, which are only in "
                f"{self._source}. The next job there will copy them."
            )

    def waiting(self, *, everything: bool, progress: bool | None) -> Generator[bool, None, None]:
        """Yields every few seconds until the latest is mirrored. Raises if a new try fails."""

        def pending() -> list[Name]:
            return self._lacking(self._wanted if everything else self._wanted[-1:])

        self._waits += 1
        try:
            if self._wanted:
                self.start()
            while self._wanted and (self._waits_checked < self._waits or pending()):
                self._check(pending())
                yield from self._watch_copy(progress)
            self._check([])
        finally:
            self._waits_ended = self._waits

    def _watch_copy(self, progress: bool | None) -> Generator[bool, None, None]:
        name, sent, seen = self._copying, self._sent, 0
        with progress_bar("Mirroring", self._size, progress if name else False) as advance:
            while True:
                time.sleep(_POLL_SECONDS)
                fresh = sent[seen:]
                seen += len(fresh)
                advance(sum(fresh))
                self._polls += 1
                if not self._polls % _SLICE_POLLS:
                    yield True
                if name is None or self._sent is not sent or self._copying is None:
                    return

    def _check(self, pending: list[Name]) -> None:
        if self.conflict is not None:
            raise ConflictError(*self.conflict.args)
        latest = self._wanted[-1] if self._wanted else None
        if latest in self.damaged:
            raise CorruptCheckpointError(
                f"The latest checkpoint cannot be mirrored: {self.damaged[latest]} Save again."
            )
        if pending and (failure := self.failure) and failure[1] == self._waits:
            what = "the latest state" if latest in pending else f"step {pending[-1].step}"
            text = f"The mirror {self.root} is behind, so {what} is only in {self._source}: "
            text += str(failure[0])
            number = getattr(failure[0], "errno", None)
            raise (OSError(number, text) if number else OSError(text)) from failure[0]

    def _finish(self) -> None:
        for _ in self.waiting(everything=False, progress=None):
            pass

    # The thread.

    def _run(self, before: threading.Thread | None) -> None:
        if before is not None:
            before.join()
        pause, retry_at = FIRST_PAUSE, 0.0
        while self._thread is threading.current_thread():
            waits, failure = self._waits, self.failure
            is_asked = self._waits_checked < waits  # a wait gets one try at once
            rest = retry_at - time.monotonic() if failure and not is_asked else 0
            is_idle = not (self._lacking(self._wanted) or is_asked)
            if rest > 0 or is_idle or self.conflict:
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=rest if rest > 0 else None)
                continue
            try:
                self._copy_next(waits)
            except _Stopped:
                return
            except ConflictError as error:
                self.conflict = error
            except Exception as error:
                pause = min(2 * pause, LONGEST_PAUSE) if failure else FIRST_PAUSE
                retry_at = time.monotonic() + pause
                if not failure:
                    tell(
                        f"The mirror {self.root} is failing: {error} Training goes on, and new "
                        f"checkpoints are only in {self._source} until it has caught up."
                    )
                self.failure = error.with_traceback(None), waits
            finally:
                self._copying, self._waits_checked = None, waits

    def _copy_next(self, waits: int) -> None:
        target = self.target
        held = target.send_notes(self._wanted, self._parting, target.contents())
        self._done = {name.full for name in (*held, *target.keeper.expired, *self.damaged)}
        self._waits_checked = waits
        name = self._choose()
        try:
            if name is not None:
                self._copy(name)
        except CorruptCheckpointError as error:
            assert name is not None
            self.damaged[name] = error
            tell(f"A damaged checkpoint is not mirrored: {error}")
        if self.failure:
            self.failure = None
            _log.warning("The mirror %s works again.", self.root)
        if name is not None:
            self._done.add(name.full)

    def _choose(self) -> Name | None:
        """The latest. But a mirror that is always behind must still get the best, in turns."""
        with self._lock:
            pending = self._lacking(self._wanted)
            is_awaited = self._waits != self._waits_ended or self.failure
            lasting = [name for name in pending if name in self._lasting]
            if self._had_latest and lasting and not is_awaited:
                pending = lasting[:1]
            if pending:
                self._sent, self._copying = [], pending[-1]
                self._had_latest = self._copying == self._wanted[-1]
            return self._copying

    def _copy(self, name: Name) -> None:
        sent, thread = self._sent, threading.current_thread()

        def advance(count: int) -> None:
            if self._thread is not thread:
                raise _Stopped
            sent.append(count)

        stored = Stored(self._source.store, self._source.directory(name))
        self._size = stored.summary.size
        try:
            self.target.receive(name, stored, advance)
        except OSError as error:
            if not self.target.make_room(error):
                raise
            self.target.receive(name, stored, advance)


class _Stopped(BaseException):
    """Nobody waits for the copy any more."""
