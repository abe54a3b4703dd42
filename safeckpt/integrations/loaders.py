"""From the loader that a script gave its framework to one that resumes."""

from collections.abc import Collection
from typing import Any

from torch.utils import data

from safeckpt.data.loader import DataLoader


class _Standing(DataLoader[Any]):
    """Stands for a loader that has attributes or methods of the script's own."""

    _original: data.DataLoader[Any]
    _added: Collection[str] = ()

    def __getattr__(self, name: str) -> Any:
        if name in self._added:
            return getattr(self._original, name)
        raise AttributeError(f"'DataLoader' object has no attribute {name!r}")


def resumable(loader: data.DataLoader[Any], *, seed: int | None = None) -> DataLoader[Any]:
    """A ``safeckpt.DataLoader`` with this loader's arguments, or the loader itself if it is one.

    Without ``seed``, one is drawn from the loader's generator or from torch's global one.
    """
    if isinstance(loader, DataLoader):
        return loader
    usual = dir(data.DataLoader(()))  # type: ignore[arg-type]
    added = {name for name in dir(loader) if name not in usual and not name.startswith("_")}
    if not added:
        return DataLoader.from_loader(loader, seed=seed)
    twin = _Standing.from_loader(loader, seed=seed)
    vars(twin).update(_original=loader, _added=added)
    return twin
