"""The NaN guard: a dead state is never saved, so retention never trades good ones for it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from safeckpt.errors import NonFiniteError, bullets
from safeckpt.format.collector import collector_paused
from safeckpt.format.memory import slices
from safeckpt.state import dtensor
from safeckpt.torch_private.tensors import joined

_SUMMABLE = (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)
# Small tensors are joined and looked at together: a call costs more than summing one.
_SMALL, _BATCH = 4096, 256
# Building a manager must not cost a pass over the model. Of a larger tensor, only the ends count.
_WHOLE, _END = 1 << 18, 512
_LEARNED = ("weight", "bias")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_FINITE, _NAN, _PLUS, _MINUS = range(4)

Item = tuple[str, torch.Tensor, bool]


class Guard:
    """It lets through each NaN or infinity that the script built in, until that value changes."""

    def __init__(self) -> None:
        #: By the tensor's stored name, a code for each element: as built, and as far as they last.
        self._built: dict[str, torch.Tensor] = {}
        self._left: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def note(self, prefix: str, named: Mapping[str, Any]) -> None:
        """Look at parameters and buffers as they are built. No NaN is meant in one that trains."""
        items, tensors = [], {}
        for key, tensor in named.items():
            is_learned = key.rpartition(".")[2] in _LEARNED and tensor.requires_grad
            if is_learned or key.endswith(_STATISTICS) or (tensor := _local(tensor)) is None:
                continue
            size = tensor.numel()
            if (size > _SMALL and tensor.requires_grad) or not _holds_values(tensor):
                continue
            tensors[key] = tensor
            if size > _WHOLE and tensor.is_contiguous():
                items.append((key, tensor.as_strided((2, _END), (size - _END, 1)), True))
            else:
                items.append((key, tensor, True))
        for key in {item[0] for item in _all_suspects(items)}:
            codes = _all_codes(tensors[key])
            if tensors[key].requires_grad:
                codes[codes == _NAN] = _FINITE
            if codes.any():
                self._built[prefix + key] = self._left[prefix + key] = codes

    def restored(self) -> None:
        """The state may be from before a value changed."""
        self._left = dict(self._built)

    @torch.no_grad()
    def narrow(self, prefix: str, find: Callable[[], Mapping[str, Any]]) -> None:
        """After a restore, what the checkpoint had overwritten is no longer meant."""
        if not any(name.startswith(prefix) for name in self._left):
            return
        for key, tensor in find().items():
            meant = self._left.get(prefix + key)
            if meant is None or (tensor := _local(tensor)) is None:
                continue
            if _holds_values(tensor) and tensor.numel() == len(meant):
                self._left[prefix + key] = meant * (_all_codes(tensor) == meant)

    @collector_paused()
    @torch.no_grad()
    def check(self, items: Iterable[Item], trainable: Mapping[str, bool] | None = None) -> None:
        """Takes each tensor with its name, and whether an infinity is a fault in it as a NaN is."""
        items, left = list(items), self._left
        for name in filter((trainable or {}).get, list(left)):  # it may have been built frozen
            left[name] = left[name] * (left[name] != _NAN)
        suspects = _all_suspects(item for item in items if item[0] not in left)
        suspects += [item for item in items if item[0] in left] if left else []
        if faults := [f"{item[0]}: {found}" for item in suspects if (found := self._fault(*item))]:
            raise NonFiniteError(
                f"The state is not finite, so it was not saved:\n{bullets(faults)}\n"
                "Older checkpoints are untouched: restore one, or pass allow_nonfinite=True."
            )

    def _fault(self, name: str, tensor: torch.Tensor, strict: bool) -> str | None:
        meant, lasting = self._left.get(name), []
        nans = infinities = start = 0
        for part in slices(tensor):
            codes = _codes(part)
            if meant is not None and len(meant) == tensor.numel():
                same = codes == meant[start : (start := start + len(codes))].to(codes.device)
                lasting.append((codes * same).cpu())
                codes = codes * ~same
            nans += int((codes == _NAN).sum())
            infinities += int((codes > _NAN).sum()) if strict else 0
        counts = [f"{n:,} {what}" for n, what in ((nans, "NaN"), (infinities, "infinite")) if n]
        if lasting and not counts:
            self._left[name] = torch.cat(lasting)
        return f"{' and '.join(counts)} of {tensor.numel():,} values" if counts else None


def _local(tensor: torch.Tensor) -> torch.Tensor | None:
    """A plain tensor as it is, or this rank's shard. None for another subclass."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor
    if not dtensor.is_dtensor(tensor) or not (block := dtensor.local_block(tensor)):
        return None
    return block[0].detach().requires_grad_(tensor.requires_grad)


def _holds_values(tensor: torch.Tensor) -> bool:
    """It is dense, and neither on the meta device nor freed."""
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.data_ptr() != 0


def _all_suspects(items: Iterable[Item]) -> list[Item]:
    kinds: dict[tuple[torch.device, torch.dtype], list[Item]] = {}
    for item in items:
        kinds.setdefault((item[1].device, item[1].dtype), []).append(item)
    with torch.autocast("cpu", enabled=False):  # it refuses to join some dtypes
        return [item for (_, dtype), some in kinds.items() for item in _suspects(some, dtype)]


def _suspects(items: list[Item], dtype: torch.dtype) -> list[Item]:
    """Those that a quick look does not clear. A sum is 30 times faster than ``isfinite()``."""
    sized = [(item, size) for item in items if (size := item[1].numel())]
    if not sized or not (dtype.is_floating_point or dtype.is_complex) or "float4" in str(dtype):
        return []  # float4 has neither NaN nor infinity
    if dtype not in _SUMMABLE and dtype is not torch.float16:
        return [item for item, _ in sized]
    small = [item for item, size in sized if size <= _SMALL]
    batches = [[item] for item, size in sized if size > _SMALL]
    batches += [small[at : at + _BATCH] for at in range(0, len(small), _BATCH)]
    totals = []
    for batch in batches:
        tensors = [item[1] for item in batch]
        values = joined(tensors) if tensors[1:] else tensors[0]
        overflows = dtype is torch.float16
        totals.append(torch.sub(*torch.aminmax(values)) if overflows else values.sum())
    clear = torch.stack(totals).isfinite().tolist()  # one wait for the device
    return [item for batch, fine in zip(batches, clear, strict=True) if not fine for item in batch]


def _all_codes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([_codes(part).cpu() for part in slices(tensor)])


def _codes(part: torch.Tensor) -> torch.Tensor:
    """What each element is, in row-major order."""
    if part.element_size() == 1 or part.dtype is torch.complex32:
        part = part.to(torch.complex64 if part.is_complex() else torch.float32)
    codes = part.isinf().to(torch.int8) * _PLUS
    if not part.is_complex():
        codes.masked_fill_(part.isneginf(), _MINUS)
    return codes.masked_fill_(part.isnan(), _NAN).reshape(-1)
