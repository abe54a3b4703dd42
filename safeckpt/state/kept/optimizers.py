"""An optimizer's settings as of a step, and whether its state is still that step's."""

from contextlib import ExitStack

import torch

from safeckpt.state.base import Captured
from safeckpt.state.copies import leaves
from safeckpt.state.digests import text_of
from safeckpt.state.kept.modules import are_same
from safeckpt.state.kept.tensors import Doubt
from safeckpt.state.kept.trees import Copier
from safeckpt.state.optim.optimizer import OptimizerAdapter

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
        #: ``tensors`` are for a ``Watch``.
        self.tensors, self._rest = self._state()
        self._own = {}
        if getattr(optimizer.state_dict, "__func__", None) is not torch.optim.Optimizer.state_dict:
            own = {k: v for k, v in optimizer.state_dict().items() if k not in _STANDARD}
            self._own = copier.copy(self.name, own)

    def _state(self) -> tuple[list[torch.Tensor], list[str]]:
        entries = self._adapter.local.state.values()
        values = [v for each in entries for v in (each.values() if type(each) is dict else [each])]
        if not _USUAL.issuperset(kinds := set(map(type, values))):
            values = list(leaves(values))
        elif kinds == {torch.Tensor}:
            return values, []
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        return tensors, [text_of(each) for each in values if not isinstance(each, torch.Tensor)]

    def put_back(self, until: ExitStack) -> None:
        tensors, rest = self._state()
        if not are_same(tensors, self.tensors) or rest != self._rest:
            raise Doubt(f"the state of {self.name} has changed since the last step()")
        groups = self._adapter.target.param_groups
        until.callback(groups.__setitem__, slice(None), list(groups))
        groups[:] = self._groups

    def capture(self) -> Captured:
        captured = self._adapter.capture()
        captured.state |= self._own
        return captured
