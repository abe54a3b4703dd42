"""A root's checkpoints as ``list`` and ``prune`` show them, the unreadable ones included."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from safeckpt.catalog import Catalog
from safeckpt.cli.output import brief, complain, table
from safeckpt.errors import CorruptCheckpointError, FormatVersionError
from safeckpt.format.notes import Notes, read_notes
from safeckpt.format.single import StoredFile
from safeckpt.format.stored import Stored
from safeckpt.policy.retention import Candidate, ranked
from safeckpt.progress import human_size
from safeckpt.storage.base import Store, split
from safeckpt.storage.root import Name
from safeckpt.threads import parallel_map


@dataclass
class Item:
    path: str
    step: int | None
    #: None if its summary does not read.
    stored: Stored | None
    error: Exception | None = None
    latest: bool = False
    best: bool = False
    notes: Notes = field(default_factory=Notes)

    @classmethod
    def of(cls, stored: Stored) -> "Item":
        return cls(stored.location, stored.summary.step, stored)

    @classmethod
    def with_notes(cls, store: Store, stored: Stored) -> "Item":
        notes = None if isinstance(stored, StoredFile) else read_notes(store, stored.path)
        return replace(cls.of(stored), notes=notes or Notes())

    @property
    def metrics(self) -> dict[str, Any]:
        return self.stored.metrics | self.notes.metrics if self.stored else {}

    @property
    def traits(self) -> dict[str, bool]:
        slim = bool(self.stored and self.stored.summary.slimmed)
        rescue = bool(self.stored and self.stored.summary.rescue)
        return {"pinned": self.notes.pinned, "slim": slim, "rescue": rescue}

    def complain_of_notes(self) -> None:
        for name in self.notes.damaged:
            complain(f"{self.name} has lost metrics that were added: {name} is damaged.")

    @property
    def name(self) -> str:
        return split(self.path.replace("\\", "/"))[1]

    @property
    def status(self) -> str:
        if self.error is None:
            return "ok"
        return "corrupt" if isinstance(self.error, CorruptCheckpointError) else "error"

    def facts(self) -> dict[str, Any]:
        stored = self.stored
        return {
            "step": self.step,
            "path": self.path,
            "created": stored and stored.summary.created,
            "size": stored and stored.summary.size,
            "metrics": self.metrics,
            "latest": self.latest,
            "best": self.best,
            **self.traits,
            "status": self.status,
            "error": self.error and str(self.error),
        }


def survey(catalog: Catalog) -> dict[Name, Item]:
    """The committed checkpoints, oldest first. Only their summaries and notes are read."""

    def look(name: Name) -> Item | None:
        path = catalog.root.store.describe(catalog.root.directory(name))
        try:
            stored = catalog.open(name)
            catalog.read_notes([name])
            if stored and catalog.are_committed([name]):
                return replace(Item.of(stored), notes=catalog.notes_of(name))
        except (FormatVersionError, OSError) as error:
            return Item(path, name.step, None, error)
        if name not in catalog.corrupt:  # deleted under us
            return None
        fault = CorruptCheckpointError(catalog.corrupt[name])
        return Item(path, name.step, None, fault, notes=catalog.notes_of(name))

    while True:
        names = catalog.survey()[0]
        found = parallel_map(look, names, catalog.root.store.threads)
        if all(found):  # or a writer has replaced some meanwhile
            return {name: item for name, item in zip(names, found, strict=True) if item}


def saved_ranking(items: Iterable[Item]) -> tuple[str, str] | None:
    """The monitor and the mode that the run last had."""
    summaries = [item.stored.summary for item in items if item.stored]
    return next(((s.monitor, s.mode) for s in summaries[::-1] if s.monitor and s.mode), None)


def candidates(items: Iterable[Item]) -> list[Candidate]:
    return [
        Candidate(i.path, i.step or 0, i.metrics, i.status == "corrupt", i.traits["rescue"])
        for i in items
    ]


def mark(items: list[Item], ranking: tuple[str, str] | None) -> None:
    """Note which is the latest and which the best, of those not known to be corrupt."""
    sound = [item for item in items if item.status != "corrupt"]
    order = ranked(candidates(items), *ranking) if ranking else []
    for item in items:
        item.latest = bool(sound) and item is sound[-1]
        item.best = bool(order) and item.path == order[0].name


def overview(items: list[Item], actions: list[str] | None = None) -> str:
    rows: list[list[str]] = [["", "STEP", "AGE", "SIZE", "METRICS", "NAME", ""]]
    for item, action in zip(items, actions or [""] * len(items), strict=True):
        cells = ["-", "-", ""]
        if stored := item.stored:
            cells = [age(stored.summary.created), human_size(stored.summary.size), metrics(item)]
        marks = [word for word in ("latest", "best") if getattr(item, word)]
        marks += [word for word, holds in item.traits.items() if holds]
        marks += [item.status.upper()] if item.error else []
        step = "-" if item.step is None else str(item.step)
        rows.append([action, step, *cells, item.name, ", ".join(marks)])
    return table(rows, right=(1, 2, 3))


def metrics(item: Item) -> str:
    return " ".join(
        f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={brief(value, 24)}"
        for key, value in item.metrics.items()
    )


def age(created: datetime) -> str:
    seconds = max((datetime.now(timezone.utc) - created).total_seconds(), 0)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
