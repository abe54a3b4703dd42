"""Links between many ranks. gloo opens a socket to every peer, so they connect in blocks."""

import threading
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch

from safeckpt.distributed.link import Link, within

BLOCK = 64


def connect(what: str, store: Any, rank: int, size: int, timeout: timedelta) -> "Link | Tiers":
    return (Link if size <= BLOCK else Tiers)(what, store, rank, size, timeout)


def peers(rank: int, size: int) -> int:
    """How many sockets ``connect`` opens."""
    if size <= BLOCK:
        return size - 1
    block, inside = divmod(rank, BLOCK)
    return min(BLOCK, size - block * BLOCK) - 1 + (0 if inside else peers(block, -(-size // BLOCK)))


class Tiers:
    """As a ``Link``. The first rank of each block speaks for it to the other blocks."""

    def __init__(self, what: str, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        (block, inside), self._size = divmod(rank, BLOCK), size
        count = min(BLOCK, size - block * BLOCK)
        self._near = Link(what, within(store, f"block{block}"), inside, count, timeout)
        blocks = -(-size // BLOCK)
        self._far = None if inside else connect(what, within(store, "top"), block, blocks, timeout)
        self._under_way: Future[None] = Future()
        self._under_way.set_result(None)

    def start_maximum(self, values: torch.Tensor, what: str) -> None:
        outcome = self._under_way = Future()

        def reduce() -> None:
            try:
                for link in filter(None, (self._near, self._far, self._near)):
                    link.start_maximum(values, what)
                    link.wait(what)
                outcome.set_result(None)
            except BaseException as error:
                self.sever()
                outcome.set_exception(error)

        threading.Thread(target=reduce, name="safeckpt-ranks", daemon=True).start()

    def wait(self, what: str) -> None:
        self._or_sever(self._under_way.result)

    def gather(self, what: str, data: bytes, longest: int) -> list[bytearray]:
        def gather() -> list[bytearray]:
            near = b"".join(self._near.gather(what, data, longest))
            blocks = self._far.gather(what, near, longest * BLOCK) if self._far else []
            starts = range(0, longest * BLOCK, longest)
            return [each[at : at + longest] for each in blocks for at in starts][: self._size]

        found: list[bytearray] = self._or_sever(gather)
        return found

    def broadcast(self, what: str, data: bytes) -> bytearray:
        def broadcast() -> bytearray:
            return self._near.broadcast(
                what, bytes(self._far.broadcast(what, data)) if self._far else b""
            )

        found: bytearray = self._or_sever(broadcast)
        return found

    def _or_sever(self, work: Any) -> Any:
        """A failure in one block must reach the others."""
        try:
            return work()
        except BaseException:
            self.sever()
            raise

    def sever(self) -> None:
        for link in filter(None, (self._near, self._far)):
            link.sever()

    def close(self) -> None:
        wait([self._under_way], 2)  # a slower rank may still need our part in it
        for link in filter(None, (self._near, self._far)):
            link.close()
