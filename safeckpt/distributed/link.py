"""A gloo connection of our own between the ranks. torch's registry of groups does not know it.

So it can be made among some ranks without the others, outlives ``destroy_process_group``, and
never mixes with the collectives of training.
"""

import contextlib
import logging
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from safeckpt.errors import MismatchError

REMEDY = (
    "Every rank must build the manager and call restore(), step() and save(), in the same order. "
    'For a manager of one process alone, pass process_group="local".'
)
#: Of the timeout. Ranks that went on training give up at the full one, and cannot say why.
PATIENT_SHARE = 0.9
_REPORT_SECONDS = 30.0
_SLICE = timedelta(seconds=0.5)  # a longer wait would hold up Ctrl-C
_GRACE = timedelta(seconds=2)

_log = logging.getLogger("safeckpt")


def within(store: Any, prefix: str) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


class Link:
    """Making one is collective. Each operation starts at once, and ``wait`` ends it."""

    def __init__(self, what: str, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        self._under_way: Any = None
        with self._attending(what):
            fresh = within(store, self._meet(what, store))
        try:
            self._held = [dist.ProcessGroupGloo(fresh, rank, size, timeout)]
        except RuntimeError as error:
            raise MismatchError(
                f"Every rank came to {what}, but rank {rank} could not connect to the others over "
                f"gloo: {error}\nUnless a rank has just died, set GLOO_SOCKET_IFNAME to the "
                "network interface that the nodes share, as you may have set NCCL_SOCKET_IFNAME."
            ) from error
        # Also at exit: a gloo thread that is still at work when the interpreter ends aborts it.
        self._finalizer = weakref.finalize(self, _hang_up, self._held, os.getpid())

    def _meet(self, what: str, store: Any) -> str:
        """A name that is new to the store, which may hold those of a job from before a restart."""
        if self._rank == 0:
            name = secrets.token_hex(8)
            store.set("offer", name)
            self._poll(what, lambda: store.add(f"{name}/count", 0) == self._size - 1)
            store.set(f"{name}/complete", "")
            return name
        answered: dict[str, bool] = {}  # each offer, and whether this rank was new to it

        def accepted() -> str | None:
            for name, is_new in answered.items():
                if is_new and store.check([f"{name}/complete"]):
                    return name
            if store.check(["offer"]) and (name := store.get("offer").decode()) not in answered:
                answered[name] = store.add(f"{name}/{self._rank}", 1) == 1
                store.add(f"{name}/count", int(answered[name]))
            return None

        found: str = self._poll(what, accepted)
        return found

    def _poll(self, what: str, condition: Callable[[], Any]) -> Any:
        patience = self._patience(what)
        while not (result := condition()):
            time.sleep(min(0.001 + next(patience) / 10, 0.5))
        return result

    def _patience(self, what: str) -> Iterator[float]:
        """The seconds waited so far, until they are too many."""
        started, report = time.monotonic(), _REPORT_SECONDS
        while (
            waited := time.monotonic() - started
        ) < PATIENT_SHARE * self._timeout.total_seconds():
            if waited >= report:
                text = "Rank %d has waited %d s for the other ranks in %s. %s"
                _log.warning(text, self._rank, waited, what, REMEDY)
                report *= 4
            yield waited
        raise MismatchError(
            f"Not every rank came to {what} within the process group's timeout of "
            f"{self._timeout}. {REMEDY}"
        )

    @contextlib.contextmanager
    def _attending(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise MismatchError(
                f"Not every rank took part in {what}: one has died, exited, timed out or closed "
                f"its manager. Its own output says why. {REMEDY}"
            ) from error

    def _gloo(self) -> Any:
        if not self._held:
            raise MismatchError("The manager was closed while it was saving.")
        return self._held[0]

    def start_maximum(self, values: torch.Tensor, what: str) -> None:
        self._under_way = self._gloo().allreduce(values, dist.ReduceOp.MAX)

    def wait(self, what: str) -> None:
        work, patience = self._under_way, self._patience(what)
        try:
            while not work.is_completed():
                next(patience)
                with contextlib.suppress(RuntimeError):
                    work.wait(_SLICE)
        except BaseException:  # else a later call of another rank would pair up with this one
            self.sever()
            raise
        with self._attending(what):
            work.wait()

    def gather(self, what: str, data: bytes, longest: int) -> list[bytearray]:
        """On rank 0 the data of every rank, padded with zeros."""
        received = [bytearray(longest) for _ in range(self._size if self._rank == 0 else 0)]
        mine = _tensor(bytearray(data.ljust(longest, b"\0")))
        outputs = [list(map(_tensor, received))] if received else []
        self._under_way = self._gloo().gather(outputs, [mine], dist.GatherOptions())
        self.wait(what)
        return received

    def broadcast(self, what: str, data: bytes) -> bytearray:
        """Rank 0's data."""
        size = torch.tensor([len(data)], device="cpu")
        self._under_way = self._gloo().broadcast(size, 0)
        self.wait(what)
        buffer = bytearray(data.ljust(int(size)))
        self._under_way = self._gloo().broadcast(_tensor(buffer), 0)
        self.wait(what)
        return buffer

    def sever(self) -> None:
        for gloo in self._held:
            _sever(gloo)

    def close(self) -> None:
        if self._under_way is not None:
            with contextlib.suppress(RuntimeError):  # a slower rank may still need our part in it
                self._under_way.wait(_GRACE)
        self._finalizer()


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


_inherited: list[Any] = []


def _hang_up(held: list[Any], owner: int) -> None:
    gloo = held.pop()
    if os.getpid() != owner:  # a forked loader worker would wait for threads that it does not have
        _inherited.append(gloo)
    else:
        _sever(gloo)  # or its destructor would wait for what is under way


def _sever(gloo: Any) -> None:
    """gloo has no abort. But a receive that times out fails everything, here and on the peers."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                gloo.recv([_tensor(bytearray(1))], peer, 0).wait(timedelta(milliseconds=1))
