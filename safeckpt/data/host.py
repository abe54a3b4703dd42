"""What a loader needs from whoever holds the rest of the training state."""

from collections.abc import Callable
from typing import Any, Protocol

from safeckpt import rng


class Host(Protocol):
    """Lets the code above the inner loop run again on a mid-epoch resume, and leave no trace."""

    def mark(self) -> Any:
        """A copy of the small state as an epoch starts, in types that a checkpoint can hold."""

    def replay(self, mark: Any) -> Callable[[], None]:
        """Go back to a mark. Calling the result returns to the state as it is now."""


class RandomStateHost:
    """The host of a loader that no manager holds: it knows the global generators alone."""

    def mark(self) -> Any:
        return {"rng": rng.get_global_state()}

    def replay(self, mark: Any) -> Callable[[], None]:
        now = rng.get_global_state()
        rng.set_global_state(mark["rng"])
        return lambda: rng.set_global_state(now)
