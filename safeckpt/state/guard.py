"""The NaN guard: a dead state is never saved, so retention never trades good ones for it."""

from collections.abc import Iterable

import torch

from safeckpt.errors import NonFiniteError, bullets
from safeckpt.format.collector import collector_paused
from safeckpt.format.memory import slices
from safeckpt.torch_private.tensors import joined

_SUMMABLE = (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)
# Small tensors are joined and looked at together: a call costs more than summing one.
_SMALL, _BATCH = 4096, 256

Item = tuple[str, torch.Tensor, bool]


@collector_paused()
def check_finite(items: Iterable[Item]) -> None:
    """Takes each tensor with its name, and whether an infinity is a fault in it as a NaN is."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Item]] = {}
    for item in items:
        kinds.setdefault((item[1].device, item[1].dtype), []).append(item)
    with torch.no_grad():
        suspects = [item for (_, dtype), some in kinds.items() for item in _suspects(some, dtype)]
        faults = [
            f"{name}: {found}" for name, t, strict in suspects if (found := _fault(t, strict))
        ]
    if faults:
        raise NonFiniteError(
            f"The state is not finite, so it was not saved:\n{bullets(faults)}\n"
            "Older checkpoints are untouched: restore one, or pass allow_nonfinite=True."
        )


def _suspects(items: list[Item], dtype: torch.dtype) -> list[Item]:
    """Those that a quick look does not clear. A sum is 30 times faster than ``isfinite()``."""
    sized = [(item, size) for item in items if (size := item[1].numel())]
    if not sized or not (dtype.is_floating_point or dtype.is_complex):
        return []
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


def _fault(tensor: torch.Tensor, strict: bool) -> str | None:
    nans = infinities = 0
    for part in slices(tensor):
        if part.element_size() == 1 or part.dtype is torch.complex32:
            if "float4" in str(part.dtype):  # it has neither NaN nor infinity
                return None
            part = part.to(torch.complex64 if part.is_complex() else torch.float32)
        nans += int(part.isnan().sum())
        infinities += int(part.isinf().sum()) if strict else 0
    counts = [f"{n:,} {what}" for n, what in ((nans, "NaN"), (infinities, "infinite")) if n]
    return f"{' and '.join(counts)} of {tensor.numel():,} values" if counts else None
