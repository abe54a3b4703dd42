"""From the loader that a script gave its framework to one that resumes."""

from typing import Any

from torch.utils import data

from safeckpt.data.loader import DataLoader


def resumable(loader: data.DataLoader[Any], *, seed: int | None = None) -> DataLoader[Any]:
    """A ``safeckpt.DataLoader`` with this loader's arguments, or the loader itself if it is one.

    Without ``seed``, one is drawn from the loader's generator or from torch's global one.
    """
    return loader if isinstance(loader, DataLoader) else DataLoader.from_loader(loader, seed=seed)
