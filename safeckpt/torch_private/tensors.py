"""Tensors: many at once, changes in place, and those that are not dense arrays."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from safeckpt.torch_private.probe import missing, require

#: Goes up with each change in place. Whoever uses it has called ``require_versions``.
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")

_MAKERS = ("_make_per_tensor_quantized_tensor", "_make_per_channel_quantized_tensor")


def require_versions(subject: str) -> None:
    require(subject, "tell used gradients from pending ones", torch.Tensor, "_version")


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if missing(torch, "_foreach_copy_"):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    else:
        torch._foreach_copy_(targets, sources)


def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """All their values in one flat tensor."""
    if missing(torch, "_utils._flatten_dense_tensors"):
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
    flat: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def sparse_parts(subject: str, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its values and indices as they are. Coalescing would change the order of later sums."""
    if tensor.is_coalesced():
        return tensor.values(), tensor.indices()
    require(subject, "store a sparse tensor that is not coalesced", tensor, "_values", "_indices")
    return tensor._values(), tensor._indices()


def require_quantized(subject: str) -> None:
    require(subject, "read quantized values back exactly", torch, *_MAKERS)


def quantized(values: torch.Tensor, scale: Any, zero: Any, axis: int | None = None) -> torch.Tensor:
    """The tensor that ``values`` are the integers of. With an axis, each channel has its scale."""
    require_quantized("A quantized tensor")
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero)
    return torch._make_per_channel_quantized_tensor(values, scale, zero, axis)


#: What torch itself notes on a tensor: that it is a parameter, a compiler's marks, cached sizes.
_TORCHS_OWN = ("_is_param", "_dynamo_", "_specialize_on", "_sym_", "_has_dynamo_")


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that a script or a library has set."""
    return {name: item for name, item in vars(tensor).items() if not name.startswith(_TORCHS_OWN)}


def plain_view(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a subclass that holds them itself, whatever it does with ``detach()``."""
    return torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
