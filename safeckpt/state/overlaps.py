"""Live tensors that share memory, so that writing to one changes another."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from safeckpt.state.dtensor import is_dtensor
from safeckpt.torch_private.dtensor import local

K = TypeVar("K")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def dense(tensor: Any) -> torch.Tensor | None:
    """It, or this rank's shard of it, if that is a block of memory."""
    if type(tensor) not in _PLAIN and is_dtensor(tensor):
        tensor = local(tensor)
    is_dense = type(tensor) in _PLAIN and tensor.layout is torch.strided
    return tensor if is_dense and not (tensor.is_nested or tensor.is_quantized) else None


def storage(tensor: Any) -> int:
    """The same for all views of one allocation. 0 where that cannot be told."""
    return 0 if (found := dense(tensor)) is None else found.untyped_storage().data_ptr()


def span(tensor: torch.Tensor) -> int:
    """The number of elements from its first to its last, with those that it steps over."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps)


def _end(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + span(tensor) * tensor.element_size()


def clusters(named: Iterable[tuple[K, Any]]) -> Iterator[dict[K, torch.Tensor]]:
    """Each set of tensors whose ranges of memory overlap."""
    by_storage: dict[int, dict[K, Any]] = {}
    for key, tensor in named:
        if (block := dense(tensor)) is not None and (at := block.untyped_storage().data_ptr()):
            by_storage.setdefault(at, {})[key] = block
    for some in (each for each in by_storage.values() if len(each) > 1):
        found: list[dict[K, torch.Tensor]] = []
        end = 0
        for key, tensor in sorted(some.items(), key=lambda item: item[1].data_ptr()):
            if tensor.data_ptr() >= end:
                found.append({})
            found[-1][key], end = tensor, max(end, _end(tensor))
        yield from (each for each in found if len(each) > 1)


def holds(live: Any, saved: Any) -> bool:
    """Whether a tensor has the very bits of a saved one."""
    a, b = dense(live), dense(saved)
    if a is None or b is None or (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(_bytes(a), _bytes(b))


def conflicts(writes: Mapping[str, tuple[Any, Any]]) -> Iterator[str]:
    """Of pairs of a live tensor and its saved value: those that the others would overwrite."""
    for cluster in clusters((name, live) for name, (live, _) in writes.items()):
        saved = {
            name: value
            for name, live in cluster.items()
            if (value := dense(writes[name][1])) is not None
            if (value.dtype, value.shape) == (live.dtype, live.shape) and all(live.stride())
        }
        if len({(_layout(cluster[name]), _layout(value)) for name, value in saved.items()}) < 2:
            continue  # tied on both sides
        start = min(each.data_ptr() for each in cluster.values())
        scratch = torch.empty(
            max(map(_end, cluster.values())) - start, dtype=torch.uint8, device="cpu"
        )
        views = {name: _in(scratch, cluster[name], start) for name in saved}
        for name, view in views.items():
            view.copy_(saved[name].detach())
        for name, view in views.items():
            if not holds(view, saved[name]):
                other = next(each for each in reversed(views) if each != name)
                yield (
                    f"{name}: it shares memory with {other} now, and differs from it in the "
                    "checkpoint: clone() one of them"
                )


def _layout(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _in(scratch: torch.Tensor, live: torch.Tensor, start: int) -> torch.Tensor:
    flat = scratch[live.data_ptr() - start : _end(live) - start].view(live.dtype)
    return flat.as_strided(live.shape, live.stride())


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8)
