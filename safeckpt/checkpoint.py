"""Looking at checkpoints, with no live objects."""

import copy
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from safeckpt import hooks
from safeckpt.catalog import Catalog, open_at, parse_which, pick, read_from, still_at
from safeckpt.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    CorruptCheckpointWarning,
    warn,
)
from safeckpt.format.notes import Notes, add_note, read_notes
from safeckpt.format.single import VALUE, StoredFile
from safeckpt.format.stored import Stored, View
from safeckpt.policy.metrics import plain_metrics
from safeckpt.progress import progress_bar
from safeckpt.storage import Location, Options
from safeckpt.storage.base import Store
from safeckpt.storage.root import Root

T = TypeVar("T")


class Checkpoint:
    """A committed checkpoint. ``checkpoints`` and ``open_checkpoint`` give them."""

    def __init__(self, store: Store, stored: Stored, notes: Notes | None = None) -> None:
        self._store, self._path, self._summary = store, stored.path, stored.summary
        self._metrics = stored.metrics | (notes.metrics if notes else {})
        self._config = stored.config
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
        """Those that it was saved with, and those that had been added when it was opened."""
        return dict(self._metrics)

    @property
    def config(self) -> Any:
        """The run's config as plain data, or None."""
        return copy.deepcopy(self._config)

    @property
    def created(self) -> datetime:
        return self._summary.created

    @property
    def pinned(self) -> bool:
        """Whether it is pinned now."""
        if self._kind is StoredFile:
            return False
        return (read_notes(self._store, self._place()) or Notes()).pinned

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Score it, from any process. The scores count for the best, and for retention."""
        plain = plain_metrics(metrics)
        self._add("metrics", plain)
        self._metrics = {**self._metrics, **plain}

    def pin(self) -> None:
        """From now on, retention and ``prune`` neither delete nor slim it."""
        self._add("pin", {})

    def unpin(self) -> None:
        self._add("unpin", {})

    def _add(self, kind: str, value: dict[str, Any]) -> None:
        if self._kind is StoredFile:
            raise ValueError(f"{self.path} is a single file, which takes no metrics and no pins.")
        if hooks.observer and hooks.observer.stand_in(self.path, "write"):
            return  # an audit changes no real checkpoint
        while True:
            path = self._place()
            if kind == "pin" and path != self._path:
                raise CheckpointNotFoundError(
                    f"{self.path} has been slimmed, so it is too late to keep its optimizer "
                    f"state. To keep its weights, open and pin {self._store.describe(path)}."
                )
            if add_note(self._store, path, kind, value):
                return

    def verify(self) -> None:
        """Check every byte. Raises ``CorruptCheckpointError``, which names what is damaged."""
        with progress_bar("Verifying", self._summary.size, None) as bar:
            self._read(lambda stored: stored.verify(bar))

    def load(self, name: str | None = None) -> Any:
        """The stored state of one object, or a dict of all of them, verified and on the CPU."""
        from safeckpt.format.values import read_objects  # only this needs torch

        if self._kind is not StoredFile:
            return self._read(lambda stored: read_objects(View(stored), name))
        value = self._read(lambda stored: read_objects(View(stored), VALUE))
        if name is not None and not (isinstance(value, dict) and name in value):
            raise CheckpointNotFoundError(f"{self.path} has no key {name!r}.")
        return value if name is None else value[name]

    def _place(self) -> str:
        return still_at(self._store, self._path, self._kind)

    def _read(self, read: Callable[[Stored], T]) -> T:
        """Opened anew each time, and never taken for corrupt because it was deleted."""
        path = self._path
        while True:
            try:
                return read(self._kind(self._store, path))
            except CorruptCheckpointError:
                if path == (path := still_at(self._store, path, self._kind)):
                    raise

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, step={self.step}, metrics={self._metrics})"


def with_notes(store: Store, stored: Stored) -> Checkpoint:
    if isinstance(stored, StoredFile):
        return Checkpoint(store, stored)
    if (notes := read_notes(store, stored.path)) is None:
        raise CorruptCheckpointError(f"{stored.location} was deleted while it was read.")
    return Checkpoint(store, stored, notes)


def parse_source(
    source: "Location | Checkpoint", storage_options: Options
) -> tuple[Store, str, str | int | None]:
    """As ``catalog.pick``, and a ``Checkpoint`` will do too."""
    if isinstance(source, Checkpoint):
        return source._store, source._place(), None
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
        return [with_notes(store, stored)]
    catalog = Catalog(Root(store, path))
    found = catalog.open_committed()
    for name, fault in sorted(catalog.corrupt.items()):
        warn(f"Left out the checkpoint of step {name.step}: {fault}", CorruptCheckpointWarning)
    return [Checkpoint(store, stored, catalog.notes_of(name)) for name, stored in found.items()]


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
    return read_from(store, path, chosen, lambda stored: with_notes(store, stored))
