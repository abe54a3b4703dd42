"""The one way to watch every manager and loader of a process from outside. The audit uses it."""

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from safeckpt.checkpoint import Checkpoint
    from safeckpt.distributed.group import Group
    from safeckpt.manager import CheckpointManager
    from safeckpt.state.registry import Registry
    from safeckpt.storage.root import Root

#: What a location is wanted for: as a manager's root, to read from, or to write one file to.
Use = Literal["root", "read", "write"]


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

    def on_step(self, manager: "CheckpointManager") -> None:
        """As ``step()`` returns."""

    def on_save_call(self, manager: "CheckpointManager") -> None:
        """As ``save()`` or ``async_save()`` returns."""


#: Set it before the first manager is built.
observer: Observer | None = None
