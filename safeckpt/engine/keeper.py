"""One root under one writer: commits that yield to a later writer, and deleting what may go."""

import contextlib
import errno
from collections.abc import Callable, Collection
from datetime import datetime

from safeckpt.catalog import Catalog
from safeckpt.errors import ConflictError, CorruptCheckpointError, FormatVersionError, bullets, warn
from safeckpt.format.stored import Stored
from safeckpt.policy.retention import Candidate, Retention
from safeckpt.storage.root import Name, Root
from safeckpt.storage.strays import unusable
from safeckpt.threads import parallel_map

#: Told which checkpoints stay, it names those that must wait all the same.
Spare = Callable[[list[Candidate]], Collection[Name]]


class Keeper:
    def __init__(self, root: Root, retention: Retention, spare: Spare | None = None) -> None:
        self.root, self.catalog = root, Catalog(root)
        self._retention, self._spare = retention, spare
        #: The writer's number and token.
        self.identity = (0, "")
        #: Its run and when it started, while it has reason to think that no other run is here.
        self.newcomer: tuple[str, datetime] | None = None
        #: Whether a save that is not a writer's first can be the first to come here.
        self.skips_saves = False
        #: The checkpoints that its retention has deleted, and how many directories it has in all.
        self.expired: set[Name] = set()
        self._deletions = 0
        #: The checkpoint that the live state was last saved to or restored from, and the best.
        self.latest: Name | None = None
        self._best: Name | None = None
        #: Whether one that has expired is still there, since it was in use.
        self.has_spared = False
        self._stuck: dict[Name, OSError] = {}  # in the order in which to try them again

    def survey(self) -> tuple[list[Name], list[Name]]:
        committed, others = self.catalog.survey()
        if committed and committed[-1][:2] > self.identity:
            raise ConflictError(
                f"A job that started later has taken over {self.root}, and has saved "
                f"{committed[-1]}. This one should stop; to run both, give each a root of its own."
            )
        return committed, others

    def check_not_replaced(self) -> None:
        with contextlib.suppress(OSError):
            self.survey()

    def prepare(self) -> list[Name]:
        """Before a save. Returns the committed checkpoints."""
        committed, others = self.survey()
        self._check_newcomer(committed)
        self._check_losses(committed)
        earlier = [name for name in others if name[:2] < self.identity]
        if not (committed or self.skips_saves):  # then later saves are left of lost checkpoints
            self.catalog.ignored.update(name for name in earlier if name.save > 1)
        # So that a job which dies in every first save leaves no growing litter. The newest attempt
        # may be the last save of a job that is being replaced, and stays until we have one.
        self._sweep(earlier[:-1])
        return committed

    def _check_newcomer(self, committed: list[Name]) -> None:
        foreign = [name for name in committed if name[:2] != self.identity]
        if self.newcomer and foreign and (stored := self.catalog.open(foreign[-1])):
            run, started = self.newcomer
            if stored.summary.run != run and stored.summary.created < started:
                raise ConflictError(
                    f"{self.root} looked empty when this job started, and now holds an earlier "
                    f"run, up to step {foreign[-1].step}. Was it mounted late? Start the job again "
                    "to resume that run."
                )
            self.newcomer = None

    def _check_losses(self, committed: list[Name]) -> None:
        lost = []
        if self.latest and not (committed and committed[-1] >= self.latest):
            lost.append(f"its latest checkpoint, {self.latest}")
            self.latest = None
        if self._best and self._best not in committed:
            lost.append(f"its best checkpoint, {self._best}")
            self._best = None
        if lost:
            warn(
                f"{self.root} has lost {', and '.join(lost)}. It was moved, purged or unmounted "
                "during the run. Saving goes on; bring the old checkpoints back if you need them."
            )

    def commit(self, name: Name, manifest: bytes, stored: Stored) -> None:
        self.root.commit(name, manifest)
        self.catalog.add(name, stored)
        self.latest = max(self.latest or name, name)
        try:
            self.tidy(name)
        except ConflictError:  # its sweep may have taken files from under this save
            self.root.abandon(name)
            raise

    def tidy(self, latest: Name) -> None:
        """After a commit: remove the remains of earlier attempts, and what has expired."""
        try:
            committed, others = self.survey()
            kept, expired = self.plan(committed) if latest in committed else ([], [])
        except (OSError, FormatVersionError) as error:
            self._expire([Candidate(str(latest), latest.step, {})], [])
            where = self.root.store.describe(self.root.directory(latest))
            warn(f"{where} is saved, but old checkpoints could not be cleared: {error}")
        else:
            self._expire(kept, expired)
            self._sweep([name for name in others if name < latest])

    def _expire(self, kept: list[Candidate], expired: list[Name]) -> None:
        spared = self._spare(kept) if self._spare and kept else ()
        self.has_spared = any(name in spared for name in expired)
        self._delete([name for name in expired if name not in spared])

    def plan(self, committed: list[Name]) -> tuple[list[Candidate], list[Name]]:
        """The sound checkpoints that retention keeps, and all that it does not."""
        retention, catalog = self._retention, self.catalog
        if not (retention.deletes or self._spare):
            return [], []
        candidates = catalog.candidates(committed, retention.needs_metrics)
        expired = {candidate.name for candidate in retention.expired(candidates)}
        best = retention.best(candidates)
        self._best = Name.parse(best.name) if best else None
        return (
            [each for each in candidates if each.name not in expired and not each.corrupt],
            [n for n in committed if str(n) in expired and not catalog.is_newer_format(n)],
        )

    def make_room(self, error: OSError) -> bool:
        """If the disk is full, remove now what would go after a commit. False if nothing went.

        A kill can leave so much behind that no next commit could ever happen.
        """
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return False
        (committed, others), before = self.survey(), self._deletions
        self._sweep([name for name in others if name[:2] <= self.identity])
        if self.plan(committed)[1] and self._has_sound_latest(committed):
            self._expire(*self.plan(committed))
        return self._deletions > before

    def _has_sound_latest(self, committed: list[Name]) -> bool:
        """Only a checkpoint that is known to be good may push others out."""
        for name in reversed(committed):
            try:
                if name not in self.catalog.distrusted and (stored := self.catalog.open(name)):
                    stored.verify()
                    return True
            except CorruptCheckpointError as error:
                self.catalog.reject(name, error)
        return False

    def _sweep(self, names: list[Name]) -> None:
        self._delete([name for name in names if name not in self.catalog.ignored], remains=True)

    def _delete(self, names: list[Name], *, remains: bool = False) -> None:
        """One that cannot go stops no other, and costs later saves one try."""

        def delete(name: Name) -> bool:
            self._stuck.pop(name, None)
            try:
                if not (remains and unusable(self.root, name)):
                    self.root.delete(name)
                    self.expired.update([] if remains else [name])
                    self._deletions += 1
                self.catalog.ignored.add(name)  # a user's files may keep the directory there
            except OSError as error:
                self._stuck[name] = error
            self.catalog.forget(name)
            return name not in self._stuck

        wanted = set(names)
        again = [name for name in self._stuck if name in wanted]
        fresh = [name for name in names if name not in self._stuck]
        parallel_map(delete, fresh, self.root.store.removal_threads)
        all(map(delete, again))
        if errors := [str(self._stuck[name]) for name in names if name in self._stuck]:
            what = "The remains of unfinished saves" if remains else "Old checkpoints"
            warn(f"{what} in {self.root} could not be cleared:\n{bullets(errors, 3)}")
