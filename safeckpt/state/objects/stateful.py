"""Anything with ``state_dict`` and ``load_state_dict``, and among those the AMP scaler."""

import abc
from typing import Any

from safeckpt.data.loader import DataLoader
from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved, Shared
from safeckpt.state.copies import copied, is_small
from safeckpt.state.replay import refilled, skeleton
from safeckpt.torch_private.stateful import has_started


class HoldsLoaders(abc.ABC):
    """An integration's object that saves training loaders itself."""

    @abc.abstractmethod
    def loaders(self) -> list[DataLoader[Any]]:
        """Those of the moment, for the resume check."""


class StatefulAdapter(Adapter[Any]):
    kind = "stateful"
    keeps_device = True

    def capture(self) -> Captured:
        return Captured(self.target.state_dict())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        return lambda: self.target.load_state_dict(saved.state)

    def mark(self) -> Any:
        state = self.target.state_dict()
        return [copied(state)] if is_small(state) else None

    def rewind(self, mark: Any) -> None:
        self._fill(self.target.state_dict(), mark[0])

    def hold(self) -> Action:
        state = self.target.state_dict()
        live, state = skeleton(state), copied(state)
        return lambda: self._fill(live, state)

    def _fill(self, live: Any, state: Any) -> None:
        self.target.load_state_dict(refilled(live, state, self.shared.tensors()))


class StatefulLoaderAdapter(Adapter[Any]):
    """torchdata's loader. Asking for its state starts a pass, which draws a seed from torch."""

    kind = "stateful"

    def __init__(self, name: str, target: Any, shared: Shared) -> None:
        super().__init__(name, target, shared)
        has_started(name, target)  # it refuses a loader that cannot say

    def minds_being_asked(self) -> bool:
        return not has_started(self.name, self.target)

    def capture(self) -> Captured:
        started, state = has_started(self.name, self.target), self.target.state_dict()
        if not started:  # leave the start, and its draw, to the loop
            self.target.load_state_dict(copied(state))
        return Captured(state, {"started": started})

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        started = saved.notes["started"]

        def apply() -> None:
            self.target.load_state_dict(saved.state)
            if started:  # draw now, before the random state is restored: that run had drawn
                self.target.state_dict()

        return apply


class ScalerAdapter(StatefulAdapter):
    kind = "scaler"

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        if bool(saved.state) != self.target.is_enabled():
            then, now = ("enabled", "disabled") if saved.state else ("disabled", "enabled")
            restoring.problems.append(f"{self.name}: {then} in the checkpoint, {now} now")
        return super().check(saved, restoring)
