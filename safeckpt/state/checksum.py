"""A tensor's checksum that is the same however the tensor is sharded, and on any device.

It is the sum, modulo 2**64, of each element's bits times one weight for each of its coordinates.
So the checksums of blocks add up to that of the whole. docs/format.md defines it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from safeckpt.format import memory, shards
from safeckpt.state import dtensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_MASK = 2**64 - 1
# Elements at a time: few enough for a CPU's cache, and enough to keep an accelerator busy.
_CPU_STEP, _DEVICE_STEP = 1 << 16, 1 << 23


class Part(NamedTuple):
    """What one rank holds of a tensor."""

    box: shards.Box
    whole: int  # the number of elements on all ranks together
    total: int


#: By key. None stands for a tensor that has no checksum, or none to compare.
Parts = dict[str, Part | None]
#: Runs the first on each rank and the second over their results, as ``Group.agree`` does.
Agree = Callable[[Callable[[], Any], Callable[[list[Any]], Any]], Any]


def _arrays(tensor: Any) -> list[torch.Tensor] | None:
    """The dense arrays that this rank holds of a tensor. None if it is not made of such."""
    if dtensor.is_dtensor(tensor):
        local = dtensor.local_block(tensor)
        return None if local is None else _arrays(local[0])
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [_arrays(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return None if None in inner else [array for some in inner for array in some or ()]
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    return [tensor] if tensor.data_ptr() or not tensor.numel() else None  # else it was freed


def measure(tensor: Any, *, on_host: bool = False) -> Part | None:
    """``on_host`` is slower, and needs no memory on the tensor's device."""
    if (arrays := _arrays(tensor)) is None:
        return None
    arrays = [each.cpu() for each in arrays] if on_host else arrays
    box = shards.whole(tensor.shape)
    if dtensor.is_dtensor(tensor) and (local := dtensor.local_block(tensor)):
        box = local[1]
    starts = [each.start for each in box]
    if len(arrays) == 1 and (arrays[0].shape == shards.extent(box) or not all(box)):
        total = _sum(arrays[0], starts)
    elif box == shards.whole(tensor.shape):  # a subclass, such as a quantized weight
        total = sum(_sum(array[None], [at] + [0] * array.ndim) for at, array in enumerate(arrays))
    else:
        return None
    return Part(box, math.prod(tensor.shape), total & _MASK)


def quick_digest(tensor: Any) -> int | None:
    """Tells sooner than ``measure`` whether bytes in main memory have changed. None for others."""
    arrays = _arrays(tensor)
    if arrays is None or not all(array.is_cpu for array in arrays):
        return None
    hasher = xxhash.xxh3_128()
    for array in arrays:
        for block in memory.blocks(array) if array.numel() else ():
            hasher.update(block)
    return hasher.intdigest()


@torch.no_grad()
def fingerprints(arrays: Sequence[torch.Tensor]) -> list[int]:
    """The checksums of dense arrays, each taken on its own device, with one wait for a device."""
    totals: dict[torch.device, dict[int, torch.Tensor]] = {}
    for index, array in enumerate(arrays):
        totals.setdefault(array.device, {})[index] = _total(array, [0] * array.ndim)
    found: dict[int, int] = {}
    for some in totals.values():
        found.update(zip(some, torch.stack(list(some.values())).tolist(), strict=True))
    return [found[index] for index in range(len(arrays))]


def combine(ranks: list[Parts]) -> dict[str, str]:
    """The checksums of the tensors that these ranks hold whole, with no replica that differs."""
    found = {}
    for key in ranks[0]:
        held = {each.get(key) for each in ranks}
        parts = [part for part in held if part]
        covered = sum(math.prod(shards.extent(part.box)) for part in parts)
        if None not in held and covered == parts[0].whole:
            found[key] = f"{sum(part.total for part in parts) & _MASK:016x}"
    return found


def over_meshes(tensors: Mapping[str, Any]) -> Agree:
    """Among the ranks that share these tensors, for a caller who has no manager."""
    return lambda work, decide: decide(dtensor.gathered(work(), tensors.values()))


def _sum(array: torch.Tensor, starts: list[int]) -> int:
    return int(_total(array, starts))


def _total(array: torch.Tensor, starts: list[int]) -> torch.Tensor:
    """Of a block whose first element has the coordinates ``starts``."""
    total = torch.zeros((), dtype=torch.int64, device=array.device)
    if not array.numel():
        return total
    array = array.resolve_conj().resolve_neg()
    if not array.ndim:
        array, starts = array[None], [0]
    if array.element_size() in _WORDS:
        words = array.view(_WORDS[array.element_size()])
    else:
        words, starts = array.unsqueeze(-1).view(torch.int32), [*starts, 0]
    for block, at in _blocks(words, starts, _CPU_STEP if array.is_cpu else _DEVICE_STEP):
        for axis in reversed(range(block.ndim)):
            block = (block * _weights(axis, at[axis], block.shape[axis], array.device)).sum(-1)
        total += block
    return total


def _blocks(
    words: torch.Tensor, starts: list[int], most: int
) -> Iterator[tuple[torch.Tensor, list[int]]]:
    if words.numel() <= most:
        yield words, starts
        return
    axis = next(axis for axis, size in enumerate(words.shape) if size > 1)
    rows = max(1, most * words.shape[axis] // words.numel())
    parts: Iterable[torch.Tensor] = words.split(rows, axis)
    for index, part in enumerate(parts):
        at = [*starts[:axis], starts[axis] + index * rows, *starts[axis + 1 :]]
        yield from _blocks(part, at, most)


def _weights(axis: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    if start + count <= _CPU_STEP * 2:
        return _first_weights(axis, device)[start : start + count]
    return _mixed(axis, start, count).to(device)


@functools.cache
def _first_weights(axis: int, device: torch.device) -> torch.Tensor:
    return _mixed(axis, 0, _CPU_STEP * 2).to(device)


def _mixed(axis: int, start: int, count: int) -> torch.Tensor:
    """SplitMix64's outputs, made odd so that no change to one element can cancel."""
    x = np.arange(start + 1, start + count + 1, dtype=np.uint64) + np.uint64(axis << 48)
    x *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(((x ^ (x >> np.uint64(31))) | np.uint64(1)).view(np.int64))
