"""A group over ``torch.distributed``.

Every collective call opens with the same small all-reduce, which says what call each rank is in.
So ranks that are in different calls find that out, where they would otherwise wait for each other.
"""

import contextlib
import functools
import math
import pickle
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from safeckpt.distributed.group import Group, Pulse, first
from safeckpt.distributed.link import PATIENT_SHARE, REMEDY, Link, within
from safeckpt.distributed.tiers import Tiers, connect
from safeckpt.errors import CorruptCheckpointError, MismatchError
from safeckpt.torch_private.groups import store_of, timeout_of

T = TypeVar("T")
R = TypeVar("R")
_Link = Link | Tiers

_STEP = "step()"
_RANK_BITS = 24
_QUIET = Pulse(0, 0, 0)
# A pulse takes about a millisecond of processor time, so short steps do not each send one.
_PULSE_MS, _MOST_STEPS = 500, 8


def join(process_group: Any) -> Group:
    initialised = dist.is_available() and dist.is_initialized()
    if process_group == "local" or (process_group is None and not initialised):
        return Group()
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(
            f'process_group is {process_group!r}. Pass a group that this rank is in, "local", '
            "or None for all ranks."
        )
    group = process_group or dist.group.WORLD
    return Ranks(group) if dist.get_world_size(group) > 1 else Group()


class _Failure(NamedTuple):
    rank: int
    error: Exception


class Ranks(Group):
    def __init__(self, group: Any) -> None:
        self.ranks = sorted(dist.get_process_group_ranks(group))
        self.rank, self.size = self.ranks.index(dist.get_rank()), len(self.ranks)
        self._store = within(store_of(group), f"safeckpt/{_code(str(self.ranks))}")
        self._timeout = timeout_of(group)
        # Two, since a background save talks while the training thread sends pulses.
        self._links: dict[str, _Link] = {}
        self._thread = threading.local()
        self._pending: torch.Tensor | None = None
        #: The steps from one pulse to the next, those since the last one, and its time.
        self._stride, self._steps, self._sent = 1, 0, time.monotonic()

    def _link(self, what: str, role: str = "foreground") -> _Link:
        if role not in self._links:
            self._links[role] = connect(what, self._store, self.rank, self.size, self._timeout)
        return self._links[role]

    def in_background(self, work: Callable[[], T]) -> Callable[[], T]:
        link = self._link("async_save()", "background")

        def run() -> T:
            self._thread.link = link
            return work()

        return run

    def regroup(self, what: str, seconds: float) -> bool:
        self.close()  # which frees the ranks that wait for this one in another call
        store, timeout = within(self._store, "regroup"), timedelta(seconds=seconds / PATIENT_SHARE)
        try:
            link = connect(what, store, self.rank, self.size, timeout)
            with contextlib.closing(link):
                self._finish(link, what, self._start(link, what, ()))
        except MismatchError:
            return False
        return True

    def close(self) -> None:
        self._pending, self._steps, self._stride = None, 0, 1
        while self._links:
            self._links.popitem()[1].close()

    def agree(self, what: str, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        own: Exception | None = None
        try:
            result = work()
            report = b"" if result is None else pickle.dumps(result)
        except Exception as error:
            own, report = error, pickle.dumps(_Failure(self.rank, _portable(error)))
        link, (longest, *_) = self._open(what, [len(report)])
        if not longest and decide is first:  # all is well, and nobody has anything to say
            return None  # type: ignore[return-value]
        reports = link.gather(what, report, longest) if longest else [b"\0"] * self.size
        verdict = b""
        if self.rank == 0:
            try:
                results: list[Any] = [pickle.loads(each) if each[0] else None for each in reports]
                verdict = pickle.dumps(_worst(results) or [decide(results)])
            except Exception as error:
                own, verdict = error, pickle.dumps(_Failure(0, _portable(error)))
        outcome = pickle.loads(link.broadcast(what, verdict))
        if not isinstance(outcome, _Failure):
            decision: R = outcome[0]
            return decision
        try:
            raise own if own is not None and outcome.rank == self.rank else _from_rank(*outcome)
        finally:
            own = None  # or a reference cycle keeps the state of a failed save alive

    def everywhere(self, what: str, work: Callable[[], T]) -> T:
        mine: list[T] = []
        self.agree(what, lambda: mine.append(work()), first)
        return mine[0]

    def pulse(self, mine: Pulse) -> Pulse:
        last = self._settle()  # sent a whole step ago
        self._steps += 1
        if self._steps >= self._stride:
            now = time.monotonic()
            pace = math.ceil(1000 * (now - self._sent) / self._steps)
            self._steps, self._sent = 0, now
            self._pending = self._start(self._link(_STEP), _STEP, (*mine, pace))
        return last

    def pulse_now(self, mine: Pulse) -> Pulse:
        return Pulse(*self._open("a save or the end of the with block", mine)[1][:3])

    def _settle(self) -> Pulse:
        if self._pending is None:
            return _QUIET
        pending, stride, self._pending, self._stride = self._pending, self._stride, None, 1
        *values, pace = self._finish(self._link(_STEP), _STEP, pending)
        # From the slowest rank's milliseconds a step, so that all send at the same steps.
        self._stride = max(1, min(2 * stride, _MOST_STEPS, _PULSE_MS // max(pace, 1)))
        return Pulse(*values)

    def _open(self, what: str, values: Sequence[int]) -> tuple[_Link, list[int]]:
        """Wait until every rank is in this call. Gives the largest of each value."""
        link: _Link | None = getattr(self._thread, "link", None)
        if link is None:
            self._settle()
            self._steps, self._stride, link = 0, 1, self._link(what)
        return link, self._finish(link, what, self._start(link, what, values))

    def _start(self, link: _Link, what: str, values: Sequence[int]) -> torch.Tensor:
        call = _code(what) << _RANK_BITS | self.rank
        opening = torch.tensor([call, -call, *values, 0, 0, 0][:6], device="cpu")
        link.start_maximum(opening, what)
        return opening

    def _finish(self, link: _Link, what: str, opening: torch.Tensor) -> list[int]:
        link.wait(what)
        highest, lowest, *values = opening.tolist()
        for call in (highest, -lowest):
            code, rank = divmod(call, 1 << _RANK_BITS)
            if code != _code(what):
                other = _STEP if code == _code(_STEP) else "another call"
                raise MismatchError(
                    f"Rank {self.rank} was in {what} when rank {rank} was in {other}. {REMEDY}"
                )
        return values


@functools.cache
def _code(text: str) -> int:
    return zlib.crc32(text.encode())


def _worst(results: list[Any]) -> _Failure | None:
    failures = [result for result in results if isinstance(result, _Failure)]
    # Corruption leads to a fall back, which no other failure may be hidden behind.
    return min(failures, key=lambda f: isinstance(f.error, CorruptCheckpointError), default=None)


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return (OSError if isinstance(error, OSError) else RuntimeError)(repr(error))
    return error


def _from_rank(rank: int, error: Exception) -> Exception:
    if isinstance(error, OSError) and error.errno is not None:
        error.strerror = f"On rank {rank}: {error.strerror}"
    elif len(error.args) == 1:
        error.args = (f"On rank {rank}: {error}",)
    return error
