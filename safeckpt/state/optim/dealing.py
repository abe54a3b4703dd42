"""State that an optimizer deals over the ranks by a rule of its own, after their number changed."""

from collections import defaultdict
from typing import Any

import torch


class Unclaimed(defaultdict[Any, Any]):
    """An optimizer's ``state``. A parameter's is taken over once this rank asks for it."""

    def __init__(self, held: Any = (), waiting: dict[Any, Any] | None = None) -> None:
        super().__init__(dict, held)
        #: By parameter, on the CPU.
        self.waiting = waiting or {}

    def __missing__(self, key: Any) -> Any:
        found = self.waiting.pop(key, {})
        self[key] = {name: _beside(value, key) for name, value in found.items()}
        return self[key]

    def __contains__(self, key: object) -> bool:
        return key in self.waiting or super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else super().setdefault(key, default)

    def __copy__(self) -> "Unclaimed":
        return Unclaimed(self, dict(self.waiting))


def _beside(value: Any, parameter: torch.Tensor) -> Any:
    return value.to(parameter.device) if torch.is_tensor(value) and value.ndim else value
