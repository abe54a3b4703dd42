"""A tensor registered by itself, such as a learned temperature."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from safeckpt.state.base import (
    Action,
    Adapter,
    Captured,
    Restoring,
    Saved,
    Shared,
    copy_into,
    misfit,
    nothing,
)
from safeckpt.state.copies import copied, is_small
from safeckpt.state.trainables import Trainables


class TensorAdapter(Adapter[torch.Tensor]):
    kind = "tensor"

    def __init__(self, name: str, target: torch.Tensor, shared: Shared) -> None:
        super().__init__(name, target, shared)
        self._named = {"tensor": target}
        self._trainables = Trainables(name, self._named, shared.gradients)
        shared.guard.note("", {name: target})

    def after_restore(self) -> None:
        self.shared.guard.narrow("", lambda: {self.name: self.target})

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(self.name, self.target)]

    def capture(self) -> Captured:
        state, trainable = self.target.detach(), self.target.requires_grad
        is_parameter = trainable or isinstance(self.target, torch.nn.Parameter)
        parameters = {id(state): trainable} if is_parameter else {}
        return Captured(state, self._trainables.capture(self._named), parameters=parameters)

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        for array in (outline.state, *outline.notes["gradients"].values()):
            yield array, self.target

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        if reason := misfit(saved.state, self.target):
            restoring.problems.append(f"{self.name}: {reason}")
            return nothing
        restoring.writes[self.name] = self.target, saved.state
        apply_trainables = self._trainables.check(self._named, saved.notes, restoring)

        def apply() -> None:
            copy_into(self.target, saved.state)
            apply_trainables(self._named)

        return apply

    def mark(self) -> Any:
        return copied(self.target.detach()) if is_small(self.target) else None

    def rewind(self, mark: Any) -> None:
        if not misfit(mark, self.target):  # the mark may be older than a restore that skipped it
            copy_into(self.target, mark)

    def hold(self) -> Action:
        undo_value, undo_trainables = super().hold(), self._trainables.hold(self._named)

        def undo() -> None:
            undo_value()
            undo_trainables(self._named)

        return undo
