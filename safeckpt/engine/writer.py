"""One writer of a root and its mirror: its place among the other writers, and its run.

With several ranks, only rank 0 uses it.
"""

import contextlib
from datetime import datetime, timezone
from typing import Any, NamedTuple

from safeckpt.catalog import Catalog, is_checkpoint
from safeckpt.engine.keeper import Keeper
from safeckpt.engine.mirror.sides import BothSides, check_same_run, run_of
from safeckpt.engine.mirror.uploader import Uploader
from safeckpt.errors import ConflictError, warn
from safeckpt.format.stored import Stored
from safeckpt.interrupts import uninterrupted
from safeckpt.policy.retention import Candidate, Retention
from safeckpt.storage.base import same_place, split
from safeckpt.storage.lock import Lock, take_lock
from safeckpt.storage.root import Name, Record, Root, new_token

_DONORS = 3


class Attempt(NamedTuple):
    name: Name
    #: The last few sound checkpoints, latest first.
    earlier: list[Name]


class Writer:
    def __init__(self, root: Root, retention: Retention, mirror: Root | None = None) -> None:
        self.root, self.retention = root, retention
        self.mirror = Uploader(root, mirror, retention) if mirror else None
        self.keeper = Keeper(root, retention, self.mirror.offer if self.mirror else None)
        self.catalog = self.keeper.catalog
        self._keepers = [self.keeper, *([self.mirror.target.keeper] if self.mirror else [])]
        self._run: str | None = None  # None until it has started
        self._saves = 0
        self._occupied: Root | None = None  # a side whose run the live state does not continue
        self._has_restored = self._has_continued = self._has_claimed = False
        self._mirrored: list[Name] = []  # at the start
        self._former_mirror: str | None = None  # that of the checkpoint that was restored
        self._lock: Lock | None = None
        self._newest: Name | None = None  # of all that it has seen, or has begun to save
        self._abandoned: list[tuple[str, str]] = []

    def owns(self, root: Root) -> bool:
        return any(_same(root, keeper.root) for keeper in self._keepers)

    def start(self) -> None:
        """Take a place above every writer so far. It is final once the root is claimed."""
        if self._has_claimed:
            return
        started = datetime.now(timezone.utc)
        here, numbers = _survey(self.catalog)
        token = run = new_token()
        self._occupied = self.root if here else None
        if self.mirror:
            far = self.mirror.target.keeper.catalog
            there, more = _survey(far)
            records = far.root.records()
            check_same_run(self.catalog, here, far, there, records)
            numbers, run = numbers + more, records[-1].run if records else run
            self._occupied = self._occupied or (far.root if there else None)
            self._mirrored = there
        self._newest = max([*here, *self._mirrored], default=None)
        for keeper in self._keepers:
            keeper.identity = max(numbers, default=0) + 1, token
            keeper.newcomer = None if self._occupied else (run, started)
        self._run = self._run if self._has_restored and self._occupied else run

    def search_in(self, which: str | int) -> Catalog:
        """Where a restore looks."""
        if self.mirror is None:
            return self.catalog
        # In mid-run the root has the latest, so a rollback can do without a failing mirror.
        is_spared = self._saves and self.mirror.failure and which != "best"
        if is_spared and self.keeper.latest in self.catalog.survey()[0]:
            return self.catalog
        return BothSides(self.catalog, Catalog(self.mirror.root))  # the thread has its own

    def learn(self, catalog: Catalog) -> None:
        """Take over what a search has found corrupt."""
        for side in catalog.sides:
            for keeper in self._keepers:
                if _same(side.root, keeper.root):
                    keeper.catalog.distrusted |= side.distrusted

    def found_nothing(self) -> None:
        """Note that the root proved to have no run."""
        if self._saves or self._has_continued:
            warn(f"{self.root} has lost this run's checkpoints, so nothing was restored.")
        self._has_restored = True

    def restored(self, stored: Stored) -> None:
        """Note that the live state continues this root's run."""
        self._has_restored = self._has_continued = True
        self._run = self._run if self._has_claimed else run_of(stored) or self._run
        self._former_mirror = stored.summary.mirror
        name = Name.parse(split(stored.path)[1])
        self.keeper.latest = name if name and self.catalog.are_committed([name]) else None

    def descend_from(self, stored: Stored, *, has_weights: bool) -> None:
        """Note which of the root's checkpoints no longer led to the live weights."""
        if not has_weights or self._newest is None:
            return
        name = Name.parse(split(stored.path)[1])
        # With a mirror, another node's disk may hold later ones, of any writer before this one.
        unseen = [Name(*self.keeper.identity, 0, 0)] if self.mirror else []
        newest = max([self._newest.full, *unseen])
        if name and run_of(stored) == self._run:  # also a copy that was kept elsewhere
            later = [(str(name.full), str(newest))] * (name.full < newest)
            self._abandoned = [*stored.summary.abandoned, *later]
        else:
            self._abandoned = [("", str(newest))]

    def claim(self) -> None:
        if self._run is None:
            self.start()
        assert self._run is not None
        if self._occupied and not self._has_restored:
            raise ConflictError(
                f"{self._occupied} holds checkpoints, and none of them was restored: saving would "
                "mix two runs. Call restore() first to go on with that run, or give this one a "
                "root of its own. Nothing was saved."
            )
        self._take_lock()
        if self.mirror and not self._has_claimed:
            # Or a node that restarts often, and never mirrors, would outrank its replacement.
            self.mirror.target.claim(Record(*self.keeper.identity, self._run))
            self.mirror.start()
            if unmirrored := self._unmirrored():
                self.mirror.offer(unmirrored)
        had_claimed, self._has_claimed = self._has_claimed, True
        if not (had_claimed or self.mirror) and self._former_mirror not in (None, str(self.root)):
            warn(
                f"The run in {self.root} had the mirror {self._former_mirror}, which may be ahead "
                "of it, and this job has none. Pass mirror= to go on with both."
            )

    def _take_lock(self) -> None:
        with uninterrupted():  # or the lock could be held with nobody to release it
            self._lock = self._lock or take_lock(self.root)

    def _unmirrored(self) -> list[Candidate]:
        """All that is kept here, if the mirror lacks some of it and this disk is not behind."""
        here = self.catalog.survey()[0]
        if not here or (self._mirrored and here[-1] < self._mirrored[-1]):
            return []
        kept, mirrored = self.keeper.plan(here).kept, {name.full for name in self._mirrored}
        names = [name for each in kept if (name := Name.parse(each.name))]
        self.catalog.read_notes(names)  # the mirror may lack those too
        is_behind = any(n.full not in mirrored or self.catalog.notes_of(n).files for n in names)
        return kept if is_behind else []

    def catch_up(self) -> None:
        """A job that finds its training finished never saves, and must still fill the mirror."""
        mirror = self.mirror
        if mirror is None or self._has_claimed or mirror.has_rival or not self._has_continued:
            return
        if unmirrored := self._unmirrored():
            with contextlib.suppress(ConflictError):  # then a live job sees to it
                self._take_lock()
                mirror.offer(unmirrored)

    def release(self) -> None:
        if self.mirror:
            self.mirror.stop()
        self.root.finish_deleting()
        with uninterrupted():
            self._lock = None

    @property
    def facts(self) -> dict[str, Any]:
        """Its fields of a checkpoint's summary."""
        mirror = str(self.mirror.root) if self.mirror else None
        return {"run": self._run, "mirror": mirror, "abandoned": self._abandoned}

    def begin(self, step: int) -> Attempt:
        if self.mirror:
            if self.mirror.conflict:
                raise ConflictError(*self.mirror.conflict.args)
            self.catalog.distrusted.update(list(self.mirror.damaged))
        committed = self.keeper.prepare()
        self._saves += 1
        name = self._newest = Name(*self.keeper.identity, self._saves, step)
        self.root.begin(name)
        sound = [each for each in committed if each not in self.catalog.distrusted]
        return Attempt(name, sound[: -_DONORS - 2 : -1])

    def expire_spared(self) -> None:
        """Delete what has outlived retention only because it was being mirrored."""
        if self._saves and self.keeper.latest and self.keeper.has_spared:
            self.keeper.tidy(self.keeper.latest)


def _same(one: Root, other: Root) -> bool:
    return one is other or same_place((one.store, one.path), (other.store, other.path))


def _survey(catalog: Catalog) -> tuple[list[Name], list[int]]:
    """A root's checkpoints, and the numbers of all writers that it knows of."""
    root = catalog.root
    if root.store.is_file(root.path):
        raise NotADirectoryError(
            f"The root {root} is a file. Name a directory; safeckpt.load reads single files."
        )
    if is_checkpoint(root.store, root.path):
        raise ValueError(
            f"The root {root} is one checkpoint. Make the root the directory that holds it, "
            f"{root.store.describe(split(root.path)[0])}, and pass this path to restore()."
        )
    committed, others = catalog.survey()
    return committed, [n.writer for n in committed + others] + [r.writer for r in root.records()]
