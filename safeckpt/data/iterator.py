"""What ``iter(loader)`` returns."""

import traceback
from typing import TYPE_CHECKING, Any

from safeckpt import hooks
from safeckpt.data.passes import Ticket
from safeckpt.data.places import Pass

if TYPE_CHECKING:
    from safeckpt.data.loader import Batches, DataLoader


class LoaderIterator:
    """Follows its loader: after a restore it goes on from the restored position."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._loader, self._ticket = loader, Ticket()
        self._pass: Pass | None = None
        self._batches: Batches | None = None
        one = loader._epochs.begin(self._ticket)
        if not one.position:  # a resumed pass may yet be exchanged, when a replay ends
            self._open(one)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        passes, ticket = self._loader._passes, self._ticket
        if ticket.ended:
            raise StopIteration
        one = ticket.held or self._loader._epochs.begin(ticket)
        batches = self._batches if one is self._pass else None
        before = one.position, one.cursor
        try:
            batch = next(batches or self._open(one))
        except StopIteration:
            self._batches = None
            passes.exhausted(ticket)
            raise
        except Exception as error:
            if self._loader.num_workers:
                # Torch's frames and a worker's error form a cycle, which would keep this iterator
                # alive past a `break`.
                traceback.clear_frames(error.__traceback__)
            raise
        passes.advanced(ticket, one, before)
        if hooks.observer:
            hooks.observer.on_batch(self._loader, batch)
        return batch

    def __del__(self) -> None:
        self._loader._passes.released(self._ticket)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A loader's iterator cannot be copied. Use loader.state_dict().")

    def _open(self, one: Pass) -> "Batches":
        self._batches = None  # the old workers go first
        self._batches, self._pass = self._loader._open(one), one
        return self._batches
