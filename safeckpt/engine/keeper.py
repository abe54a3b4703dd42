"""One root under one writer: commits that yield to a later writer, and deleting what may go."""

import contextlib
import errno
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import datetime

from safeckpt.catalog import Catalog
from safeckpt.engine.plan import Plan, make_plan
from safeckpt.engine.slimming import NothingToSlim, slim
from safeckpt.errors import ConflictError, CorruptCheckpointError, FormatVersionError, bullets, warn
from safeckpt.format.notes import Notes, unmark
from safeckpt.format.stored import Stored
from safeckpt.policy.retention import Candidate, Retention, misnamed, nearest_metric
from safeckpt.storage.root import EXPIRING, Name, Root
from safeckpt.storage.strays import unusable
from safeckpt.threads import parallel_map

#: Told which checkpoints stay, and the notes of those that go, it names those that may not be
#: deleted yet, and not be slimmed.
Spare = Callable[[list[Candidate], dict[Name, Notes]], tuple[Collection[Name], Collection[Name]]]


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
        self._unslimmable: set[Name] = set()
        #: Whether it has yet to warn of a monitor that the metrics lack.
        self.checks_monitor = True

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
        if self.root.finish_deleting():
            self.catalog.ignored.clear()  # so that what they left is swept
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
        if self._best and self._best.full not in (name.full for name in committed):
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
        """After a commit: remove the remains of earlier attempts, and apply retention."""
        try:
            committed, others = self.survey()
            plan = self.plan(committed) if latest in committed else Plan()
        except (OSError, FormatVersionError) as error:
            self._expire(Plan([Candidate(str(latest), latest.step, {})]))
            where = self.root.store.describe(self.root.directory(latest))
            warn(f"{where} is saved, but old checkpoints could not be cleared: {error}")
        else:
            if (slimmed := self._slim(self._expire(plan))) and self._spare:
                self._offer(plan, slimmed)
            self._sweep([name for name in others if name < latest])
            self._check_monitor(committed)

    def _expire(self, plan: Plan) -> list[Name]:
        """Returns those that may be slimmed now."""
        in_use, awaited = self._offer(plan, {})
        expired = [name for name in plan.expired if name not in in_use]
        slimmable = [name for name in plan.slimmable if name not in awaited]
        self.has_spared = len(expired + slimmable) < len(plan.expired + plan.slimmable)
        for name in plan.stale_marks:
            with contextlib.suppress(OSError):
                unmark(self.root.store, self.root.directory(name), EXPIRING)
        self._delete(expired)
        return slimmable

    def _offer(
        self, plan: Plan, slimmed: dict[str, str]
    ) -> tuple[Collection[Name], Collection[Name]]:
        if not (self._spare and plan.kept):
            return (), ()
        kept = [replace(each, name=slimmed.get(each.name, each.name)) for each in plan.kept]
        leaving = (name for name in plan.expired if self.catalog.are_committed([name]))
        return self._spare(kept, {name: self.catalog.notes_of(name) for name in leaving})

    def plan(self, committed: list[Name]) -> Plan:
        if not (self._retention.deletes or self._retention.keep_full or self._spare):
            return Plan()
        plan = make_plan(self.catalog, self._retention, committed, self._unslimmable)
        self._best = plan.best
        return plan

    def _slim(self, names: list[Name]) -> dict[str, str]:
        """Returns the copies' names."""
        catalog, slimmed = self.catalog, {}
        for name in names:
            try:
                if copy := slim(self.root, name, min(catalog.copies.get(name, []), default=None)):
                    catalog.replace(name, copy)
                    slimmed[str(name)] = str(copy)
            except NothingToSlim:
                self._unslimmable.add(name)
            except (CorruptCheckpointError, FormatVersionError, OSError) as error:
                if not isinstance(error, OSError):
                    self._unslimmable.add(name)
                warn(f"The checkpoint of step {name.step} in {self.root} was not slimmed: {error}")
                break
        return slimmed

    def _check_monitor(self, committed: list[Name]) -> None:
        monitor = self._retention.monitor
        if monitor is None or not self.checks_monitor:
            return
        if found := misnamed(self.catalog.candidates(committed, with_metrics=False), monitor):
            self.checks_monitor = False
            outcome = ", so keep_best deletes none of them" * self._retention.needs_metrics
            warn(
                f"Checkpoints in {self.root} have metrics and no number for the monitor "
                f"{monitor!r}{outcome}. The nearest name is {nearest_metric(found, monitor)!r}. "
                "Correct the monitor, unless add_metrics() will bring it."
            )

    def make_room(self, error: OSError) -> bool:
        """If the disk is full, remove now what would go after a commit. False if nothing went.

        A kill can leave so much behind that no next commit could ever happen.
        """
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return False
        (committed, others), before = self.survey(), self._deletions
        self._sweep([name for name in others if name[:2] <= self.identity])
        if self.plan(committed).expired and self._has_sound_latest(committed):
            self._expire(self.plan(committed))
        return self.root.finish_deleting() or self._deletions > before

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
                if not remains:
                    if not self.catalog.delete(name, EXPIRING):  # the next plan has its new notes
                        self.has_spared = True
                        return True
                    self.expired.add(name.full)
                    self._deletions += 1
                elif self.root.may_yet_commit(name):
                    return True
                elif not unusable(self.root, name):
                    self.root.delete(name)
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
