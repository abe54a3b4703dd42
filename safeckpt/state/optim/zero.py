"""``ZeroRedundancyOptimizer``. It is stored as its inner optimizer would be, and never gathered."""

from typing import Any

import torch
from torch.optim import Optimizer

from safeckpt.errors import UnsupportedTypeError
from safeckpt.state.base import Shared
from safeckpt.state.optim.groups import Group, assign, settings
from safeckpt.state.optim.optimizer import OptimizerAdapter


class ZeroAdapter(OptimizerAdapter):
    deals_by_itself = True

    def __init__(self, name: str, target: Any, shared: Shared) -> None:
        if not isinstance(getattr(target, "optim", None), Optimizer):
            raise UnsupportedTypeError(
                f"{name} is a ZeroRedundancyOptimizer with overlap_with_ddp=True, which has no "
                "state to restore into before it has stepped. Turn that off."
            )
        super().__init__(name, target, shared)

    @property
    def local(self) -> Optimizer:
        return self.target.optim  # type: ignore[attr-defined, no-any-return]

    def _state_dict(self) -> dict[str, Any]:
        groups = self.target.param_groups
        index = {id(p): at for at, p in enumerate(p for group in groups for p in group["params"])}
        own = [index[id(each)] for group in self.local.param_groups for each in group["params"]]
        state = self.local.state_dict()
        packed = [group | {"params": [index[id(p)] for p in group["params"]]} for group in groups]
        moments = {own[k] if type(k) is int else k: value for k, value in state["state"].items()}
        return state | {"state": moments, "param_groups": packed}

    def _load(
        self, state: dict[str, Any], groups: list[Group], tensors: dict[str, torch.Tensor]
    ) -> None:
        super()._load(state, groups, tensors)
        for live, group in zip(self.target.param_groups, groups, strict=True):
            assign(live, settings(group))
