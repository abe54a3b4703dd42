"""What a loader needs from whoever holds the rest of the training state."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch.distributed as dist

from safeckpt import rng


class Host(Protocol):
    """The manager's side of ``safeckpt.data.loader.attach``."""

    def world(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""

    def steps(self) -> int | None:
        """The run's step count, if it has one."""

    def objects(self) -> Iterable[object]:
        """What the host saves itself, so that a loader leaves it alone."""

    def mark(self) -> Any:
        """A copy of the small state as an epoch starts, in types that a checkpoint can hold."""

    def replay(self, mark: Any) -> Callable[[], None]:
        """Go back to a mark. Calling the result returns to the state as it is now."""

    def changed_since(self, mark: Any) -> list[str]:
        """The names of the small state that differs from a mark. Modules' modes do not count."""


class NoManager:
    """The host of a loader that no manager holds: it knows the global generators alone."""

    def world(self) -> tuple[int, int]:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return 0, 1

    def steps(self) -> int | None:
        return None

    def objects(self) -> Iterable[object]:
        return ()

    def mark(self) -> Any:
        return {"rng": rng.get_global_state()}

    def replay(self, mark: Any) -> Callable[[], None]:
        now = rng.get_global_state()
        rng.set_global_state(mark["rng"])
        return lambda: rng.set_global_state(now)

    def changed_since(self, mark: Any) -> list[str]:
        return []  # it has no steps, so no save lands inside one
