"""One run of the trainer's loop: its manager, and what happens at each point of that loop.

A resumed run starts up as the first one did, through ``on_train_start``, and is then restored.
The state is whole only after a batch with its validation and its schedulers, and after an epoch
with its hooks, so only there does the manager step.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from safeckpt import rng
from safeckpt.data.loader import DataLoader
from safeckpt.errors import warn
from safeckpt.integrations.options import TRAINER
from safeckpt.integrations.patching import replaced
from safeckpt.integrations.pl import changes
from safeckpt.integrations.pl.feed import Dormant, Feed, converted, has_own_streams
from safeckpt.integrations.pl.limits import is_a
from safeckpt.integrations.pl.metrics import metrics_of
from safeckpt.integrations.pl.private import Loops
from safeckpt.integrations.pl.rates import Rates
from safeckpt.integrations.pl.record import Record
from safeckpt.integrations.pl.settings import OF_TRAINING, OF_VALIDATION
from safeckpt.manager import (
    CheckpointManager,
    forgo_last_save,
    keep_for_rescue,
    mark,
    replay,
    step_to,
)
from safeckpt.state.copies import copied

#: The objects that stand for the trainer. A replay leaves them to us.
_OWN = TRAINER, "loader"


class Fit:
    """Its methods wrap the loops' own, and stand in the order in which those run."""

    def __init__(
        self,
        trainer: Any,
        loops: Loops,
        as_built: Rates,
        options: dict[str, Any],
        restoring: dict[str, Any],
    ) -> None:
        self._trainer, self._loops, self._as_built = trainer, loops, as_built
        self._options, self._restoring = options, restoring
        self._record, self._feed = Record(trainer, loops), Feed(loops)
        #: Ends the replay of a resumed epoch's first hooks.
        self._undo: Callable[[], None] | None = None
        self._has_validated = self._has_ever_validated = False
        self._last_score: Any = None
        self.stack = contextlib.ExitStack()
        for loop, name, wrapper in (
            (loops.fit, "setup_data", self._setup_data),
            (loops.fit, "on_run_start", self._start),
            (loops.fit, "on_advance_start", self._begin_epoch),
            (loops.epoch, "on_run_start", self._begin_batches),
            (loops.validation, "setup_data", self._setup_validation),
            (loops.validation, "reset", self._begin_validation),
            (loops.epoch, "on_advance_end", self._end_batch),
            (loops.fit, "on_advance_end", self._end_epoch),
            (loops.fit, "on_run_end", self._end),
        ):
            wrapped = functools.partial(wrapper, getattr(loop, name))
            self.stack.enter_context(replaced(loop, name, wrapped))
        self._block = self.stack.enter_context(contextlib.ExitStack())

    def _setup_data(self, stock: Callable[[], None]) -> None:
        trainer, loops = self._trainer, self._loops
        if loops.wants_loaders:
            state = trainer.datamodule and copied(trainer.datamodule.state_dict())
            loading = {"epoch": trainer.current_epoch, "data": state, "rng": rng.get_global_state()}
            loading["settings"] = self._record.settings.now(OF_TRAINING)
            self._record.loading, process = loading, trainer.strategy.process_dataloader
            loops.forget_stock_positions()
            with replaced(trainer.strategy, "process_dataloader", lambda x: Dormant(process(x))):
                stock()
            self._record.settings.note_loaders()
        elif self._record.loading:
            return
        if loops.combined is not None:
            loaders = (x.loader if isinstance(x, Dormant) else x for x in loops.combined.flattened)
            loops.combined.flattened = list(map(converted, loaders))
            loops.hide_positions()

    def _start(self, stock: Callable[[], None]) -> None:
        stock()
        trainer, record = self._trainer, self._record
        self._optimizers = self._registered()
        self._loops.note_metrics()
        record.settings.note_start()
        objects = {**self._optimizers, TRAINER: record, "loader": self._feed}
        given: dict[str, Any] = self._options | {
            "objects": {**(self._options.get("objects") or {}), **objects}
        }
        with self._as_built.in_place() if trainer.ckpt_path else contextlib.nullcontext():
            manager = self._manager = CheckpointManager(model=trainer.strategy.model, **given)
        if given.get("signals", "auto"):
            self._loops.leave_sigterm()
        self._block.enter_context(manager)
        checkpoint = manager.restore(**self._restoring)
        if checkpoint and record.saved:
            self._resume(record.saved, checkpoint.path)
        manager.global_step = trainer.global_step

    def _registered(self) -> dict[str, Any]:
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        found = {"optimizer": list(self._trainer.optimizers), "scheduler": schedulers}
        one = {name: each[0] for name, each in found.items() if len(each) == 1}
        return one | {f"{name}s": each for name, each in found.items() if len(each) > 1}

    def _resume(self, saved: dict[str, Any], where: str) -> None:
        trainer, record, top = self._trainer, self._record, saved["top"]
        is_meant = bool(self._restoring.get("new_hyperparameters"))
        record.settings.compare(saved, where, is_meant=is_meant)
        changes.of_folders(saved["hooked"].get("callbacks", {}), trainer.checkpoint_callbacks)
        with rng.preserved():
            self._reload(saved)
            record.apply(saved)
        if not (saved["pending"] and saved["pending"]["has_new_score"]):
            self._last_score = self._score()
        if not saved["pending"]:
            self._end_if_over(saved, where)
        if top:
            trainer.should_stop = False
            self._undo = replay(
                self._manager, None if self._restoring.get("skip") else top["manager"], _OWN
            )
            with rng.preserved():
                record.apply(saved, top["own"])
            record.settings.apply(top["adjusted"])
        else:
            self._feed.seek()
            self._feed.saved = None
            changes.of_metrics(saved["logged"]["metrics"], metrics_of(trainer))

    def _end_if_over(self, saved: dict[str, Any], where: str) -> None:
        if self._loops.fit.done:
            warn(
                f"The run in {where} has finished, so fit() only loads its result. For a new run, "
                "choose another root."
            )
        elif self._is_out_of_time():
            self._trainer.should_stop = saved["should_stop"] = True
            warn(
                f"The run in {where} has used up its max_time, which counts all its jobs, so "
                "fit() only loads its result. To train on, raise max_time."
            )

    def _is_out_of_time(self) -> bool:
        left = (each.time_remaining() for each in self._trainer.callbacks if is_a(each, "Timer"))
        is_out = any(each is not None and each <= 0 for each in left) and self._loops.may_stop
        return bool(self._trainer.strategy.broadcast(is_out))

    def _reload(self, saved: dict[str, Any]) -> None:
        """Have the script build the loaders that the saved run had, from what it had then."""
        trainer, loops, record, loading = self._trainer, self._loops, self._record, saved["loading"]
        had_other_settings = record.settings.apply(loading.get("settings", {}))
        if had_other_settings or loading.get("epoch") or loading.get("data"):
            if loading.get("data") and trainer.datamodule:
                trainer.datamodule.load_state_dict(copied(loading["data"]))
            if loading:
                rng.set_global_state(loading["rng"])
            loops.drop_loaders()
            with loops.in_epoch(loading.get("epoch", 0)):
                loops.fit.setup_data()
        record.loading, epoch = loading, saved["validation_loaded_at"]
        record.settings.apply(saved["adjusted"] | saved["validation_settings"])
        has_other_limit = epoch == 0 and saved["adjusted"].keys() & set(OF_VALIDATION)
        if epoch > 0 or has_other_limit or (loading.get("data") and trainer.enable_validation):
            with loops.in_epoch(int(max(epoch, 0))):
                loops.reload_validation()

    def _begin_epoch(self, stock: Callable[[], None]) -> None:
        self._loops.fit.setup_data()
        if self._undo is None:
            with rng.preserved():
                own = self._record.mark()
            self._record.top = {
                "manager": mark(self._manager, _OWN),
                "own": own,
                "lists": self._record.lists(),
                "adjusted": self._record.settings.adjusted(),
            }
        stock()

    def _begin_batches(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        record, undo, self._undo = self._record, self._undo, None
        if undo and (saved := record.saved):
            undo()
            record.top = saved["top"]
            with rng.preserved():
                record.apply(saved)
                self._feed.seek()
            changes.of_lists(saved["top"]["lists"], saved["lists"], record.lists())
            changes.of_metrics(saved["logged"]["metrics"], metrics_of(self._trainer))
        pending = record.saved and record.saved["pending"]
        record.saved, done = None, self._loops.epoch.batch_progress.current.ready
        with rng.preserved() if done else contextlib.nullcontext():
            fetched = self._feed.begin(fetcher, self._trainer.current_epoch, done)
        with self._loops.without_iterating():
            stock(fetcher)
        if fetched is not None:
            fetcher.fetched = fetched
        if pending and pending["validates"]:
            self._loops.validate_now(fetcher)

    def _setup_validation(self, stock: Callable[[], None]) -> None:
        before = self._loops.combined_for_validation
        with rng.preserved():  # a resumed run comes to it at another time
            stock()
        if self._loops.combined_for_validation is not before:
            self._record.validation_settings = self._record.settings.now(OF_VALIDATION)

    def _begin_validation(self, stock: Callable[[], None]) -> None:
        combined = self._loops.combined_for_validation
        combined.flattened = [
            converted(each, seed=0) if has_own_streams(each) else each
            for each in combined.flattened
        ]
        for each in combined.flattened:
            if isinstance(each, DataLoader):
                each.set_epoch(self._loops.fit.total_batch_idx + 1)
        self._has_validated = self._has_ever_validated = True
        stock()

    def _end_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        if self._options.get("save_on_error") and self._loops.will_validate(fetcher):
            self._keep_for_rescue(validates=True)
        stock(fetcher)
        if self._loops.has_read_the_epoch:  # the epoch's end comes next
            self._keep_for_rescue(validates=False)
            return
        metrics = self._metrics(is_epoch_end=False) if self._has_validated else None
        # If the run stops here, a later one can go on in this epoch.
        self._step({} if metrics is None and self._loops.epoch.done else metrics)

    def _keep_for_rescue(self, *, validates: bool) -> None:
        has_new_score = self._score() is not self._last_score
        self._record.pending = {"validates": validates, "has_new_score": has_new_score}
        keep_for_rescue(self._manager, self._trainer.global_step)
        self._record.pending = None

    def _score(self) -> Any:
        return self._trainer.callback_metrics.get(self._options.get("monitor"))

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        self._feed.end()
        self._record.top = None
        if self._loops.has_read_the_epoch or not self._loops.epoch.done:
            metrics = self._metrics(is_epoch_end=True)
            self._step({} if metrics is None and not self._options.get("save_every") else metrics)
        else:
            forgo_last_save(self._manager)

    def _metrics(self, *, is_epoch_end: bool) -> dict[str, Any] | None:
        """Those to save with, if the monitor has a new value."""
        trainer, monitor = self._trainer, self._options.get("monitor")
        self._has_validated, found = False, trainer.callback_metrics
        if monitor is None:
            is_due = is_epoch_end and not self._options.get("save_every")
        else:
            score, self._last_score = self._last_score, found.get(monitor)
            is_overdue = is_epoch_end and (
                self._has_ever_validated or not trainer.enable_validation
            )
            is_due = found[monitor] is not score if monitor in found else is_overdue
            is_due = trainer.strategy.broadcast(is_due)  # it may be logged on rank 0 alone
        return {k: v for k, v in found.items() if torch.numel(v) == 1} if is_due else None

    def _step(self, metrics: dict[str, Any] | None) -> None:
        if self._optimizers and self._registered() != self._optimizers:
            self._optimizers = {}
            warn(
                "The trainer's optimizers or schedulers were replaced during fit(). Checkpoints "
                "hold the first ones, so a resume from here on will not be exact. Change them in "
                "place, as with add_param_group."
            )
        step_to(self._manager, self._trainer.global_step, metrics)

    def _end(self, stock: Callable[[], None]) -> None:
        self._block.close()  # before on_train_end, which may put averaged weights in place
        stock()
