"""Anything with ``state_dict`` and ``load_state_dict``, and among those the AMP scaler."""

from typing import Any

import torch

from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved, nothing
from safeckpt.state.copies import copied, is_small


class StatefulAdapter(Adapter[Any]):
    kind = "stateful"
    keeps_device = True

    def capture(self) -> Captured:
        return Captured(self.target.state_dict())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        return lambda: self.target.load_state_dict(saved.state)

    def _is_loader(self) -> bool:
        """Asking torchdata's loader for its state starts a pass."""
        return isinstance(self.target, torch.utils.data.DataLoader)

    def mark(self) -> Any:
        if self._is_loader():
            return None
        state = self.target.state_dict()
        return [copied(state)] if is_small(state) else None

    def rewind(self, mark: Any) -> None:
        self.target.load_state_dict(copied(mark[0]))

    def hold(self) -> Action:
        if self._is_loader():
            return nothing
        mark = [copied(self.target.state_dict())]
        return lambda: self.rewind(mark)


class ScalerAdapter(StatefulAdapter):
    kind = "scaler"

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        if bool(saved.state) != self.target.is_enabled():
            then, now = ("enabled", "disabled") if saved.state else ("disabled", "enabled")
            restoring.problems.append(f"{self.name}: {then} in the checkpoint, {now} now")
        return super().check(saved, restoring)
