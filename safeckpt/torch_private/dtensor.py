"""A DTensor's shard, and the strided placement that FSDP2 makes over tensor parallelism."""

import dataclasses
import sys
from typing import Any

import torch

from safeckpt.torch_private.probe import require


def local(tensor: Any) -> Any:
    """``to_local()``, less its way through autograd."""
    try:
        return tensor._local_tensor
    except AttributeError:
        with torch.no_grad():
            return tensor.to_local()


def with_shard(block: torch.Tensor, like: Any) -> torch.Tensor:
    """Not by ``from_local``, which would move a shard that is offloaded to the mesh's device."""
    held = local(like)
    block = block.to(held.device)
    if block.shape != held.shape:  # a subclass may lack view()
        block = block.view(held.shape)
    try:
        spec = like._spec
        if block.dtype != like.dtype:
            meta = spec.tensor_meta._replace(dtype=block.dtype)
            spec = dataclasses.replace(spec, tensor_meta=meta)
    except AttributeError:  # the public way costs a copy
        result = torch.empty_like(like, dtype=block.dtype, memory_format=torch.contiguous_format)
        local(result).copy_(block)
        return result
    kind = sys.modules["torch.distributed.tensor"].DTensor
    made: torch.Tensor = kind(block, spec, requires_grad=False)
    return made


def split_factor(subject: str, placement: Any) -> int | None:
    """Into how many pieces a shard's dimension was cut before. None if it is not a shard."""
    kind = type(placement)
    if kind.__name__ == "Shard":
        return 1
    if placement.is_replicate() or placement.is_partial() or kind.__module__[:6] != "torch.":
        return None
    require(subject, "tell which values each rank holds", placement, "dim", "split_factor")
    return int(placement.split_factor)
