"""A group over ``torch.distributed``. It talks over gloo groups of its own, from any thread."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from safeckpt.distributed.group import Group, Pulse
from safeckpt.errors import CorruptCheckpointError, MismatchError

T = TypeVar("T")
R = TypeVar("R")

_REMEDY = (
    "Every rank must build the manager and call restore(), step() and save(), in the same order. "
    'For a manager of one process alone, pass process_group="local".'
)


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
        self._first, self._timeout = self.ranks[0], _timeout(group)
        with self._attending("the manager's construction"):
            # Two, since a background save talks while the training thread sends pulses.
            self._talk, self._pulses = (
                dist.new_group(self.ranks, self._timeout, "gloo", use_local_synchronization=True)
                for _ in range(2)
            )
        self._pending: tuple[torch.Tensor, Any] | None = None

    def agree(self, what: str, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        own: Exception | None = None
        mine: Any
        try:
            mine = work()
        except Exception as error:
            own, mine = error, _Failure(self.rank, _portable(error))
        reports: Any = [None] * self.size if self.rank == 0 else None
        with self._attending(what):
            dist.gather_object((what, mine), reports, self._first, self._talk)
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [_failure(reports) or (decide([result for _, result in reports]),)]
            except Exception as error:
                own, outcome = error, [_Failure(0, _portable(error))]
        with self._attending(what):
            dist.broadcast_object_list(outcome, self._first, self._talk)
        if not isinstance(outcome[0], _Failure):
            decision: R = outcome[0][0]
            return decision
        rank, failure = outcome[0]
        if own is not None and rank == self.rank:
            raise own
        raise _from_rank(failure, rank)

    def pulse(self, mine: Pulse) -> Pulse:
        last, values = self._pending, torch.tensor(mine, device="cpu")
        with self._attending("step()"):
            work = dist.all_reduce(values, dist.ReduceOp.MAX, self._pulses, async_op=True)
            self._pending = values, work
            if last is None:
                return Pulse(0, 0, 0)
            last[1].wait()  # sent a whole step ago
        return Pulse(*last[0].tolist())

    def pulse_now(self, mine: Pulse) -> Pulse:
        self.pulse(mine)
        assert self._pending is not None
        (values, work), self._pending = self._pending, None
        with self._attending("save()"):
            work.wait()
        return Pulse(*values.tolist())

    @contextlib.contextmanager
    def _attending(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise MismatchError(
                f"Not every rank took part in {what}: one has died, or has not come within the "
                f"process group's timeout of {self._timeout}. {_REMEDY}"
            ) from error


def _timeout(group: Any) -> timedelta:
    with contextlib.suppress(AttributeError, RuntimeError, IndexError):
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
        return timeout
    return timedelta(minutes=10)


def _failure(reports: list[tuple[str, Any]]) -> _Failure | None:
    for rank, (what, _) in enumerate(reports):
        if what != reports[0][0]:
            raise MismatchError(f"Rank 0 is in {reports[0][0]}, rank {rank} in {what}. {_REMEDY}")
    failures = [result for _, result in reports if isinstance(result, _Failure)]
    # Corruption leads to a fall back, which no other failure may be hidden behind.
    return min(failures, key=lambda f: isinstance(f.error, CorruptCheckpointError), default=None)


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return (OSError if isinstance(error, OSError) else RuntimeError)(repr(error))
    return error


def _from_rank(error: Exception, rank: int) -> Exception:
    if isinstance(error, OSError) and error.errno is not None:
        error.strerror = f"On rank {rank}: {error.strerror}"
    elif len(error.args) == 1:
        error.args = (f"On rank {rank}: {error}",)
    return error
