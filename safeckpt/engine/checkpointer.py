"""The checkpointer: it saves or restores one run's objects when told to.

Every rank makes the same calls in the same order, and a failure on one is raised on all.
"""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Collection, Generator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, NamedTuple, cast

from safeckpt.catalog import Catalog, parse_which
from safeckpt.checkpoint import Checkpoint, locate
from safeckpt.distributed.divide import Share, divide
from safeckpt.distributed.group import Group
from safeckpt.distributed.ranks import join
from safeckpt.engine import arguments
from safeckpt.engine.background import Background
from safeckpt.engine.buffers import Buffers, LateCopy
from safeckpt.engine.choice import Chosen
from safeckpt.engine.history import History
from safeckpt.engine.mirror.uploader import Uploader
from safeckpt.engine.overlap import Overlap
from safeckpt.engine.resume import read_first_sound, read_named
from safeckpt.engine.save import Saver
from safeckpt.engine.writer import Writer
from safeckpt.errors import MismatchError
from safeckpt.format.collector import collector_paused
from safeckpt.format.encode import TensorPayload
from safeckpt.format.notes import Notes, read_notes
from safeckpt.format.stored import Stored
from safeckpt.format.tree import TreeEncoder
from safeckpt.interrupts import uninterrupted
from safeckpt.policy.metrics import plain_metrics
from safeckpt.policy.retention import Retention
from safeckpt.progress import human_size
from safeckpt.state.config import Config
from safeckpt.state.objects.loader import LoaderAdapter
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.parts import held_elsewhere
from safeckpt.state.registry import Registry
from safeckpt.state.restore import Restore
from safeckpt.state.selection import Renaming
from safeckpt.state.snapshot import Snapshot, take_snapshot
from safeckpt.storage import Location, Options
from safeckpt.storage.base import Store, split
from safeckpt.storage.root import Name, Root

_log = logging.getLogger("safeckpt")


class Capture(NamedTuple):
    """A save before it is written. It points at the live tensors: write it before they change."""

    snapshot: Snapshot
    step: int
    facts: dict[str, Any]  # fields of the summary
    started: float
    share: Share | None = None  # once that is copied: the other tensors are still the live ones


class Reading(NamedTuple):
    """A restore before it is applied: read, verified, and checked against the live objects."""

    checkpoint: Checkpoint
    restore: Restore
    step: int
    stored: Stored
    is_own: bool  # whether it is from this run's root or mirror
    is_altered: bool  # by `skip`, `rename` or `new_hyperparameters`


class Checkpointer:
    """A save is ``capture`` and then ``write``; a restore is ``read`` and then ``apply``."""

    def __init__(
        self,
        root: Location,
        objects: Mapping[str, Any],
        *,
        mirror: "Location | None" = None,
        config: Config | None = None,
        retention: Retention | None = None,
        incremental: bool = False,
        allow_nonfinite: bool = False,
        save_frozen: bool = True,
        per_rank: Collection[str] = (),
        storage_options: Options = None,
        process_group: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.root, far = arguments.roots(root, mirror, storage_options)
        self._schemes = _scheme(mirror or root), _scheme(far or self.root)
        self._storage_options = storage_options
        self._config, self._progress = config or Config(None, ()), progress
        self._config_tree = TreeEncoder().encode(self._config.data, "config")
        group = self.group = join(process_group)
        self.registry = group.everywhere(
            "construction",
            lambda: Registry(objects, group.ranks, save_frozen=save_frozen, per_rank=per_rank),
        )
        self.registry.check_per_rank(partial(group.agree, "construction"))
        self.registry.review_frozen(partial(group.agree, "construction"), just_built=True)
        #: The run's step count. It is saved and restored.
        self.step = 0
        me = weakref.ref(self)  # a loader may outlive this, and must not keep its lock
        self.registry.attach_loaders((group.rank, group.size), lambda: getattr(me(), "step", 0))
        self.root.deletes_later = group.size > 1  # or all would wait for rank 0
        self.writer = Writer(self.root, retention or Retention(), far)
        self.saver = Saver(self.writer, group, incremental, allow_nonfinite, progress)
        self.background: Background[Checkpoint | Literal[False]] = Background()
        self._history, self._buffers, self.overlap = History(group), Buffers(), Overlap()
        self._has_claimed = False
        #: The checkpoint whose restore was interrupted, so that the objects mix two states.
        self.half_restored: str | None = None
        self._restored_at: int | None = None  # the optimizer steps then, if nothing was saved since

    # Restoring.

    def read(
        self,
        which: Any = "latest",
        *,
        skip: Any = (),
        rename: Any = None,
        new_hyperparameters: bool = False,
        memory_limit: Any = None,
    ) -> Reading | None:
        """Changes no live object. None only for the latest of a root that has none."""
        group, writer, skipped = self.group, self.writer, arguments.skipped_names(skip)
        renaming, limit = Renaming(rename), arguments.byte_count("memory_limit", memory_limit)

        @collector_paused()
        def prepare(stored: Stored) -> Restore:
            return Restore(
                self.registry,
                stored,
                self._config,
                rank=group.rank,
                # Rank 0's config is the one stored. Another's may hold its own `local_rank`.
                skip=[*skipped, "config"] if group.rank else skipped,
                renaming=renaming,
                new_hyperparameters=new_hyperparameters,
                progress=self._progress if group.rank == 0 else False,
                elsewhere=elsewhere,
                memory_limit=limit,
                is_near=self.root.store.reads_are_cheap and stored.source is self.root.store,
            )

        group.everywhere("restore()", self.registry.before_restore)
        elsewhere = held_elsewhere(self.registry, partial(group.agree, "restore()"))
        request = parse_which(which)
        is_here = request is not None or isinstance(which, Chosen)
        source = self.root if is_here else self._elsewhere(which)
        group.from_first("restore()", writer.start)
        if isinstance(which, Chosen):
            stored, catalog = which.stored, which.catalog
            restore = group.everywhere("restore()", lambda: prepare(which.stored))
        elif request is None:
            catalog = writer.search_in("latest") if writer.owns(source) else Catalog(source)
            stored, restore = read_named(group, source, catalog, prepare)
        else:
            catalog = writer.search_in(request)
            if not (found := read_first_sound(group, catalog, request, self.ranking, prepare)):
                group.from_first("restore()", writer.found_nothing)
                return None
            stored, restore = found
        writer.learn(catalog)
        stored.read_ahead.clear()
        restore.verify_frozen(partial(group.agree, "restore()"))
        store = cast(Store, stored.source)
        checkpoint = Checkpoint(
            store, stored, group.from_first("restore()", lambda: _notes(catalog, stored))
        )
        step = self.step if "global_step" in skipped else checkpoint.step
        is_own = writer.owns(Root(store, split(stored.path)[0]))
        # Now, in case warnings are errors.
        group.everywhere("restore()", lambda: restore.warn(is_own=is_own))
        return Reading(
            checkpoint,
            restore,
            step,
            stored,
            is_own,
            bool(skipped or rename or new_hyperparameters),
        )

    def apply(self, reading: Reading) -> None:
        earlier, self.half_restored = self.half_restored, reading.checkpoint.path
        try:
            self.group.everywhere("restore()", reading.restore.apply)
        except Exception:  # it says what was changed
            with contextlib.suppress(MismatchError):  # a rank has gone
                if not self.group.agree("restore()", lambda: reading.restore.is_torn, any):
                    self.half_restored = earlier
            raise
        if reading.is_own:
            self.writer.restored(reading.stored)
        self.writer.descend_from(reading.stored, has_weights=reading.restore.has_weights)
        self._history.forget()
        self.overlap.is_owed = False
        self.saver.trusted.clear()
        self.step, self._restored_at = reading.step, self.registry.gradients.steps
        _log.info("Restored %s", self.half_restored)
        self.half_restored = None

    @property
    def is_as_restored(self) -> bool:
        """Whether no optimizer has stepped, and nothing was saved, since a restore."""
        return self._restored_at == self.registry.gradients.steps

    def _elsewhere(self, which: Any) -> Root:
        if not isinstance(which, str | os.PathLike | Checkpoint):
            raise TypeError(
                f'which is {which!r}. Pass "latest", "best", a step, a Checkpoint or a path.'
            )
        # One store's options would be an error, or a leak, on another.
        fits = not self._schemes[0] or _scheme(which) in self._schemes
        return Root(*locate(which, self._storage_options if fits else None))

    @property
    def ranking(self) -> tuple[str, str] | None:
        monitor, mode = self.writer.retention.monitor, self.writer.retention.mode
        return (monitor, mode) if monitor and mode else None

    # Saving.

    def claim(self) -> None:
        """Become the root's writer. Raises if the live state must not go there."""
        if self.half_restored:
            raise MismatchError(
                f"The restore of {self.half_restored} was interrupted, so some objects hold its "
                "state and others do not. Call restore() again. Nothing was saved."
            )
        if not self._has_claimed:
            self.group.from_first("the first step() or save()", self.writer.claim)
            self.registry.watch()
            self._has_claimed = True

    def capture(
        self,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        *,
        before: Callable[[], object] = object,
        has_stepped: bool = False,
        stopping: bool = False,
    ) -> Capture:
        """``before`` runs once the arguments are checked. With ``stopping``, training is over."""
        assert not self.background.in_flight
        started, retention = time.monotonic(), self.writer.retention
        self.claim()

        def capture() -> tuple[Snapshot, dict[str, Any]]:
            facts = self.facts(metrics)
            if metrics and retention.monitor and retention.monitor not in metrics:
                text = "The metrics %s lack the monitor %r, so this checkpoint cannot be the best."
                _log.warning(text, list(metrics), retention.monitor)
            self.step = arguments.step_number(self.step if step is None else step)
            with uninterrupted():
                self.registry.settle()
            before()
            snapshot = self.snapshot(stopping=stopping)
            loaders = self.registry.of(LoaderAdapter)
            stepped = has_stepped or snapshot.optimizer_steps
            idle = stepped and not any(each.attached.was_iterated for each in loaders)
            self._history.check_setup(snapshot, [each.name for each in loaders if idle])
            return snapshot, facts

        self.registry.settle_dealt(partial(self.group.agree, "save()"))
        snapshot, facts = self.group.everywhere("save()", capture)
        if self.registry.review_frozen(partial(self.group.agree, "save()")):
            snapshot = self.group.everywhere("save()", lambda: self.snapshot(stopping=stopping))
        agreed = self.group.agree("save()", lambda: arguments.step_number(self.step), _one_step)
        self._restored_at, self.overlap.is_owed = None, False
        return Capture(snapshot, agreed, facts, started)

    def facts(self, metrics: Mapping[str, Any] | None) -> dict[str, Any]:
        return {
            "metrics": TreeEncoder().encode(plain_metrics(metrics), "metrics"),
            "config": self._config_tree,
            "monitor": self.writer.retention.monitor,
            "mode": self.writer.retention.mode,
        }

    def snapshot(self, *, stopping: bool = False, trial: bool = False) -> Snapshot:
        """This rank's state, encoded. Meanwhile its modules are unwrapped, so Ctrl-C must wait."""
        with uninterrupted(), collector_paused():
            return take_snapshot(self.registry, stopping=stopping, trial=trial)

    def is_saved(self, capture: Capture) -> bool:
        """Whether the last checkpoint holds this very state."""
        return self._history.is_saved(capture.snapshot, capture.step)

    def write(self, capture: Capture, stall: float | None = None) -> Checkpoint:
        """Returns once the checkpoint is durable, and retention has run."""
        stored = self.saver.save(capture.snapshot, capture.step, capture.facts, capture.share)
        self._history.record(capture.snapshot, capture.step)
        seconds = time.monotonic() - capture.started
        if self.group.rank == 0:
            size, stall = human_size(stored.summary.size), seconds if stall is None else stall
            _log.info("Saved %s: %s in %.2f s, stall %.2f s", stored.location, size, seconds, stall)
        return Checkpoint(self.root.store, stored)

    def write_in_background(
        self,
        capture: Capture,
        write: Callable[[Capture, float], Any] | None = None,
        *,
        overlapped: bool = False,
    ) -> "Future[Any]":
        """Returns once this rank's share is copied. Call ``background.finish()`` before the next.

        ``overlapped``, it returns sooner, and the result is False if the save was given up.
        """
        group, overlap = self.group, self.overlap
        share = divide(group, capture.snapshot)

        def copy() -> tuple[list[TensorPayload], list[LateCopy]]:
            with uninterrupted():
                late = overlap.choose(capture.snapshot, share.payloads) if overlapped else []
                copies = self._buffers.copy(share.payloads, late)
                overlap.hold_back((a.target for a in self.registry.of(OptimizerAdapter)), copies)
            return late, copies

        late, copies = group.everywhere("async_save()", copy)
        stall = time.monotonic() - capture.started

        def work() -> Any:
            if overlapped and not overlap.confirm(group, late, copies):
                return False
            return (write or self.write)(capture._replace(share=share), stall)

        return self.background.start(group.in_background(work))

    def wait_for_mirror(self, *, everything: bool = False, together: bool = True) -> None:
        """Until it has the latest, or all that is kept. Not ``together``, only rank 0 waits."""
        writer = self.writer
        if writer.mirror is None or (self.group.rank and not together):
            return

        def waiting(mirror: Uploader) -> Generator[bool, None, None]:
            writer.catch_up()
            yield from mirror.waiting(everything=everything, progress=self._progress)
            writer.expire_spared()

        # In slices, so that a long upload does not outlast the ranks' timeout.
        group = self.group if together else Group()
        with contextlib.closing(waiting(writer.mirror)) as slices:
            while group.from_first("the wait for the mirror", lambda: next(slices, False)):
                pass

    def release(self) -> None:
        """Free the lock, the buffers and the connections. The next call takes them anew."""
        self._has_claimed = False
        self.writer.release()
        self.registry.gradients.unwatch()
        self.overlap.release()
        self._buffers = Buffers()
        self.group.close()


def _notes(catalog: Catalog, stored: Stored) -> Notes | None:
    """No resume fails for them."""
    known = catalog.notes.get(name) if (name := Name.parse(split(stored.path)[1])) else None
    with contextlib.suppress(OSError):
        return (known or Notes()) | (read_notes(cast(Store, stored.source), stored.path) or Notes())
    return known


def _scheme(location: object) -> str:
    """Empty for a local path."""
    scheme, is_url, _ = str(location).partition("://")
    return scheme if is_url and scheme not in ("file", "local") else ""


def _one_step(steps: list[int]) -> int:
    for rank, step in enumerate(steps):
        if step != steps[0]:
            raise MismatchError(
                f"Rank 0 is saving step {steps[0]}, and rank {rank} step {step}. Every rank must "
                "call step() as often as the others. Nothing was saved."
            )
    return steps[0]
