"""Non-persistent buffers. They are not stored, so the script must build them as it did before."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from safeckpt.errors import bullets
from safeckpt.format import memory
from safeckpt.state.modules.fit import place

_SAMPLE = 1 << 14


def sample_digest(tensor: torch.Tensor) -> str | None:
    """The dtype and shape, a colon, and a checksum of evenly spaced values."""
    if not place(tensor) or tensor.is_meta or tensor.is_quantized or not tensor.data_ptr():
        return None
    sample = tensor.detach()
    if (size := sample.numel()) > _SAMPLE:
        sample = sample.reshape(-1)[:: size // _SAMPLE | 1]
    hasher = xxhash.xxh3_64()
    for block in memory.blocks(sample):
        hasher.update(block)
    return f"{tensor.dtype}{list(tensor.shape)}:{hasher.hexdigest()}"


def digests(buffers: Mapping[str, torch.Tensor], built: Mapping[str, list[str]]) -> dict[str, Any]:
    """For each buffer, its digest as built and, if that is another, its digest now."""
    found = {}
    for key, buffer in buffers.items():
        if both := list(dict.fromkeys(filter(None, [*built.get(key, ()), sample_digest(buffer)]))):
            found[key] = both
    return found


def notice(prefix: str, saved: Mapping[str, Any], live: Mapping[str, Any]) -> str | None:
    """A cache of another size or dtype is no fault: only values can be garbage."""

    def forms(some: list[str]) -> set[str]:
        return {each.partition(":")[0] for each in some}

    keys = [
        prefix + key
        for key, now in live.items()
        if forms(now) & forms(then := saved.get(key, [])) and not set(now) & set(then)
    ]
    if not keys:
        return None
    return (
        "These non-persistent buffers are not as the saving run built them, and no checkpoint "
        f"holds them:\n{bullets(keys, 4)}\n"
        "Compute them again after to_empty(), which leaves garbage in them. If they are random, "
        "seed them or register them with persistent=True."
    )
