"""A pipeline that is not given its shapes runs each stage once more, in each job's first step."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from safeckpt.state.base import Action
from safeckpt.state.modules.adapter import ModuleAdapter
from safeckpt.torch_private import pipelining


def undo_shape_inference(adapters: Sequence[ModuleAdapter]) -> None:
    """After a restore: take back what that pass does to buffers and gradients."""
    if pipelining.PACKAGE in sys.modules:
        _Hook(adapters)


class _Hook:
    """It removes itself at the first real forward pass."""

    def __init__(self, adapters: Sequence[ModuleAdapter] = ()) -> None:
        self._adapters, self._outside_graphs = adapters, torch.compiler.disable(self._look)
        self._undo: list[Action] = []
        # A rank's stages may be the children of one module, which is never called.
        modules = (m for each in adapters for m in (each.target, *each.target.children()))
        self._handles = [
            module.register_forward_pre_hook(self, prepend=True)
            for module in modules
            if not isinstance(module, torch.jit.ScriptModule)
        ]

    def __call__(self, *_: Any) -> None:
        self._outside_graphs()

    def _look(self) -> None:
        if pipelining.is_inferring_shapes():
            self._undo = self._undo or [each.hold() for each in self._adapters]
        elif self._undo or torch.is_grad_enabled():
            actions = [*(handle.remove for handle in self._handles), *self._undo]
            self._adapters, self._undo = (), []
            for action in actions:
                action()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()  # in a copy of the module it does nothing
