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
    undo: list[Action] = []

    def before_forward(*_: Any) -> None:
        if pipelining.is_inferring_shapes():
            undo.extend(each.hold() for each in (() if undo else adapters))
        elif undo or torch.is_grad_enabled():
            for action in (*(hook.remove for hook in hooks), *undo):
                action()

    # A rank's stages may be the children of one module, which is never called.
    modules = (m for each in adapters for m in (each.target, *each.target.children()))
    hooks = [
        module.register_forward_pre_hook(torch.compiler.disable(before_forward), prepend=True)
        for module in modules
        if pipelining.PACKAGE in sys.modules and not isinstance(module, torch.jit.ScriptModule)
    ]
