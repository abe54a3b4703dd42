"""Threads hash and write payloads, and one thread reads the devices for them all.

MPS is not thread-safe, and a new thread knows neither the loop's device nor its stream.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any, TypeVar

from safeckpt.format.encode import TensorPayload

T = TypeVar("T")


def reading_devices_here(payloads: Iterable[TensorPayload], work: Callable[[], T]) -> T:
    """Run ``work``, which reads the payloads in any threads. It does not outlive this call."""
    on_devices = [payload for payload in payloads if not payload.tensor.is_cpu]
    if not on_devices:
        return work()
    courier = _Courier()
    try:
        for payload in on_devices:
            payload.relay = courier.relay
        return courier.serve(work)
    finally:
        for payload in on_devices:
            payload.relay = iter


class _Courier:
    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[tuple[Iterator[memoryview], Future[Any]] | None]
        self._orders = queue.SimpleQueue()
        self._gone: Future[Any] = Future()

    def relay(self, blocks: Iterable[memoryview]) -> Iterator[memoryview]:
        source = iter(blocks)
        while True:
            reply: Future[memoryview | None] = Future()
            self._orders.put((source, reply))
            wait([reply, self._gone], return_when=FIRST_COMPLETED)
            if not reply.done():
                raise CancelledError
            if (block := reply.result()) is None:
                return
            yield block

    def serve(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except BaseException as error:
                    outcome.set_exception(error)
                self._orders.put(None)

        try:
            threading.Thread(target=run, name="safeckpt-io").start()
            while order := self._orders.get():
                order[1].set_result(next(order[0], None))
        finally:  # after Ctrl-C or a device's error, the work fails at its next read
            self._gone.set_result(None)
            if not outcome.cancel():
                wait([outcome])
        return outcome.result()
