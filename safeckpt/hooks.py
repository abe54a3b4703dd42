"""The one way to watch every manager and loader of a process from outside. The audit uses it."""

import abc
import os
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from safeckpt.checkpoint import Checkpoint
    from safeckpt.data.loader import DataLoader
    from safeckpt.distributed.group import Group
    from safeckpt.manager import CheckpointManager
    from safeckpt.state.registry import Registry
    from safeckpt.storage.root import Root

#: In the processes that an audit has started, it names the directory of their run.
AUDIT_VARIABLE = "SAFECKPT_AUDIT"

#: What a location is wanted for: as a manager's root, to read from, or to write one file to.
Use = Literal["root", "read", "write"]


class Comparable(abc.ABC):
    """An integration's object whose ``state_dict()`` has times and paths among its values."""

    @abc.abstractmethod
    def compared(self) -> Any:
        """What two runs of a script must agree on."""


class Observer:
    """Unlike a ``Callback``, it needs no change to the script, and sees each of its calls."""

    def stand_in(self, location: str, use: Use) -> str | None:
        """A local path to use in place of a location, which is spelled out and has no secrets."""
        return None

    def on_build(
        self, manager: "CheckpointManager", root: "Root", registry: "Registry", group: "Group"
    ) -> None:
        """After a manager is built."""

    def before_restore(self, manager: "CheckpointManager", which: Any) -> Any:
        """What to restore, given what the script asks for."""
        return which

    def on_restore(self, manager: "CheckpointManager", checkpoint: "Checkpoint | None") -> None:
        """As ``restore()`` returns."""

    def on_step(self, manager: "CheckpointManager", *, has_saved: bool) -> None:
        """As ``step()`` returns."""

    def on_save_call(self, manager: "CheckpointManager") -> None:
        """As ``save()`` or ``async_save()`` returns."""

    def on_batch(self, loader: "DataLoader[Any]", batch: Any, /) -> None:
        """As safeckpt's loader hands out a batch, on the thread that takes it."""


class _AuditShutOut(Observer):
    """Until the audit has put its own observer here, no location is safe to open."""

    def stand_in(self, location: str, use: Use) -> str | None:
        raise RuntimeError(
            f"safeckpt audit started this Python and could not get into it, so it would use the "
            f"real root. {location} was not opened. Keep the audit's entry in PYTHONPATH, and "
            "leave out Python's -I, -E and -S."
        )


#: Set it before the first manager is built.
observer: Observer | None = _AuditShutOut() if os.environ.get(AUDIT_VARIABLE) else None
