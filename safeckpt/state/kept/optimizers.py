"""An optimizer's settings as of a step, and whether its state is still that step's."""

from contextlib import ExitStack
from typing import Any

import torch

from safeckpt.state.base import Captured
from safeckpt.state.copies import leaves
from safeckpt.state.digests import text_of
from safeckpt.state.kept.tensors import Doubt
from safeckpt.state.kept.trees import Copier
from safeckpt.state.optim.groups import settings
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.overlaps import holds
from safeckpt.torch_private.optimizers import saves_otherwise

_USUAL = frozenset({torch.Tensor, type(None), bool, int, float})
_STANDARD = ("state", "param_groups")


class KeptOptimizer:
    def __init__(self, adapter: OptimizerAdapter, copier: Copier) -> None:
        self._adapter, self.name, optimizer = adapter, adapter.name, adapter.local
        groups = adapter.target.param_groups
        self._groups = [
            copier.copy(self.name, {**group, "params": None}) | {"params": [*group["params"]]}
            for group in groups
        ]
        self.parameters = [each for group in groups for each in group["params"]]
        # A wrapper's state dict may be another optimizer's.
        self._is_own = saves_otherwise(optimizer)
        given = optimizer.state_dict() if self._is_own else {}
        #: ``tensors`` are for a ``Watch``.
        self.tensors, self._rest = self._state(given)
        self._own = copier.copy(self.name, {k: v for k, v in given.items() if k not in _STANDARD})
        stored = given.get("param_groups", ()) if optimizer is adapter.target else ()
        self._settings = copier.copy(self.name, list(map(settings, stored)))

    def _state(self, given: dict[str, Any]) -> tuple[list[torch.Tensor], list[str]]:
        entries = given.get("state", self._adapter.local.state).values()
        values = [v for each in entries for v in (each.values() if type(each) is dict else [each])]
        if not _USUAL.issuperset(kinds := set(map(type, values))):
            values = list(leaves(values))
        elif kinds == {torch.Tensor}:
            return values, []
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        return tensors, [text_of(each) for each in values if not isinstance(each, torch.Tensor)]

    def put_back(self, until: ExitStack) -> None:
        tensors, rest = self._state(self._adapter.local.state_dict() if self._is_own else {})
        pairs = zip(tensors, self.tensors, strict=False)
        is_same = all(a is b or (self._is_own and holds(a, b)) for a, b in pairs)
        if not is_same or (len(tensors), rest) != (len(self.tensors), self._rest):
            raise Doubt(f"the state of {self.name} has changed since the last step()")
        groups = self._adapter.target.param_groups
        until.callback(groups.__setitem__, slice(None), list(groups))
        groups[:] = self._groups

    def capture(self) -> Captured:
        captured = self._adapter.capture()
        captured.state |= self._own
        for group, values in zip(captured.state["param_groups"], self._settings, strict=False):
            group |= values
        return captured
