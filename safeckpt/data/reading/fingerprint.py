"""A digest of a few samples, which tells whether a resumed run reads the same data."""

import copy
from contextlib import nullcontext, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset

from safeckpt.data.reading import workers
from safeckpt.data.reading.changes import Watch
from safeckpt.data.reading.mapped import MapReader
from safeckpt.data.seeds import digests

_SAMPLES = 4
_SEED = 0x5AFE_C4B7_F1A6_E125


def fingerprint(loader: DataLoader[Any]) -> str | None:
    """None if the samples cannot be read: a dataset that is broken says so in its first pass."""
    # In a worker if there are any: datasets open their files lazily so that each has its own.
    options = {"num_workers": min(loader.num_workers, 1), "pin_memory": False}
    is_live = not loader.num_workers and not isinstance(loader.dataset, IterableDataset)
    try:
        with Watch.undoing(loader.dataset) if is_live else nullcontext():
            [digest] = workers.run(loader, _Reader(loader), [0], _SEED, **options)
    except Exception:
        return None
    return str(digest)


class _Reader(MapReader):
    def __getitem__(self, job: Any) -> str:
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
                digests.update(digest, item)
                with suppress(Exception):  # it may need a whole batch
                    digests.update(digest, self.collate_fn(item))
        return digest.hexdigest()
