"""An optimizer's settings as of a step, and whether its state is still that step's."""

from contextlib import ExitStack
from typing import Any

import torch

from safeckpt.state.kept.modules import are_same
from safeckpt.state.kept.tensors import Doubt, versions
from safeckpt.state.kept.trees import Copier
from safeckpt.state.optim.optimizer import OptimizerAdapter


class KeptOptimizer:
    def __init__(self, adapter: OptimizerAdapter, copier: Copier) -> None:
        self._adapter, groups = adapter, adapter.target.param_groups
        self._groups = [
            copier.copy(adapter.name, {**group, "params": None}) | {"params": [*group["params"]]}
            for group in groups
        ]
        self.parameters = [each for group in groups for each in group["params"]]
        self._state = self._values()
        self._tensors = [each for each in self._state if type(each) is torch.Tensor]
        self._versions = versions(self._tensors)

    def _values(self) -> list[Any]:
        entries = self._adapter.local.state.values()
        return [v for each in entries for v in (each.values() if type(each) is dict else [each])]

    def put_back(self, until: ExitStack) -> None:
        if not are_same(self._values(), self._state) or versions(self._tensors) != self._versions:
            raise Doubt(f"the state of {self._adapter.name} has changed since the last step()")
        groups = self._adapter.target.param_groups
        until.callback(groups.__setitem__, slice(None), list(groups))
        groups[:] = self._groups
