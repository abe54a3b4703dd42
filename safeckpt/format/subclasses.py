"""Tensor subclasses as the plain tensors that they are made of, and back."""

from typing import Any

import torch

from safeckpt.format.tree import ATTRIBUTES, SHAPE, Parts
from safeckpt.imported import imported_types
from safeckpt.torch_private.tensors import attributes_of, plain_view

_CONTEXT, _STRIDE, _PARAMETER, _GRAD = "~context", "~stride", "~parameter", "~requires_grad"


def is_built_in(value: Any) -> bool:
    """Whether it is a tensor of a class that the format itself knows."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return True
    if isinstance(value, imported_types("torch.distributed.tensor", "DTensor")):
        return True
    return isinstance(value, torch.Tensor) and type(value).__name__ == "NestedTensor"


def _is_wrapper(cls: type) -> bool:
    return hasattr(cls, "__tensor_flatten__")


def refusal(tensor: Any, *, has_slots: bool) -> str | None:
    cls = type(tensor)
    if not _is_wrapper(cls) and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return (
            "Its values cannot be seen: give its class __tensor_flatten__, or pass encode= and "
            "decode= to safeckpt.register_type."
        )
    if has_slots and not _is_wrapper(cls):
        return "Its slots would be lost: pass encode= and decode= to safeckpt.register_type."
    return None


def take_apart(tensor: Any) -> Parts:
    cls, attributes = type(tensor), attributes_of(tensor)
    if _is_wrapper(cls):
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        parts |= {_CONTEXT: context, SHAPE: tuple(tensor.shape), _STRIDE: tensor.stride()}
        rebuilt = vars(put_together(cls, parts))  # what it sets by itself is not stored twice
        attributes = {name: item for name, item in attributes.items() if name not in rebuilt}
    else:
        parts = {"data": plain_view(tensor), SHAPE: tuple(tensor.shape)}
    flags = {_PARAMETER: isinstance(tensor, torch.nn.Parameter), _GRAD: tensor.requires_grad}
    return parts | {key: on for key, on in (flags | {ATTRIBUTES: attributes}).items() if on}


def put_together(cls: Any, parts: Parts) -> torch.Tensor:
    tensor: torch.Tensor
    if type(parts[SHAPE]) is not tuple or set(map(type, parts[SHAPE])) - {int}:
        raise TypeError("its shape is no tuple of sizes")
    if not all(issubclass(type(part), torch.Tensor | None) for part in inner(parts).values()):
        raise TypeError("a part of it is no tensor")
    if _is_wrapper(cls):
        size = torch.Size(parts[SHAPE])
        tensor = cls.__tensor_unflatten__(inner(parts), parts[_CONTEXT], size, parts[_STRIDE])
    else:
        tensor = parts["data"].as_subclass(cls)
    if _PARAMETER in parts and not isinstance(tensor, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, _GRAD in parts)
    elif _GRAD in parts:
        tensor.requires_grad_()
    return with_attributes(tensor, parts.get(ATTRIBUTES, {}))


def inner(parts: Parts) -> Parts:
    """The tensors among the parts."""
    return {name: part for name, part in parts.items() if not name.startswith("~")}


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """Those of a wrapper subclass. Any other tensor has none."""
    if is_built_in(tensor) or not _is_wrapper(type(tensor)):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def with_attributes(tensor: torch.Tensor, attributes: Parts) -> torch.Tensor:
    """None can stand in for a method: whoever called that would run what a file chose."""
    for name, item in attributes.items():
        if not callable(getattr(type(tensor), name, None)):
            vars(tensor)[name] = item
    return tensor
