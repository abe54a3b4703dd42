"""Running I/O jobs side by side."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Apply ``function`` to each item, and return the results in order.

    The first failure stops new jobs and is raised once the running ones have ended, so no job
    outlives the call. The threads are not pooled: a pool would not survive a fork, and would
    refuse work during interpreter exit.
    """
    if threads <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    failures: list[BaseException] = []
    waiting = list(enumerate(items))[::-1]

    def work() -> None:
        while not failures:
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                failures.append(error)

    helpers: list[threading.Thread] = []
    try:
        for _ in range(min(threads, len(items)) - 1):
            helper = threading.Thread(target=work, name="safeckpt-io")
            try:
                helper.start()
            except RuntimeError:  # no thread is to be had: the others do its share
                break
            helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # or a reference cycle keeps the jobs' buffers alive
    return [results[index] for index in range(len(items))]
