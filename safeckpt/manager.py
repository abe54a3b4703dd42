"""The manager: it composes the state, the policies and the engine."""

import contextlib
import logging
import math
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal

from safeckpt.catalog import Catalog, parse_which
from safeckpt.checkpoint import Checkpoint, locate
from safeckpt.distributed.group import Pulse
from safeckpt.distributed.ranks import join
from safeckpt.engine import arguments
from safeckpt.engine.background import Background
from safeckpt.engine.buffers import Buffers
from safeckpt.engine.history import History
from safeckpt.engine.resume import restore_from_root, restore_named
from safeckpt.engine.save import Saver
from safeckpt.engine.writer import Writer
from safeckpt.errors import CheckpointNotFoundError, MismatchError
from safeckpt.format.collector import collector_paused
from safeckpt.format.stored import Stored
from safeckpt.format.tree import TreeEncoder
from safeckpt.policy.retention import Retention
from safeckpt.policy.save_every import Schedule
from safeckpt.progress import human_size
from safeckpt.signals.handlers import SignalWatch
from safeckpt.state.config import Config
from safeckpt.state.objects.loader import LoaderAdapter
from safeckpt.state.registry import Registry
from safeckpt.state.restore import Restore
from safeckpt.state.snapshot import Snapshot, take_snapshot
from safeckpt.storage import Location, Options, resolve
from safeckpt.storage.base import split
from safeckpt.storage.root import Root

_log = logging.getLogger("safeckpt")


class CheckpointManager:
    """Saves and restores the whole state of a training run. docs/api.md has every argument.

    Build it after the model, the optimizer and the scheduler, and before training changes them.
    """

    def __init__(
        self,
        root: Location,
        *,
        model: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        loader: Any = None,
        objects: Mapping[str, Any] | None = None,
        config: Any = None,
        config_ignore: str | Iterable[str] = (),
        save_every: int | str | timedelta | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        background: bool = False,
        incremental: bool = False,
        allow_nonfinite: bool = False,
        signals: str | int | Iterable[str | int] | None = "auto",
        storage_options: Options = None,
        process_group: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._root, self._storage_options = Root(*resolve(root, storage_options)), storage_options
        self._schedule, self._signals = Schedule(save_every), SignalWatch(signals)
        retention = Retention(
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            monitor=monitor,
            mode=mode,
        )
        arguments.check_flags(
            background=background, incremental=incremental, allow_nonfinite=allow_nonfinite
        )
        self._ranking = (monitor, mode) if monitor and mode else None
        self._config = Config(config, config_ignore)
        self._facts = {
            "config": TreeEncoder().encode(self._config.data, "config"),
            "monitor": monitor,
            "mode": mode,
        }
        slots = dict(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)  # noqa: C408
        named = arguments.named_objects({**slots, "loader": loader}, objects)

        group = self._group = join(process_group)
        self._registry = group.everywhere("construction", lambda: Registry(named, group.ranks))
        #: The number of steps taken. It is saved and restored.
        self.global_step = 0
        me = weakref.ref(self)  # a loader may outlive its manager, and must not keep its lock
        for each in self._registry.of(LoaderAdapter):
            each.target._attach(
                self._registry, group.rank, group.size, lambda: getattr(me(), "global_step", 0)
            )
        self._writer = Writer(self._root, retention)
        self._saver = Saver(self._writer, group, incremental, allow_nonfinite, progress)
        self._history = History(group)
        self._background: Background[Checkpoint] = Background()
        self._buffers = Buffers()
        self._in_background, self._progress = background, progress
        self._is_writing = False  # the root is claimed
        self._is_routine = False  # and no other rank needs to hear of a step
        self._has_stepped = False  # since the last save() or restore()
        self._had_stepped = False  # before the save in flight
        self._restored_at: int | None = None  # the optimizer steps then, if nothing was saved since
        self._was_preempted = False

    @property
    def extra(self) -> dict[Any, Any]:
        """The user's own values. They are saved and restored."""
        values: dict[Any, Any] = self._registry.extra.target
        return values

    @extra.setter
    def extra(self, values: dict[Any, Any]) -> None:
        if not isinstance(values, dict):
            raise TypeError(f"extra must be a dict, not a {type(values).__name__}.")
        self._registry.extra.target = values

    @property
    def preempted(self) -> bool:
        """True once a signal has come, so that a long validation can stop early."""
        return self._was_preempted or bool(self._signals.received)

    def restore(
        self,
        which: "str | int | Checkpoint | Location" = "latest",
        *,
        skip: str | Iterable[str] = (),
        new_hyperparameters: bool = False,
    ) -> Checkpoint | None:
        """Restore everything in place. None only for the latest of a root that has none.

        ``which`` is ``"latest"``, ``"best"``, a step, a ``Checkpoint``, or the path of a checkpoint
        or of another root. ``skip`` names what stays as it is now.
        """
        arguments.check_flags(new_hyperparameters=new_hyperparameters)
        self.wait()
        group, root, skipped = self._group, self._root, arguments.skipped_names(skip)

        def prepare(stored: Stored) -> Restore:
            return Restore(
                self._registry,
                stored,
                self._config,
                rank=group.rank,
                # Rank 0's config is the one stored. Another's may hold its own `local_rank`.
                skip=[*skipped, "config"] if group.rank else skipped,
                new_hyperparameters=new_hyperparameters,
                progress=self._progress if group.rank == 0 else False,
            )

        chosen = parse_which(which)
        source = root if chosen is not None else self._elsewhere(which)
        group.from_first("restore()", self._writer.start)
        stored = None
        if chosen is None:
            stored = restore_named(group, source.store, source.path, prepare)
        if stored is None:
            catalog = self._writer.catalog if str(source) == str(root) else Catalog(source)
            request = "latest" if chosen is None else chosen
            stored = restore_from_root(group, catalog, request, self._ranking, prepare)
        if stored is None:
            if chosen is None:
                raise CheckpointNotFoundError(f"There is no checkpoint at {source}.")
            self._writer.restored()
            return None
        if source.store.describe(split(stored.path)[0]) == str(root):
            self._writer.restored()
        checkpoint = Checkpoint(source.store, stored)
        if "global_step" not in skipped:
            self.global_step = checkpoint.step
        self._has_stepped, self._restored_at = False, self._registry.gradients.steps
        self._history.forget()
        self._saver.trusted.clear()
        self._schedule.restart()
        _log.info("Restored %s", checkpoint.path)
        return checkpoint

    def _elsewhere(self, which: Any) -> Root:
        if not isinstance(which, str | os.PathLike | Checkpoint):
            raise TypeError(
                f'which is {which!r}. Pass "latest", "best", a step, a Checkpoint or a path.'
            )
        # One store's options would be an error, or a leak, on another.
        same_store = str(which).partition("://")[0] == str(self._root).partition("://")[0]
        fits = same_store or self._root.is_local
        return Root(*locate(which, self._storage_options if fits else None))

    def step(self) -> None:
        """Call this last in a step. It counts, and saves if that is due or a signal came."""
        self.global_step = step = self.global_step + 1
        self._has_stepped = True
        schedule = self._schedule
        if (
            not self._is_routine
            or self._signals.received
            or self._background.failure is not None
            or (schedule.steps and not step % schedule.steps)
            or (schedule.deadline < math.inf and time.monotonic() >= schedule.deadline)
        ):
            self._attend()

    def _attend(self) -> None:
        self._claim()
        pulse, every = self._group.pulse(self._pulse()), self._schedule.steps
        if pulse.save_has_failed:
            self._group.pulse_now(pulse)
            self.wait()
        if pulse.signal or pulse.save_is_due or (every and not self.global_step % every):
            self._save(None, None, in_background=self._in_background)

    def _pulse(self) -> Pulse:
        due = time.monotonic() >= self._schedule.deadline
        return Pulse(self._signals.received, due, self._background.failure is not None)

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None
    ) -> Checkpoint:
        """Save now, and return once the checkpoint is durable. ``step`` sets ``global_step``."""
        checkpoint = self._save(step, metrics, in_background=False).result()
        self._has_stepped = False
        return checkpoint

    def async_save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None
    ) -> "Future[Checkpoint]":
        """Like ``save``, but return as soon as the state is copied. One is in flight at a time."""
        future = self._save(step, metrics, in_background=True)
        self._has_stepped = False
        return future

    def _save(
        self, step: int | None, metrics: Mapping[str, Any] | None, *, in_background: bool
    ) -> "Future[Checkpoint]":
        started = time.perf_counter()
        snapshot, step, facts = self._capture(step, metrics)
        self._had_stepped, self._restored_at = self._has_stepped, None
        if in_background and not self._signal():
            payloads = list(snapshot.payloads.values())
            self._group.everywhere("async_save()", lambda: self._buffers.copy(payloads))
            stall = time.perf_counter() - started
            self._schedule.restart()
            return self._background.start(
                self._group.in_background(
                    lambda: self._write(snapshot, step, facts, started, stall)
                )
            )
        future: Future[Checkpoint] = Future()
        future.set_result(self._write(snapshot, step, facts, started))
        self._schedule.restart()
        if signal := self._signal():
            self._signals.stop(signal)
        return future

    def _signal(self) -> int:
        """The signal that any rank has had so far, or 0."""
        return self._group.pulse_now(self._pulse()).signal

    def _capture(
        self, step: int | None, metrics: Mapping[str, Any] | None, *, stopping: bool = False
    ) -> tuple[Snapshot, int, dict[str, Any]]:
        self.wait()
        self._claim()

        def capture() -> tuple[Snapshot, dict[str, Any]]:
            tree = TreeEncoder().encode(arguments.plain_metrics(metrics), "metrics")
            if metrics and self._ranking and self._ranking[0] not in metrics:
                text = "The metrics %s lack the monitor %r, so this checkpoint cannot be the best."
                _log.warning(text, list(metrics), self._ranking[0])
            self.global_step = arguments.step_number(self.global_step if step is None else step)
            with collector_paused():
                snapshot = take_snapshot(self._registry, stopping=stopping)
            loaders = self._registry.of(LoaderAdapter)
            stepped = self._has_stepped or snapshot.optimizer_steps
            idle = stepped and not any(each.target._iterated for each in loaders)
            self._history.check_setup(snapshot, [each.name for each in loaders if idle])
            return snapshot, {**self._facts, "metrics": tree}

        snapshot, facts = self._group.everywhere("save()", capture)
        return snapshot, self._group.agree("save()", lambda: self.global_step, _one_step), facts

    def _write(
        self,
        snapshot: Snapshot,
        step: int,
        facts: dict[str, Any],
        started: float,
        stall: float | None = None,
    ) -> Checkpoint:
        stored = self._saver.save(snapshot, step, facts)
        self._history.record(snapshot, step)
        seconds = time.perf_counter() - started
        if self._group.rank == 0:
            size, stall = human_size(stored.summary.size), seconds if stall is None else stall
            _log.info("Saved %s: %s in %.2f s, stall %.2f s", stored.location, size, seconds, stall)
        return Checkpoint(self._root.store, stored)

    def _claim(self) -> None:
        if not self._is_writing:
            self._group.from_first("the first step() or save()", self._writer.claim)
            self._registry.watch()
            self._is_writing, self._is_routine = True, self._group.size == 1

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure if it had one."""
        try:
            self._background.wait()
        except Exception:
            self._has_stepped |= self._had_stepped  # those steps are not saved after all
            raise

    def close(self) -> None:
        """Wait for the save in flight, then free the lock and the buffers."""
        try:
            self.wait()
        finally:
            self._release()

    def _release(self) -> None:
        self._writer.release()
        self._registry.gradients.unwatch()
        self._buffers = Buffers()
        self._is_writing = self._is_routine = False
        self._group.close()

    def __enter__(self) -> "CheckpointManager":
        self._signals.install()
        self._was_preempted = False
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        signals = self._signals
        try:
            try:
                signal = self._leave(error)
            finally:
                signals.uninstall()
            if error is None and (signal := signal or signals.received):
                signals.stop(signal)
        finally:  # outside the block a signal stops nothing
            self._was_preempted, signals.received = bool(signals.received), 0

    def _leave(self, error: BaseException | None) -> int:
        """Close, after the last save if one is needed. Returns any signal that is still pending."""
        if isinstance(error, KeyboardInterrupt) and self._background.failure is None:
            self._background.abandon()  # the user will not wait
            self._release()
            return 0
        with contextlib.closing(self):
            if error is not None:  # the state may be in the middle of a step
                return 0
            self.wait()
            # Saving a state that was only restored, such as the best, would roll the run back.
            is_restored = self._restored_at == self._registry.gradients.steps
            if (self._signal() and not is_restored) or self._has_stepped:
                started = time.perf_counter()
                snapshot, step, facts = self._capture(None, None, stopping=True)
                if not self._history.is_saved(snapshot, step):
                    self._write(snapshot, step, facts, started)
                self._has_stepped = False
            return self._signal()


def _one_step(steps: list[int]) -> int:
    for rank, step in enumerate(steps):
        if step != steps[0]:
            raise MismatchError(
                f"Rank 0 is saving step {steps[0]}, and rank {rank} step {step}. Every rank must "
                "call step() as often as the others. Nothing was saved."
            )
    return steps[0]
