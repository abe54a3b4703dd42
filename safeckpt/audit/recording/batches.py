"""Sees each batch that a loader hands out, safeckpt's and torch's alike."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from safeckpt.data.iterator import LoaderIterator

_inside = threading.local()


def watch_loaders(tell: Callable[[Any, Any], None]) -> None:
    """``tell`` gets the loader and the batch. A torch iterator knows only its dataset."""
    _watch(LoaderIterator, "_loader", tell)
    _watch(dataloader._BaseDataLoaderIter, "_dataset", tell)


def _watch(iterator: Any, source: str, tell: Callable[[Any, Any], None]) -> None:
    advance = iterator.__next__

    @functools.wraps(advance)
    def watched(self: Any) -> Any:
        if getattr(_inside, "loader", False):  # one loader that works through another
            return advance(self)
        _inside.loader = True
        try:
            batch = advance(self)
        finally:
            _inside.loader = False
        tell(getattr(self, source), batch)
        return batch

    iterator.__next__ = watched
