"""The training loaders, as Lightning's fetcher reads them: from a place that can be saved."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from safeckpt.data.loader import DataLoader
from safeckpt.data.seeds import reach
from safeckpt.errors import MismatchError, warn
from safeckpt.integrations.loaders import resumable
from safeckpt.integrations.pl import private
from safeckpt.state.objects.stateful import HoldsLoaders

#: Between the epoch numbers of a short loader's passes, when it cycles beside a longer one.
_TURN = 1_000_003


class Dormant:
    """Stands for a loader while Lightning sets it up, which would start its workers and read."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def converted(loader: Any, *, seed: int | None = None) -> Any:
    iterates = getattr(type(loader), "__iter__", None)
    if isinstance(loader, DataLoader) or iterates is data.DataLoader.__iter__:
        return resumable(loader, seed=seed)
    warn(
        f"A {type(loader).__name__} iterates in a way of its own, so a resume reads its epoch "
        "again up to where it was, and is exact only if that gives the same batches. Give its "
        "dataset to a torch DataLoader."
    )
    return loader


def has_own_streams(loader: Any) -> bool:
    """Whether its next pass goes on with random streams that no checkpoint has."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader, DataLoader):
        return False
    parts = ("dataset", "collate_fn", "sampler", "generator")
    return loader.persistent_workers or bool(
        reach.generators({k: getattr(loader, k) for k in parts})
    )


class _Source:
    """One loader within an epoch."""

    def __init__(self, loader: Any, epoch: int, saved: dict[str, Any] | None) -> None:
        self._loader, self._epoch, self._saved = loader, epoch, saved
        self._batches: Iterator[Any] = iter(())
        self.place = {"turn": -1, "taken": 0, "has_ended": False}

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "_Source":
        saved, self._saved, self._batches = self._saved, None, iter(())
        self.place = dict(saved or {"turn": self.place["turn"] + 1, "taken": 0, "has_ended": False})
        skipped = self.place["taken"]
        if self.place["has_ended"]:
            return self
        if isinstance(self._loader, DataLoader):
            self._loader.set_epoch(self._epoch + self.place["turn"] * _TURN)
            skipped -= self._loader.position
        self._batches = iter(self._loader)
        collections.deque(itertools.islice(self._batches, max(skipped, 0)), maxlen=0)
        return self

    def close(self) -> None:
        self._batches = iter(())

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self.place["has_ended"] = True
            raise
        self.place["taken"] += 1
        return batch


class Feed(HoldsLoaders):
    """The combined loader as the fetcher sees it, and one of the manager's objects."""

    def __init__(self, loops: private.Loops) -> None:
        self._loops = loops
        self._sources: list[_Source] = []
        self._fetcher: Any = None
        self._before: Any = None  # where it stood before the batch that the fetcher holds
        #: What was restored, until its epoch begins.
        self.saved: dict[str, Any] | None = None

    def loaders(self) -> list[DataLoader[Any]]:
        return [each for each in self._loops.combined.flattened if isinstance(each, DataLoader)]

    def state_dict(self) -> dict[str, Any]:
        if self.saved:
            return self.saved
        return self._before if private.reads_ahead(self._fetcher) else self._now()

    def _now(self) -> dict[str, Any]:
        loaders = self._loops.combined.flattened
        state = {
            "loaders": [x.state_dict() if isinstance(x, DataLoader) else None for x in loaders]
        }
        if not self._sources:
            return state
        places = [dict(source.place) for source in self._sources]
        return state | {"places": places, "mode": self._mode(), "fetched": self._fetcher.fetched}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state

    def seek(self) -> None:
        """Once the loaders are those that the saved run had."""
        loaders, states = self._loops.combined.flattened, (self.saved or {}).get("loaders")
        if states is not None and len(states) != len(loaders):
            raise MismatchError(
                f"The run was saved with {len(states)} training loaders, and has {len(loaders)} "
                'now. Pass skip=["loader"] to start the data over.'
            )
        for loader, state in zip(loaders, states or (), strict=False):
            if state and isinstance(loader, DataLoader):
                loader.load_state_dict(state)

    def begin(self, fetcher: Any, epoch: int, done: int) -> int | None:
        """``done`` of its batches are behind the run. Returns the fetcher's count, if saved."""
        saved, self.saved, loaders = self.saved or {}, None, self._loops.combined.flattened
        places = saved.get("places") or [None] * len(loaders)
        self._fetcher = fetcher
        self._sources = [_Source(x, epoch, place) for x, place in zip(loaders, places, strict=True)]
        self._mode = private.combine(self._loops.combined, self._sources, saved.get("mode"))
        if not saved:  # a stock checkpoint has no position
            for _ in range(done):
                next(self._loops.combined, None)
        fetcher.setup(self)
        iter(fetcher)
        return saved.get("fetched")

    def end(self) -> None:
        for source in self._sources:
            source.close()
        self._sources, self._fetcher = [], None

    # For the fetcher.

    def __len__(self) -> int:
        return len(self._loops.combined)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        if self._fetcher.length is None:
            self._before = self._now()
        return next(self._loops.combined)

    def reset(self) -> None:
        self.end()
        self._loops.combined.reset()
