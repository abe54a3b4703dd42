"""The mean of several state dicts, one tensor at a time."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch

from safeckpt.catalog import read_from, still_at
from safeckpt.errors import (
    CorruptCheckpointError,
    MismatchError,
    UnsupportedTypeError,
    bullets,
    warn,
)
from safeckpt.format import subclasses
from safeckpt.format.left_out import LeftOut
from safeckpt.format.tree import SHAPE
from safeckpt.state.copies import leaves
from safeckpt.storage.base import Store
from safeckpt.torch_private.modules import METADATA
from safeckpt.weights.keys import parts_under, some_keys, unwrapped
from safeckpt.weights.sources import Weights, in_checkpoint, refuse_local
from safeckpt.weights.unread import Node, read, shape_of

_BLOCK = 1 << 16  # elements, so that the temporaries stay in the processor's cache
_PLAIN = (torch.Tensor, torch.nn.Parameter)

#: A source's name, and what reads one of its values.
_Reader = tuple[str, Callable[[], Any]]


class _Source:
    def __init__(self, weights: Weights, name: str) -> None:
        self._name, self.where = name, weights.where
        self._open(weights)

    def _open(self, weights: Weights) -> None:
        if weights.notes.get("local"):
            refuse_local(weights.stored, self._name)
        parts = list(parts_under(weights.state, weights.rest))
        if not parts or not parts[0]:
            raise MismatchError(
                f"{self.where} has nothing under {self._name!r}. Pass name= the key or the prefix "
                f"that the weights are under. It has {some_keys(weights.state)}."
            )
        self.state, self._stored = unwrapped(parts[0]), weights.stored

    def read(self, key: str) -> Any:
        try:
            value = read({key: self.state[key]}, progress=False)[key]
        except CorruptCheckpointError:
            stored = self._stored
            store = cast(Store, stored and stored.source)
            if stored is None or (now := still_at(store, stored.path)) == stored.path:
                raise
            self._open(read_from(store, now, "latest", lambda s: in_checkpoint(s, self._name)))
            return self.read(key)
        return value.detach().cpu() if type(value) in _PLAIN else value


def mean_of(found: Sequence[Weights], name: str) -> dict[str, Any]:
    if not found:
        raise ValueError("There is nothing to average: the list of sources is empty.")
    sources = [_Source(weights, name) for weights in found]
    last = sources[-1]
    for source in sources[:-1]:
        _require_alike(source, last)
        # Less batch norm's counters, which are all that .float() would have copied.
        keys = (key for key in source.state if not key.endswith("num_batches_tracked"))
        pairs = [(source.state[k], last.state[k]) for k in keys if torch.is_tensor(last.state[k])]
        if pairs and all(_identity(a) == _identity(b) for a, b in pairs):
            raise ValueError(
                "Two of the dicts hold the very same tensors, as state_dict() gives them for one "
                "model at any time. Copy each when you take it: copy.deepcopy(model.state_dict())."
            )
    mean: dict[str, Any] = OrderedDict()
    if metadata := getattr(last.state, METADATA, None):
        vars(mean)[METADATA] = metadata
    tied: dict[Hashable, Any] = {}
    unequal: list[str] = []
    for key in [key for key, value in last.state.items() if not isinstance(value, LeftOut)]:
        identity = tuple(_identity(source.state[key]) for source in sources)
        if identity not in tied:
            readers = [(each.where, functools.partial(each.read, key)) for each in sources]
            is_borrowed = isinstance(last.state[key], torch.Tensor)
            tied[identity] = _mean(key, readers, unequal, is_borrowed=is_borrowed)
        mean[key] = tied[identity]
    if left_out := [key for key in last.state if key not in mean]:
        warn(
            f"{last.where} was saved with save_frozen=False, so the mean lacks these frozen "
            f"tensors:\n{bullets(left_out, 4)}\nLoad it into that run's model with strict=False."
        )
    if unequal:
        warn(
            "These tensors of integers differ between the sources, and are the last one's. If they "
            "are quantized weights, the mean is wrong: dequantize them first.\n"
            + bullets(unequal, 4)
        )
    return mean


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN and value.layout is torch.strided


def _identity(value: Any) -> Hashable:
    if type(value) is Node:
        return repr(value.tree)
    if _is_plain(value) and value.numel():
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return object()


def _require_alike(one: _Source, last: _Source) -> None:
    problems = []
    for key in {**one.state, **last.state}:
        if key not in one.state or key not in last.state:
            problems.append(f"{key}: only in the {'first' if key in one.state else 'second'}")
        elif LeftOut in (type(a := one.state[key]), type(b := last.state[key])):
            if type(a) is not type(b) or a != b:
                problems.append(f"{key}: left out as frozen, and not the same in both")
        elif shape_of(a) != shape_of(b):
            problems.append(f"{key}: shape {shape_of(a)} in the first, {shape_of(b)} in the second")
    if problems:
        raise MismatchError(
            f"{one.where} and {last.where} hold different models, which have no mean:\n"
            f"{bullets(problems)}"
        )


def _mean(key: str, readers: Sequence[_Reader], unequal: list[str], *, is_borrowed: bool) -> Any:
    *others, (last, read_last) = readers
    value = read_last()
    # A subclass whose class is not imported comes as a dict.
    if type(value) in (list, tuple) or (isinstance(value, dict) and SHAPE not in value):
        return _mean_inside(key, [*((at, read()) for at, read in others), (last, value)], unequal)
    if not (torch.is_tensor(value) or isinstance(value, dict)):
        return value
    value = cast(Any, value)
    is_plain = _is_plain(value)
    is_float = is_plain and (value.is_floating_point() or value.is_complex())
    if not is_plain or value.is_quantized or (is_float and value.element_size() == 1):
        if not all(_equal(read(), value) for _, read in others):
            raise UnsupportedTypeError(
                f"{key} is quantized, sparse or of a tensor subclass, and differs between the "
                "sources, so it has no mean. Average plain floats, and convert the result."
            )
        return value
    if not is_float:
        if value.ndim > 1 and not all(_equal(read(), value) for _, read in others):
            unequal.append(key)
        return value.clone()
    dtype, wide = value.dtype, torch.promote_types(value.dtype, torch.float32)
    mean = value.detach().to(wide, copy=is_borrowed).contiguous()
    for count, (where, read_next) in enumerate(others, 2):
        del value
        value = read_next()
        if not (type(value) in _PLAIN and value.is_floating_point() == dtype.is_floating_point):
            raise MismatchError(f"{key} is {dtype} in {last}, and not in {where}.")
        if value.shape != mean.shape:
            raise MismatchError(f"{key} has another shape in {where} than in {last}.")
        _add(mean, value.detach(), count)
        dtype = max(dtype, value.dtype, key=lambda each: each.itemsize)
    del value
    return mean.to(dtype)


def _mean_inside(key: str, found: list[tuple[str, Any]], unequal: list[str]) -> Any:
    """Of containers, such as the models of a GAN in one file."""
    last, value = found[-1]
    if not any(isinstance(each, torch.Tensor) for each in leaves(value)):
        return value
    places = list(value) if isinstance(value, dict) else list(range(len(value)))
    for where, other in found:
        if (
            type(other) is not type(value)
            or len(other) != len(value)
            or (isinstance(value, dict) and other.keys() != value.keys())
        ):
            raise MismatchError(f"{key} holds other things in {where} than in {last}.")
    mean = copy.copy(value) if isinstance(value, dict) else list(value)
    for at in places:
        readers = [(where, functools.partial(other.__getitem__, at)) for where, other in found]
        mean[at] = _mean(f"{key}.{at}", readers, unequal, is_borrowed=True)
    return tuple(mean) if isinstance(value, tuple) else mean


def _add(mean: torch.Tensor, value: torch.Tensor, count: int) -> None:
    """A running mean cannot overflow, and leaves what is equal everywhere as it is, to the bit."""
    for old, block in zip(
        mean.view(-1).split(_BLOCK), value.reshape(-1).split(_BLOCK), strict=True
    ):
        new = block.to(mean.dtype)
        moved = torch.where(old.isfinite(), old + (new - old) / count, old + new)
        torch.where(new == old, old, moved, out=old)


def _equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if not isinstance(a, torch.Tensor):
        return bool(a == b)
    if inner := subclasses.inner_tensors(a):
        return _equal(inner, subclasses.inner_tensors(b))
    if a.is_quantized:
        return torch.equal(a, b)
    a, b = (each.to_dense().reshape(-1).view(torch.uint8) for each in (a, b))
    return torch.equal(a, b)
