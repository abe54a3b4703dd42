"""Digests of values that are the same in every process."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from safeckpt.data.seeds import reach

_DEPTH = 12


def update(digest: Any, value: Any, depth: int = _DEPTH) -> None:
    """Add what a value holds, and nothing that differs between processes, such as an address."""
    if not depth:
        return
    parts: Any = ()
    if isinstance(value, torch.Tensor):
        digest.update(f"{value.dtype}".encode())
        if value.is_nested:
            parts = value.unbind()
        else:
            dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
            parts = [dense.shape, dense.flatten().clone().view(torch.uint8).numpy().tobytes()]
    elif isinstance(value, np.ndarray | np.generic):
        parts = [value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    elif isinstance(value, bytes | bytearray):
        digest.update(value)
    elif isinstance(value, str | int | float | complex | None):
        digest.update(f"{value!a},".encode())
    elif isinstance(value, Mapping):
        parts = sorted(_digest_of(item, depth - 1) for item in value.items())
    elif isinstance(value, set | frozenset):
        parts = sorted(_digest_of(item, depth - 1) for item in value)
    elif isinstance(value, list | tuple | deque):
        parts = value
    elif hasattr(value, "tobytes"):  # an image
        parts = [value.tobytes()]
    else:
        fields = reach.fields(value)
        parts = [type(value).__name__, {k: v for k, v in fields.items() if not k.startswith("_")}]
    for part in parts:
        update(digest, part, depth - 1)


def _digest_of(value: Any, depth: int) -> bytes:
    digest = xxhash.xxh3_128()
    update(digest, value, depth)
    return digest.digest()


def digest_of(value: Any) -> int:
    return int.from_bytes(_digest_of(value, _DEPTH)[:8], "little")
