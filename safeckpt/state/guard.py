"""The NaN guard: a dead state is never saved, so retention never trades good ones for it."""

from collections.abc import Iterable

import torch

from safeckpt.errors import NonFiniteError, bullets
from safeckpt.format.memory import slices

_SUMMABLE = (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)


def check_finite(tensors: Iterable[tuple[str, torch.Tensor, bool]]) -> None:
    """Takes each tensor with its name, and whether an infinity is a fault in it as a NaN is."""
    sums: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    summed: dict[tuple[torch.device, torch.dtype], list[tuple[str, torch.Tensor, bool]]] = {}
    suspects = []
    with torch.no_grad():
        for item in tensors:
            tensor = item[1]
            if (dtype := tensor.dtype) in _SUMMABLE:
                total = tensor.sum()  # 30 times faster than isfinite(), and clears nearly all
            elif dtype is torch.float16 and tensor.numel():
                total = torch.sub(*torch.aminmax(tensor))  # its sum would overflow
            else:
                if tensor.numel() and (dtype.is_floating_point or dtype.is_complex):
                    suspects.append(item)
                continue
            key = (tensor.device, dtype)
            sums.setdefault(key, []).append(total)
            summed.setdefault(key, []).append(item)
        for key, totals in sums.items():  # one wait for each device
            clear = torch.stack(totals).isfinite().tolist()
            suspects += [item for item, fine in zip(summed[key], clear, strict=True) if not fine]
        faults = [
            f"{name}: {found}" for name, t, strict in suspects if (found := _fault(t, strict))
        ]
    if faults:
        raise NonFiniteError(
            f"The state is not finite, so it was not saved:\n{bullets(faults)}\n"
            "Older checkpoints are untouched: restore one, or pass allow_nonfinite=True."
        )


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
