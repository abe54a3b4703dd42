"""A digest of a few samples, which tells whether a resumed run reads the same data."""

import copy
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset

from safeckpt.data import reach, workers
from safeckpt.data.mapped import MapReader

_SAMPLES = 4
_SEED = 0x5AFE_C4B7_F1A6_E125
_DEPTH = 12


def fingerprint(loader: DataLoader[Any]) -> str | None:
    """None if the samples cannot be read: a dataset that is broken says so in its first pass."""
    # In a worker if there are any: datasets open their files lazily so that each has its own.
    options = {"num_workers": min(loader.num_workers, 1), "pin_memory": False}
    try:
        [digest] = workers.run(loader, _Reader(loader), [0], _SEED, **options)
    except Exception:
        return None
    return str(digest)


class _Reader(MapReader):
    def __getitem__(self, task: Any) -> str:
        dataset = self.dataset
        if isinstance(dataset, IterableDataset) and not self.in_worker:
            # Reading may use it up. A source that cannot be copied is left alone.
            shared = [v for v in vars(dataset).values() if isinstance(v, torch.Tensor | np.ndarray)]
            self.dataset = dataset = copy.deepcopy(
                dataset, {id(v): v for v in shared if v.nbytes > 2**20}
            )
        streams = self.seeded()
        digest = xxhash.xxh3_128()
        with streams:
            streams.seed(_SEED)
            if isinstance(dataset, IterableDataset):
                items = [[s] if self.batched else s for s in islice(dataset, _SAMPLES)]
            else:
                last = len(dataset) - 1
                indices = sorted({last * i // (_SAMPLES - 1) for i in range(_SAMPLES)})
                items = [self.fetch([i] if self.batched else i) for i in indices]
            for item in items:
                _update(digest, item, _DEPTH)
                with suppress(Exception):  # it may need a whole batch
                    _update(digest, self.collate_fn(item), _DEPTH)
        return digest.hexdigest()


def _update(digest: Any, value: Any, depth: int) -> None:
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
        _update(digest, part, depth - 1)


def _digest_of(value: Any, depth: int) -> bytes:
    digest = xxhash.xxh3_128()
    _update(digest, value, depth)
    return digest.digest()


def digest_of(value: Any) -> int:
    return int.from_bytes(_digest_of(value, _DEPTH)[:8], "little")
