"""What ``iter(loader)`` returns."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from safeckpt.data.position.points import Pass
from safeckpt.data.position.tracking import Counter, Line


class Opens(Protocol):
    """The loader, as its iterators see it."""

    num_workers: int
    _counter: Counter

    def __len__(self) -> int: ...

    def _open(self, one: Pass, limit: int | None) -> tuple[Pass, Any]: ...


class LoaderIterator:
    """Follows its loader: after a restore it goes on from the restored position."""

    def __init__(self, loader: Opens, limit: int | None, tell: Callable[[Any], None]) -> None:
        self._loader, self._limit, self._tell = loader, limit, tell
        self._line: Line | None = None
        self._batches: Any = None
        self._has_ended = False
        line = self._line = loader._counter.begin()
        self._restores = -1  # the visit's, when the batches were opened
        if not line.read.position:  # a resumed pass may yet be exchanged, when a replay ends
            self._open(line)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader) if self._limit is None else min(len(self._loader), self._limit)

    def __next__(self) -> Any:
        counter, line = self._loader._counter, self._line
        if self._has_ended or line is None:
            counter.position.pace.asked_again(counter.position)
            raise StopIteration
        if line.restores != line.visit.restores:
            counter.follow_restore(line)
        try:
            if self._limit is not None and line.read.position >= self._limit:
                raise StopIteration
            if self._restores != line.restores:
                self._open(line)
            batch, position, cursor = next(self._batches)
        except StopIteration:
            self._batches, self._has_ended = None, True
            counter.report(line, None)
            raise
        except Exception as error:
            if self._loader.num_workers:
                # Torch's frames and a worker's error form a cycle, which would keep this iterator
                # alive past a `break`.
                traceback.clear_frames(error.__traceback__)
            raise
        last = line.read
        if counter.report(line, Pass(last.epoch, last.turn, position, cursor, last.changes)):
            self._tell(batch)
        return batch

    def __del__(self) -> None:
        if self._line is not None:
            self._loader._counter.release(self._line)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A loader's iterator cannot be copied. Use loader.state_dict().")

    def _open(self, line: Line) -> None:
        self._batches = None  # the old workers go first
        began, self._batches = self._loader._open(line.read, self._limit)
        self._loader._counter.opened(line, began)
        self._restores = line.restores


class Taken:
    """What ``loader.take(n)`` returns."""

    def __init__(self, loader: Any, limit: int) -> None:
        self._loader, self._limit = loader, limit

    def __iter__(self) -> Iterator[Any]:
        return self._loader._iterate(self._limit)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return min(len(self._loader), self._limit)
