"""A root's checkpoints as ``list`` and ``prune`` show them, the unreadable ones included."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from safeckpt.catalog import Catalog
from safeckpt.cli.output import brief, table
from safeckpt.errors import CorruptCheckpointError, FormatVersionError
from safeckpt.format.stored import Stored
from safeckpt.policy.retention import Candidate, ranked
from safeckpt.progress import human_size
from safeckpt.storage.base import split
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

    @classmethod
    def of(cls, stored: Stored) -> "Item":
        return cls(stored.location, stored.summary.step, stored)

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
            "metrics": stored.metrics if stored else {},
            "latest": self.latest,
            "best": self.best,
            "status": self.status,
            "error": self.error and str(self.error),
        }


def survey(catalog: Catalog) -> dict[Name, Item]:
    """The committed checkpoints, oldest first. Only their summaries are read."""

    def look(name: Name) -> Item | None:
        path = catalog.root.store.describe(catalog.root.directory(name))
        try:
            if stored := catalog.open(name):
                return Item.of(stored)
        except (FormatVersionError, OSError) as error:
            return Item(path, name.step, None, error)
        if name not in catalog.corrupt:  # deleted under us
            return None
        return Item(path, name.step, None, CorruptCheckpointError(catalog.corrupt[name]))

    while True:
        names = catalog.survey()[0]
        found = parallel_map(look, names, catalog.root.store.threads)
        if not found or found[-1]:  # or a writer has replaced the latest meanwhile
            return {name: item for name, item in zip(names, found, strict=True) if item}


def saved_ranking(items: Iterable[Item]) -> tuple[str, str] | None:
    """The monitor and the mode that the run last had."""
    summaries = [item.stored.summary for item in items if item.stored]
    return next(((s.monitor, s.mode) for s in summaries[::-1] if s.monitor and s.mode), None)


def candidates(items: Iterable[Item]) -> list[Candidate]:
    return [
        Candidate(i.path, i.step or 0, i.stored.metrics if i.stored else {}, i.status == "corrupt")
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
            cells = [age(stored.summary.created), human_size(stored.summary.size), metrics(stored)]
        marks = [word for word in ("latest", "best") if getattr(item, word)]
        marks += [item.status.upper()] if item.error else []
        step = "-" if item.step is None else str(item.step)
        rows.append([action, step, *cells, item.name, ", ".join(marks)])
    return table(rows, right=(1, 2, 3))


def metrics(stored: Stored) -> str:
    return " ".join(
        f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={brief(value, 24)}"
        for key, value in stored.metrics.items()
    )


def age(created: datetime) -> str:
    seconds = max((datetime.now(timezone.utc) - created).total_seconds(), 0)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
