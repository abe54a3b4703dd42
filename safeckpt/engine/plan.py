"""What retention would do to a root now, given the notes that bear on it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from safeckpt.catalog import Catalog
from safeckpt.policy.retention import Candidate, Retention
from safeckpt.storage.root import EXPIRING, Name


@dataclass
class Plan:
    #: The sound checkpoints that stay.
    kept: list[Candidate] = field(default_factory=list)
    expired: list[Name] = field(default_factory=list)
    slimmable: list[Name] = field(default_factory=list)
    best: Name | None = None
    #: Those that stay as they are, and that a job had marked when it died.
    stale_marks: list[Name] = field(default_factory=list)


def make_plan(
    catalog: Catalog, retention: Retention, committed: list[Name], unslimmable: Collection[Name]
) -> Plan:
    """It reads the notes of the victims and of the best. No others could spare a checkpoint."""
    names = {str(name): name for name in committed}
    read: set[Name] = set()
    while True:
        candidates = catalog.candidates(committed, retention.needs_metrics)
        expired, slimmable, best = (
            [names[one.name] for one in choose(candidates)]
            for choose in (retention.expired, retention.slimmable, retention.best)
        )
        slimmable = [name for name in slimmable if not (name.slim or name in unslimmable)]
        if not (unread := sorted({*expired, *slimmable, *best} - read)):
            break
        catalog.read_notes(unread)
        read.update(unread)

    def may_go(name: Name) -> bool:
        return not catalog.notes_of(name).protect(retention.needs_metrics)

    doomed = set(filter(may_go, expired))
    slimmable = [name for name in slimmable if name not in doomed and may_go(name)]
    spared = read.difference(doomed, slimmable)
    return Plan(
        [one for one in candidates if names[one.name] not in doomed and not one.corrupt],
        [name for name in expired if name in doomed and not catalog.is_newer_format(name)],
        slimmable,
        best[0] if best else None,
        [name for name in spared if EXPIRING in catalog.notes_of(name).marks],
    )
