"""What FSDP2 keeps beside its sharded parameters: gradients that it has not reduced yet."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from safeckpt.errors import UnsupportedTypeError
from safeckpt.imported import imported_types
from safeckpt.state.base import Action, Restoring


def _sharded(module: nn.Module) -> list[Any]:
    kinds = imported_types("torch.distributed.fsdp", "FSDPModule")
    if not kinds or not torch.distributed.is_initialized():  # then the walk would be wasted
        return []
    return [each for each in module.modules() if isinstance(each, kinds)]


def reshard(module: nn.Module) -> None:
    """A forward pass may leave whole copies where the parameters were. The next gathers anew."""
    for each in _sharded(module):
        each.reshard()


def _parameters(
    module: nn.Module, named: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, Any, Any]]:
    """The name of each parameter, with FSDP2's records of it and of its group."""
    states = [each._get_fsdp_state() for each in _sharded(module)]
    names = {id(value): key for key, value in named.items()} if states else {}
    for state in states:
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            for record in group.fsdp_params if group else ():
                if id(record.sharded_param) in names:
                    yield names[id(record.sharded_param)], record, group


def capture(name: str, module: nn.Module, named: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """This rank's whole gradients, left by ``set_requires_gradient_sync(False)``."""
    gradients = {}
    for key, record, group in _parameters(module, named):
        gradient = record.unsharded_accumulated_grad
        if gradient is None and hasattr(record, "_unsharded_param"):
            gradient = record._unsharded_param.grad
        is_plain = gradient is None or type(gradient) is torch.Tensor
        if group._partial_reduce_output is not None or not is_plain:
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
    records = {key: (record, group) for key, record, group in _parameters(module, named)}
    for key, value in saved.items():
        fits = key in records and not records[key][0].is_dtensor and not restoring.resized
        if not fits or value.shape != named[key].shape:
            restoring.problems.append(
                f"{name}.{key}: saved in the middle of gradient accumulation, with a gradient "
                "that only FSDP2 on the same number of ranks can go on with"
            )

    def apply() -> None:
        for key, (record, group) in records.items():
            group._partial_reduce_output = None
            if hasattr(record, "_unsharded_param"):
                record._unsharded_param.grad = None
            value = saved[key].to(record.device, copy=True) if key in saved else None
            record.unsharded_accumulated_grad = value  # the next backward pass adds to it

    return apply
