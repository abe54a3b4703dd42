"""The manager: it decides when its checkpointer saves, and tells the callbacks."""

import contextlib
import enum
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from signal import Signals
from types import TracebackType
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

from safeckpt import hooks, rng
from safeckpt.callbacks import Callback, Dispatcher
from safeckpt.checkpoint import Checkpoint
from safeckpt.distributed.group import Pulse
from safeckpt.engine import arguments
from safeckpt.engine.checkpointer import Capture, Checkpointer
from safeckpt.engine.rehearsal import Rehearsal
from safeckpt.engine.rescue import Rescue
from safeckpt.engine.resume_check import ResumeCheck
from safeckpt.engine.tolerance import Tolerance
from safeckpt.errors import ResumeWarning, warn
from safeckpt.interrupts import uninterrupted
from safeckpt.policy.outage import Outage
from safeckpt.policy.retention import Retention
from safeckpt.policy.save_every import Schedule
from safeckpt.signals.handlers import SignalWatch
from safeckpt.state.config import Config
from safeckpt.state.kept.tensors import Doubt
from safeckpt.storage import Location, Options
from safeckpt.storage.root import Root

_Saved: TypeAlias = "Checkpoint | Literal[False]"  # False for a failure that is tolerated

_log = logging.getLogger("safeckpt")


class _Phase(enum.Enum):
    #: A step has only the schedule and the signals to look at.
    ROUTINE = enum.auto()
    #: It may also have to claim the root, rehearse, hear other ranks or finish a background save.
    WATCHFUL = enum.auto()
    #: A callback is running, in the middle of one of our calls.
    CALLBACK = enum.auto()


_ROUTINE = _Phase.ROUTINE  # step() is quicker without the look-up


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
        keep_full: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        background: bool | Literal["overlap"] = False,
        incremental: bool = False,
        allow_nonfinite: bool = False,
        save_frozen: bool = True,
        per_rank: str | Iterable[str] = (),
        signals: str | int | Iterable[str | int] | None = "auto",
        storage_options: Options = None,
        process_group: Any = None,
        progress: bool | None = None,
        callbacks: Callback | Iterable[Callback] | None = (),
        mirror: "Location | None" = None,
        tolerate_outage: str | timedelta | None = None,
        save_on_error: bool = False,
    ) -> None:
        self._schedule, self._signals = Schedule(save_every), SignalWatch(signals)
        self._callbacks, self._outage = Dispatcher(callbacks), Outage(tolerate_outage)
        retention = Retention(
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            keep_full=keep_full,
            monitor=monitor,
            mode=mode,
        )
        self._background = arguments.background_mode(background)
        arguments.check_flags(
            incremental=incremental,
            allow_nonfinite=allow_nonfinite,
            save_frozen=save_frozen,
            save_on_error=save_on_error,
        )
        slots = dict(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)  # noqa: C408
        engine = self._checkpointer = Checkpointer(
            root,
            arguments.named_objects({**slots, "loader": loader}, objects),
            mirror=mirror,
            config=Config(config, config_ignore),
            retention=retention,
            incremental=incremental,
            allow_nonfinite=allow_nonfinite,
            save_frozen=save_frozen,
            per_rank=arguments.skipped_names(per_rank, "per_rank"),
            storage_options=storage_options,
            process_group=process_group,
            progress=progress,
        )
        self._rehearsal = Rehearsal(
            engine, prepared_later=self._callbacks.prepares_saves, tolerant=bool(self._outage.limit)
        )
        self._tolerance = Tolerance(engine, self._outage)
        self._check, self._rescue = ResumeCheck(engine), Rescue(engine) if save_on_error else None
        self._phase, self._has_lent_extra = _Phase.WATCHFUL, False
        #: The calls of step(): all of them, those before the script's last save() or restore(),
        #: and those before the last such call that has succeeded.
        self._steps = self._steps_asked = self._steps_saved = 0
        if hooks.observer:
            hooks.observer.on_build(self, engine.root, engine.registry, engine.group)

    @property
    def global_step(self) -> int:
        """The number of steps taken. It is saved and restored."""
        return self._checkpointer.step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self._checkpointer.step = step

    @property
    def extra(self) -> dict[Any, Any]:
        """The user's own values. They are saved and restored."""
        self._has_lent_extra = True
        values: dict[Any, Any] = self._checkpointer.registry.extra.target
        return values

    @extra.setter
    def extra(self, values: dict[Any, Any]) -> None:
        if not isinstance(values, dict):
            raise TypeError(f"extra must be a dict, not a {type(values).__name__}.")
        self._checkpointer.registry.extra.target = values

    @property
    def preempted(self) -> bool:
        """True once a signal has come, so that a long validation can stop early."""
        return bool(self._signals.received or self._signals.ended_by)

    def restore(
        self,
        which: "str | int | Checkpoint | Location" = "latest",
        *,
        skip: str | Iterable[str] = (),
        rename: Mapping[str, str] | None = None,
        new_hyperparameters: bool = False,
        memory_limit: int | str | None = None,
    ) -> Checkpoint | None:
        """Restore everything in place. None only for the latest of a root that has none.

        ``which`` is ``"latest"``, ``"best"``, a step, a ``Checkpoint``, or the path of a checkpoint
        or of another root. ``rename`` maps stored prefixes to live ones, and ``skip`` names what
        stays as it is now.
        """
        arguments.check_flags(new_hyperparameters=new_hyperparameters)
        self._begin("restore()")
        self._finish_background()
        self._report()
        if hooks.observer:
            which = hooks.observer.before_restore(self, which)
        reading = self._checkpointer.read(
            which,
            skip=skip,
            rename=rename,
            new_hyperparameters=new_hyperparameters,
            memory_limit=memory_limit,
        )
        checkpoint = reading.checkpoint if reading else None
        with uninterrupted():
            if reading:
                self._check.stop(forget=True)
                if self._rescue:
                    self._rescue.release()
                self._checkpointer.apply(reading)
                self._steps_asked = self._steps_saved = self._steps
                self._schedule.restart()
            self._notify("on_restore", checkpoint)
        # A rollback is meant to take another course, and the audit compares for itself.
        may_differ = self._steps or hooks.observer
        if reading and not (may_differ or reading.is_altered):
            self._check.restored(reading)
        self._report()
        if hooks.observer:
            hooks.observer.on_restore(self, checkpoint)
        return checkpoint

    def step(self) -> None:
        """Call this last in a step. It counts, and saves if that is due or a signal came."""
        if self._phase is not _ROUTINE:
            self._begin("step()")
        engine, schedule = self._checkpointer, self._schedule
        engine.step = engine.step + 1  # not in place, in case the script has set it to a tensor
        self._steps += 1
        if (
            self._phase is not _ROUTINE
            or self._signals.received
            or (schedule.steps and not engine.step % schedule.steps)
            or (schedule.deadline < math.inf and time.monotonic() >= schedule.deadline)
        ):
            self._attend(is_due=bool(schedule.steps and not engine.step % schedule.steps))

    def _step_to(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        if self._phase is not _ROUTINE:
            self._begin("step()")
        engine, schedule = self._checkpointer, self._schedule
        is_due = metrics is not None or schedule.is_passed(engine.step, step)
        engine.step = step
        self._steps += 1
        is_late = time.monotonic() >= schedule.deadline
        if self._phase is not _ROUTINE or self._signals.received or is_due or is_late:
            self._attend(is_due=is_due, metrics=metrics)

    def _attend(self, *, is_due: bool, metrics: Mapping[str, Any] | None = None) -> None:
        self._phase = _Phase.WATCHFUL
        engine, rehearsal = self._checkpointer, self._rehearsal
        engine.claim()
        keep_for_rescue(self, engine.step)
        have_met, finding = self._check.step() if self._check.steps_left else (False, None)
        if rehearsal.is_over:
            pulse = (engine.group.pulse_now if have_met else engine.group.pulse)(self._pulse())
        else:
            rehearsal.step(will_save=self._schedule.is_set or self._signals.in_block)
            pulse = engine.group.pulse_now(self._pulse())
        if pulse.save_has_ended:
            pulse = engine.group.pulse_now(self._pulse())
            self._finish_background(whole=False)
        if pulse.signal:
            self._save(None, metrics, in_background=False)
        elif pulse.save_is_due or is_due:
            self._finish_background()
            if self._tolerance.allows_a_try():
                self._save(None, metrics, in_background=bool(self._background), is_scheduled=True)
        self._report()
        if finding:
            warn(finding, ResumeWarning)
        is_busy = engine.background.in_flight or self._outage.since is not None
        is_busy = is_busy or bool(self._rescue or self._check.steps_left)
        if hooks.observer:
            hooks.observer.on_step(self, has_saved=bool(pulse.save_is_due or is_due))
        elif rehearsal.is_over and engine.group.size == 1 and not is_busy:
            self._phase = _Phase.ROUTINE

    def _pulse(self) -> Pulse:
        outage, has_ended = self._outage, self._checkpointer.background.outcome is not None
        deadline = self._schedule.deadline if outage.since is None else outage.retry_at
        is_due = time.monotonic() >= deadline or self._checkpointer.overlap.is_owed
        return Pulse(self._signals.received, is_due, has_ended)

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None
    ) -> Checkpoint:
        """Save now, and return once the checkpoint is durable. ``step`` sets ``global_step``."""
        return self._save_as_asked("save()", step, metrics, in_background=False).result()

    def async_save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None
    ) -> "Future[Checkpoint]":
        """Like ``save``, but return as soon as the state is copied. One is in flight at a time."""
        return self._save_as_asked("async_save()", step, metrics, in_background=True)

    def _save_as_asked(
        self, call: str, step: int | None, metrics: Mapping[str, Any] | None, *, in_background: bool
    ) -> "Future[Checkpoint]":
        self._begin(call)
        self._finish_background()
        self._steps_asked = self._steps
        future = self._save(step, metrics, in_background=in_background)
        self._report()
        if hooks.observer:
            hooks.observer.on_save_call(self)
        return future

    def _save(
        self,
        step: int | None,
        metrics: Mapping[str, Any] | None,
        *,
        in_background: bool,
        is_scheduled: bool = False,
    ) -> "Future[Any]":
        """An earlier failure does not stop it: that waits for ``_report``."""
        engine = self._checkpointer
        self._finish_background()
        overlapped = is_scheduled and self._background == "overlap" and not engine.overlap.is_owed
        capture = self._capture(step, metrics)
        if self._steps and not hooks.observer:
            self._check.record()
        write = self._tolerance.write if is_scheduled else engine.write
        if in_background and not signal_on_any_rank(self):
            future = engine.write_in_background(capture, write, overlapped=overlapped)
            self._schedule.restart()
            return future
        future = Future()
        future.set_result(self._write(capture, write))
        self._schedule.restart()
        if signal := signal_on_any_rank(self):
            if not future.result():  # now it may not fail
                self._write(capture, engine.write)
            self._stop(signal)
        return future

    def _capture(
        self, step: int | None, metrics: Mapping[str, Any] | None, *, stopping: bool = False
    ) -> Capture:
        before = functools.partial(self._notify, "before_save")
        has_stepped = self._steps != self._steps_saved
        self._check.stop(forget=True)
        capture = self._checkpointer.capture(
            step, metrics, before=before, has_stepped=has_stepped, stopping=stopping
        )
        if self._rescue:
            self._rescue.cover()
        return capture

    def _write(self, capture: Capture, write: Callable[[Capture], _Saved]) -> _Saved:
        try:
            checkpoint = write(capture)
        except Exception:  # which stands for both
            if (earlier := self._checkpointer.background.take_failure()) is not None:
                _log.error("The background save before this one failed too.", exc_info=earlier)
            raise
        if checkpoint:
            self._saved(checkpoint)
        return checkpoint

    def _finish_background(self, *, whole: bool = True) -> None:
        """``whole`` also waits for the done-callbacks of its future."""
        background = self._checkpointer.background
        if whole or background.outcome is None:
            background.join()
        with uninterrupted():
            if checkpoint := background.finish():
                self._saved(checkpoint)
        if whole:
            self._check.wait()

    def _saved(self, checkpoint: Checkpoint) -> None:
        self._steps_saved = self._steps_asked
        self._tolerance.succeeded(checkpoint)
        self._check.saved()
        if self._rescue:
            self._rescue.saved()
        self._notify("on_save", checkpoint)

    def _report(self) -> None:
        """Raise what went wrong on the side, now that this call's own work is done."""
        try:
            self._callbacks.raise_kept()
        finally:
            if (failure := self._checkpointer.background.take_failure()) is not None:
                raise failure

    def _stop(self, signal: int) -> NoReturn:
        """The state is saved. The signal may have come to another rank only."""
        self._signals.received = self._signals.received or signal
        with contextlib.suppress(OSError):  # the end of the block tries once more, and raises
            self._checkpointer.wait_for_mirror()
        if not self._signals.has_stopped:
            self._notify("on_preempt", Signals(signal))
        # Not raised, since a scheduler requeues the job by its exit status.
        if (failure := self._checkpointer.background.take_failure()) is not None:
            warn(f"A background save failed before the preemption: {failure!r}")
        self._report()
        self._signals.stop(signal)

    def _begin(self, call: str) -> None:
        if self._phase is _Phase.CALLBACK:
            raise RuntimeError(
                f"A callback called {call} on its own manager, which is in the middle of another "
                "call. Set a flag in the callback, and make the call from the loop."
            )
        self._phase = _Phase.WATCHFUL

    def _notify(self, hook: str, *arguments: object) -> None:
        if self._callbacks:
            try:
                self._phase = _Phase.CALLBACK
                self._callbacks.notify(hook, self, *arguments)
            finally:
                self._phase = _Phase.WATCHFUL

    def wait(self) -> None:
        """Wait for the save in flight and for the mirror, and raise if either has failed."""
        background = self._checkpointer.background
        if self._phase is _Phase.CALLBACK or background.is_this_thread:
            return
        background.join()
        # Callbacks swap the global generators, so on_save is left to the training thread.
        if not (background.is_for_another_thread and isinstance(background.outcome, Checkpoint)):
            self._finish_background()
            self._report()
        self._checkpointer.wait_for_mirror()

    def close(self) -> None:
        """Wait for the save in flight and for the mirror, then free the lock and the buffers."""
        self._begin("close()")
        self._close(is_clean=True)

    def _close(self, *, is_clean: bool) -> None:
        """After an error the other ranks may be gone, and only the latest state is waited for."""
        engine = self._checkpointer
        self._finish_background()
        try:
            engine.wait_for_mirror(everything=is_clean, together=is_clean)
        except Exception:  # not Ctrl-C, after which the upload goes on
            engine.release()
            raise
        engine.release()
        self._report()
        if is_clean:
            engine.overlap.warn_if_owed()

    def __enter__(self) -> "CheckpointManager":
        self._signals.install()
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
                self._leave(error)
            finally:
                signals.uninstall()
            if error is None and signals.received:  # it came after the last look
                self._stop(signals.received)
        finally:
            signals.end_block()

    def _leave(self, error: BaseException | None) -> None:
        """Close, after the last save. An error means at most a rescue, as it may be in mid-step."""
        engine, self._phase = self._checkpointer, _Phase.WATCHFUL
        is_pending = self._signals.received and not self._signals.has_stopped
        is_second_ctrl_c = isinstance(error, KeyboardInterrupt) and is_pending
        try:
            if is_second_ctrl_c and engine.background.outcome is None:
                engine.background.abandon()  # the user will not wait
                return
            if error is not None and self._rescue and not self._signals.has_stopped:
                self._leave_by_rescue(self._rescue)
                return
            try:
                if error is None:
                    self._save_last()
            except (Exception, SystemExit):
                self._close(is_clean=False)
                raise
            self._close(is_clean=error is None)
        except KeyboardInterrupt:
            engine.background.abandon()
            raise
        finally:
            self._check.stop(forget=True)
            if self._rescue:
                self._rescue.release()
            engine.release()

    def _leave_by_rescue(self, rescue: Rescue) -> None:
        """Only logs, so that the exception that goes on is the user's own."""
        engine, prepares = self._checkpointer, self._callbacks.prepares_saves
        try:
            self._finish_background()
            self._check.stop(forget=True)
            before = self._before_rescue if prepares else None
            path = (checkpoint := engine.write(rescue.capture(before))).path
            _log.warning("After the error, step %d was saved to %s", checkpoint.step, path)
            self._notify("on_save", checkpoint)
        except Doubt as doubt:
            _log.warning("Nothing was saved after the error: %s.", doubt)
        except Exception as failure:
            _log.warning("Nothing was saved after the error: the save failed with %r", failure)
        try:
            self._close(is_clean=False)
        except Exception as failure:
            _log.warning("Closing the manager after the error failed with %r", failure)

    def _before_rescue(self) -> None:
        """What a callback puts in ``extra`` now is of a later moment, even if it looks the same."""
        self._has_lent_extra = False
        self._notify("before_save")
        if self._has_lent_extra:
            raise Doubt("a callback's before_save sets extra, and the step is over")

    def _save_last(self) -> None:
        engine = self._checkpointer
        self._finish_background()
        # Saving a state that was only restored, such as the best, would roll the run back.
        is_preempted = signal_on_any_rank(self) and not engine.is_as_restored
        if (is_preempted or self._steps != self._steps_saved) and not engine.half_restored:
            self._steps_asked = self._steps
            capture = self._capture(None, None, stopping=True)
            if not engine.is_saved(capture):
                self._write(capture, engine.write)
            self._steps_saved = self._steps
        if signal := signal_on_any_rank(self):
            self._stop(signal)


def signal_on_any_rank(manager: CheckpointManager) -> int:
    """The signal that any rank has had so far, or 0. For integrations: every rank must call it.

    ``manager.preempted`` is this rank's alone, so it cannot decide on a collective ``save()``.
    """
    return manager._checkpointer.group.pulse_now(manager._pulse()).signal


def step_to(
    manager: CheckpointManager, step: int, metrics: Mapping[str, Any] | None = None
) -> None:
    """``step()`` for a framework whose own count may stand still, or move by several.

    A save is due if the count has passed a multiple of ``save_every``, or if there are ``metrics``
    to go with it. Every rank must give the same step, and all or none of them metrics.
    """
    manager._step_to(step, metrics)


def keep_for_rescue(manager: CheckpointManager, step: int) -> None:
    """With ``save_on_error``, an exception from here on saves the present state as that step.

    ``step()`` does this. A framework does it before it validates, if a resume can go on from there.
    """
    if manager._rescue and manager._signals.in_block:
        manager._rescue.keep(step)


def forgo_last_save(manager: CheckpointManager) -> None:
    """The end of the ``with`` block is not to save the steps taken so far."""
    manager._steps_asked = manager._steps_saved = manager._steps


class Setup(NamedTuple):
    roots: list[Root]  # the root, and its mirror if there is one
    rank: int
    ranking: tuple[str, str] | None  # `monitor` and `mode`


def setup_of(manager: CheckpointManager) -> Setup:
    """What a callback may need to know of how its manager was built."""
    engine = manager._checkpointer
    mirror = engine.writer.mirror
    return Setup(
        [engine.root, *([mirror.root] if mirror else [])], engine.group.rank, engine.ranking
    )


def mark(manager: CheckpointManager, skip: Iterable[str] = ()) -> Any:
    """A copy of the small state, in types that a checkpoint can hold, for ``replay``."""
    return manager._checkpointer.registry.mark(skip)


def replay(
    manager: CheckpointManager, marked: Any = None, skip: Iterable[str] = ()
) -> Callable[[], None]:
    """For a framework that runs its start-up code again after a restore.

    Puts the small state back to a mark, if one is given. Calling the result undoes that, and
    what has happened to the small state since.
    """
    return manager._checkpointer.registry.replay(marked or {"rng": rng.get_global_state()}, skip)
