"""FSDP2's record of each parameter, which holds the gradient until it is reduced."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from safeckpt.torch_private.probe import require

_PURPOSE = "store the gradients that FSDP2 has not reduced yet"
_FIELDS = (
    "sharded_param",
    "unsharded_accumulated_grad",
    "all_gather_outputs",
    "is_dtensor",
    "device",
)


class Record(NamedTuple):
    fields: Any
    group: Any
    whole: torch.Tensor | None  # the gathered parameter, once there was a forward pass

    @property
    def parameter(self) -> Any:
        return self.fields.sharded_param

    @property
    def is_tensor_parallel(self) -> bool:
        return bool(self.fields.is_dtensor)

    @property
    def is_partly_reduced(self) -> bool:
        return self.group._partial_reduce_output is not None

    def gradient(self) -> Any:
        accumulated = self.fields.unsharded_accumulated_grad
        return self.whole.grad if accumulated is None and self.whole is not None else accumulated

    def set_gradient(self, value: torch.Tensor | None) -> None:
        """The next backward pass adds to a copy of ``value``."""
        self.group._partial_reduce_output = None
        if self.whole is not None:
            self.whole.grad = None
        copy = None if value is None else value.to(self.fields.device, copy=True)
        self.fields.unsharded_accumulated_grad = copy


def records(subject: str, module: Any) -> Iterator[Record]:
    """Those of one ``FSDPModule``. Refuses it if any name that a ``Record`` uses is missing."""
    require(subject, _PURPOSE, module, "_get_fsdp_state")
    state = module._get_fsdp_state()
    if (groups := getattr(state, "_fsdp_param_groups", None)) is None:  # an older torch has one
        require(subject, _PURPOSE, state, "_fsdp_param_group")
        groups = [state._fsdp_param_group]
    for group in filter(None, groups):
        require(subject, _PURPOSE, group, "fsdp_params", "_partial_reduce_output")
        for fields in group.fsdp_params[:1]:
            require(subject, _PURPOSE, fields, *_FIELDS)
            require(subject, _PURPOSE, type(fields), "unsharded_param")
        for fields in group.fsdp_params:
            whole = getattr(fields, "unsharded_param", None)
            if whole is None and fields.all_gather_outputs:  # it was gathered, so there must be one
                require(subject, _PURPOSE, fields, "unsharded_param")
            yield Record(fields, group, whole)
