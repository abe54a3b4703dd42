"""What FSDP2 keeps beside its sharded parameters: gradients that it has not reduced yet."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from safeckpt.errors import UnsupportedTypeError
from safeckpt.imported import imported_types
from safeckpt.state.base import Action, Restoring
from safeckpt.torch_private import fsdp as private
from safeckpt.torch_private.fsdp import Record


def _sharded(module: nn.Module) -> list[Any]:
    kinds = imported_types("torch.distributed.fsdp", "FSDPModule")
    if not kinds or not torch.distributed.is_initialized():  # then the walk would be wasted
        return []
    return [each for each in module.modules() if isinstance(each, kinds)]


def reshard(module: nn.Module) -> None:
    """A forward pass may leave whole copies where the parameters were. The next gathers anew."""
    for each in _sharded(module):
        each.reshard()


def records(name: str, module: nn.Module, named: Mapping[str, torch.Tensor]) -> dict[str, Record]:
    """FSDP2's record of each parameter, by the parameter's name."""
    found = [record for each in _sharded(module) for record in private.records(name, each)]
    names = {id(value): key for key, value in named.items()} if found else {}
    return {names[key]: record for record in found if (key := id(record.parameter)) in names}


def capture(name: str, module: nn.Module, named: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """This rank's whole gradients, left by ``set_requires_gradient_sync(False)``."""
    gradients = {}
    for key, record in records(name, module, named).items():
        gradient = record.gradient()
        is_plain = gradient is None or type(gradient) is torch.Tensor
        if record.is_partly_reduced or not is_plain:
            raise UnsupportedTypeError(
                f"{name}.{key} has a gradient that FSDP2 has reduced over only a part of its 2-D "
                "mesh, which cannot be stored. Call step() and save() only after a backward pass "
                "that synchronises gradients. Nothing was saved."
            )
        if gradient is not None:
            gradients[key] = gradient
    return gradients


def check(
    name: str,
    module: nn.Module,
    named: Mapping[str, torch.Tensor],
    notes: Mapping[str, Any],
    restoring: Restoring,
) -> Action:
    saved = notes.get("unreduced", {})
    live = records(name, module, named)
    for key, value in saved.items():
        fits = key in live and not live[key].is_tensor_parallel and not restoring.resized
        if not fits or value.shape != named[key].shape:
            restoring.problems.append(
                f"{name}.{key}: saved in the middle of gradient accumulation, with a gradient "
                "that only FSDP2 on the same number of ranks can go on with"
            )

    def apply() -> None:
        for key, record in live.items():
            record.set_gradient(saved.get(key))

    return apply
