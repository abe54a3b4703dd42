"""Sees the batches of torch's and torchdata's loaders, which have no hook, as a debugger would.

A trace function is told of each Python call, and here follows only a loader's ``__next__``. Unlike
a hook on the model, it sees the batch as the loader made it, and knows which loader that was.
"""

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

_TORCH = "torch.utils.data.dataloader"  # torchdata's iterators call the ``__next__`` in here


class LoaderTracer:
    def __init__(self, tell: Callable[[Any, Any], None]) -> None:
        """``tell`` gets the iterator and the batch."""
        self._tell = tell

    def watch_this_thread(self) -> None:
        if sys.gettrace() is None:  # a debugger or a coverage tool keeps its own
            sys.settrace(self.trace)

    def trace(self, frame: FrameType, event: str, arg: Any) -> Any:
        if frame.f_code.co_name == "__next__" and frame.f_globals.get("__name__") == _TORCH:
            return self._follow
        return None

    def _follow(self, frame: FrameType, event: str, batch: Any) -> Any:
        if event == "return" and batch is not None:  # None also stands for an exception
            self._tell(frame.f_locals["self"], batch)
        return self._follow


def is_inner_loader(frame: FrameType) -> bool:
    """Whether the loader that led to this frame works for another, as torch's does for ours."""
    loaders = [
        each
        for each, _ in traceback.walk_stack(frame)
        if each.f_code.co_name == "__next__"
        and each.f_globals.get("__name__", "").startswith((_TORCH, "safeckpt.data."))
    ]
    return len(loaders) > 1
