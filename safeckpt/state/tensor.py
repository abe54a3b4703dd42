"""A tensor registered by itself, such as a learned temperature."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved, copy_into, misfit
from safeckpt.state.copies import copied, is_small


class TensorAdapter(Adapter[torch.Tensor]):
    kind = "tensor"

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(self.name, self.target)]

    def capture(self) -> Captured:
        state, trainable = self.target.detach(), self.target.requires_grad
        notes = {
            "requires_grad": trainable,
            "gradients": self.shared.gradients.capture(self._named),
        }
        is_parameter = trainable or isinstance(self.target, torch.nn.Parameter)
        return Captured(state, notes, parameters={id(state): trainable} if is_parameter else {})

    @property
    def _named(self) -> list[tuple[str, torch.Tensor]]:
        return [("tensor", self.target)]

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        for array in (outline.state, *outline.notes["gradients"].values()):
            yield array, self.target

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        gradients, trainable = saved.notes["gradients"], bool(saved.notes["requires_grad"])
        if reason := misfit(saved.state, self.target):
            restoring.problems.append(f"{self.name}: {reason}")
        else:
            named = dict(self._named)
            restoring.problems += self.shared.gradients.problems(self.name, named, gradients)

        def apply() -> None:
            copy_into(self.target, saved.state)
            if self.target.is_leaf:
                self.target.requires_grad = trainable
            self.shared.gradients.apply(self._named, gradients)

        return apply

    def mark(self) -> Any:
        return copied(self.target) if is_small(self.target) else None

    def rewind(self, mark: Any) -> None:
        copy_into(self.target, mark)

    def hold(self) -> Action:
        value, gradients = super().hold(), self.shared.gradients.hold(self._named)

        def undo() -> None:
            value()
            self.shared.gradients.apply(self._named, gradients)

        return undo
