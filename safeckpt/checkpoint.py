"""Looking at checkpoints, with no live objects."""

import contextlib
import copy
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from safeckpt.catalog import Catalog, open_at, parse_which, pick, read_from
from safeckpt.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    CorruptCheckpointWarning,
    warn,
)
from safeckpt.format.single import VALUE, StoredFile
from safeckpt.format.stored import Stored, View
from safeckpt.progress import progress_bar
from safeckpt.storage import Location, Options
from safeckpt.storage.base import Store, join
from safeckpt.storage.root import MANIFEST, Root


class Checkpoint:
    """A committed checkpoint, read-only. ``checkpoints`` and ``open_checkpoint`` give them."""

    def __init__(self, store: Store, stored: Stored) -> None:
        self._store, self._path, self._summary = store, stored.path, stored.summary
        self._metrics, self._config = stored.metrics, stored.config
        self._kind = type(stored)

    @property
    def path(self) -> str:
        """Its directory, as a path or a URL."""
        return self._store.describe(self._path)

    @property
    def step(self) -> int:
        return self._summary.step or 0

    @property
    def metrics(self) -> dict[str, Any]:
        return dict(self._metrics)

    @property
    def config(self) -> Any:
        """The run's config as plain data, or None."""
        return copy.deepcopy(self._config)

    @property
    def created(self) -> datetime:
        return self._summary.created

    def verify(self) -> None:
        """Check every byte. Raises ``CorruptCheckpointError``, which names what is damaged."""
        with self._opened() as stored, progress_bar("Verifying", self._summary.size, None) as bar:
            stored.verify(bar)

    def load(self, name: str | None = None) -> Any:
        """The stored state of one object, or a dict of all of them, verified and on the CPU."""
        from safeckpt.format.values import read_objects  # only this needs torch

        with self._opened() as stored:
            if isinstance(stored, StoredFile):
                value = read_objects(View(stored), VALUE)
                if name is not None and not (isinstance(value, dict) and name in value):
                    raise CheckpointNotFoundError(f"{self.path} has no key {name!r}.")
                return value if name is None else value[name]
            return read_objects(View(stored), name)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Stored]:
        """Read anew each time, and never taken for corrupt because it was deleted."""
        try:
            yield self._kind(self._store, self._path)
        except CorruptCheckpointError:
            marker = self._path if self._kind is StoredFile else join(self._path, MANIFEST)
            if self._store.is_file(marker):
                raise
            raise CheckpointNotFoundError(
                f"{self._store.describe(marker)} is gone: the checkpoint has been deleted."
            ) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, step={self.step})"


def parse_source(
    source: "Location | Checkpoint", storage_options: Options
) -> tuple[Store, str, str | int | None]:
    """As ``catalog.pick``, and a ``Checkpoint`` will do too."""
    if isinstance(source, Checkpoint):
        return source._store, source._path, None
    return pick(source, storage_options)


def locate(source: "Location | Checkpoint", storage_options: Options) -> tuple[Store, str]:
    """A file, a checkpoint or a root. ``ROOT@best`` and ``ROOT@STEP`` give that checkpoint."""
    store, path, which = parse_source(source, storage_options)
    if which is None or which == "latest":
        return store, path
    return store, read_from(store, path, which, lambda stored: stored.path)


def checkpoints(root: Location, *, storage_options: Options = None) -> list[Checkpoint]:
    """The committed checkpoints of a root, oldest first."""
    store, path, which = parse_source(root, storage_options)
    if which is not None:
        return [open_checkpoint(root, storage_options=storage_options)]
    if stored := open_at(store, path):
        return [Checkpoint(store, stored)]
    catalog = Catalog(Root(store, path))
    found = catalog.open_committed()
    for name, fault in sorted(catalog.corrupt.items()):
        warn(f"Left out the checkpoint of step {name.step}: {fault}", CorruptCheckpointWarning)
    return [Checkpoint(store, stored) for stored in found]


def open_checkpoint(
    source: "Location | Checkpoint", which: str | int = "latest", *, storage_options: Options = None
) -> Checkpoint:
    """The checkpoint at a path, or a root's ``"latest"``, its ``"best"`` or that of a step."""
    chosen = parse_which(which)
    if chosen is None:
        raise ValueError(f'which is {which!r}. Pass "latest", "best" or a step.')
    store, path, picked = parse_source(source, storage_options)
    if picked is not None:
        if chosen not in ("latest", picked):
            raise ValueError(f"The source ends in @{picked}, and which is {which!r}. Give one.")
        chosen = picked
    return read_from(store, path, chosen, lambda stored: Checkpoint(store, stored))
