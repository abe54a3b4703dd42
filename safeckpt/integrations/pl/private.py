"""Every private member of Lightning and of torchmetrics that ``SafeCheckpoint`` uses."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch

from safeckpt.errors import UnsupportedTypeError
from safeckpt.integrations.patching import replaced
from safeckpt.integrations.pl.limits import INSTALL, is_a, package_of
from safeckpt.integrations.pl.metrics import fit_trackers, metrics_of, tracker_lengths
from safeckpt.state.copies import copied, same
from safeckpt.torch_private.probe import missing

#: Those that a trainer has before its loop runs.
MEMBERS = (
    *(f"fit_loop.{name}" for name in ("setup_data", "on_run_start", "on_advance_start")),
    *(f"fit_loop.{name}" for name in ("on_advance_end", "on_run_end", "epoch_progress")),
    *(f"fit_loop._{name}" for name in ("combined_loader", "combined_loader_states_to_load")),
    *(f"fit_loop._{name}" for name in ("last_train_dl_reload_epoch", "should_reload_train_dl")),
    *(f"fit_loop._{name}" for name in ("resuming_from_checkpoint", "can_stop_early")),
    *(f"fit_loop.epoch_loop.{name}" for name in ("on_run_start", "on_advance_end", "_results")),
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._should_check_val_fx",
    *(f"fit_loop.epoch_loop.val_loop.{name}" for name in ("_combined_loader", "setup_data")),
    *(f"fit_loop.epoch_loop.val_loop._{name}" for name in ("last_val_dl_reload_epoch", "results")),
    "_signal_connector._original_handlers",
    *(f"_checkpoint_connector.{name}" for name in ("resume_start", "_loaded_checkpoint")),
    *(f"_logger_connector._{name}" for name in ("first_loop_iter", "current_fx")),
    *(f"_logger_connector._{name}_metrics" for name in ("callback", "logged", "progress_bar")),
)
_LOGGED = [name.partition(".")[2] for name in MEMBERS if name.startswith("_logger_connector")]
_HOW_LOGGED = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "metric_attribute"),
)


def check_members(trainer: Any) -> None:
    if absent := missing(trainer, *MEMBERS):
        raise UnsupportedTypeError(
            f"Lightning {package_of(trainer).__version__} has no {absent}, which an exact "
            f"resume needs. {INSTALL}"
        )


@contextlib.contextmanager
def screening_files(trainer: Any, is_wanted: Callable[[Any, Any], bool]) -> Iterator[None]:
    """Lightning reads ``ckpt_path`` as ever, and goes on as without it unless it is wanted."""
    connector = trainer._checkpoint_connector
    stock = connector.resume_start

    def read(path: Any = None, *args: Any, **kwargs: Any) -> None:
        stock(path, *args, **kwargs)
        if path and not is_wanted(path, connector._loaded_checkpoint):
            connector._loaded_checkpoint = {}
            stock(None)
        undo.close()  # later calls are the tuner's, or the script's own

    with contextlib.ExitStack() as undo:
        undo.enter_context(replaced(connector, "resume_start", read))
        yield


class Loops:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self.fit = trainer, trainer.fit_loop
        self.epoch, self.validation = self.fit.epoch_loop, self.fit.epoch_loop.val_loop
        self._call = import_module(f"{package_of(trainer).__name__}.trainer.call")
        self._as_started: dict[str, dict[str, Any]] = {}

    # The loops.

    @property
    def has_read_the_epoch(self) -> bool:
        return bool(self.epoch._num_ready_batches_reached())

    def will_validate(self, fetcher: Any) -> bool:
        return bool(self.epoch._should_check_val_fx(fetcher))

    def validate_now(self, fetcher: Any) -> None:
        """End the batch with a validation, even if a clock had asked for it."""
        with replaced(
            self.epoch, "_should_check_val_fx", lambda _: self._trainer.enable_validation
        ):
            self.epoch.on_advance_end(fetcher)

    @property
    def may_stop(self) -> bool:
        """Whether ``min_epochs`` and ``min_steps`` are reached."""
        return bool(self.fit._can_stop_early)

    def set_progress(self, saved: dict[str, Any]) -> None:
        """Without Lightning's own way of restarting, which guesses where it stood."""
        self.fit.load_state_dict(saved)
        inner = self.epoch.automatic_optimization, self.epoch.manual_optimization
        for loop in (self.fit, self.epoch, self.validation, *inner):
            loop.on_iteration_done()

    def leave_sigterm(self) -> None:
        """Lightning's handler would signal the other ranks, and start a collective of its own."""
        earlier = self._trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        if earlier is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, earlier)

    # The loaders.

    @property
    def combined(self) -> Any:
        return self.fit._combined_loader

    @property
    def combined_for_validation(self) -> Any:
        return self.validation._combined_loader

    @property
    def wants_loaders(self) -> bool:
        return self.combined is None or bool(self.fit._should_reload_train_dl)

    def drop_loaders(self) -> None:
        self.fit._combined_loader = None

    def forget_stock_positions(self) -> None:
        self.fit._combined_loader_states_to_load = []

    def hide_positions(self) -> None:
        """Or a file of ``ModelCheckpoint`` would not fit the script's own loaders."""
        self.combined._state_dicts = list

    @property
    def validation_loaded_at(self) -> float:
        return float(self.validation._last_val_dl_reload_epoch)

    def reload_validation(self) -> None:
        self.validation._combined_loader, self._trainer.validating = None, True
        self.validation.setup_data()
        self._trainer.training = True

    @contextlib.contextmanager
    def in_epoch(self, epoch: int) -> Iterator[None]:
        with replaced(self.fit.epoch_progress.current, "completed", epoch):
            yield

    def without_iterating(self) -> contextlib.AbstractContextManager[None]:
        return replaced(self.fit, "_resuming_from_checkpoint", True)

    # The hooks of a checkpoint.

    def call_save_hooks(self, checkpoint: dict[str, Any]) -> None:
        self._call._call_callbacks_on_save_checkpoint(self._trainer, checkpoint)
        self._call._call_lightning_module_hook(self._trainer, "on_save_checkpoint", checkpoint)

    def call_load_hooks(self, checkpoint: dict[str, Any]) -> None:
        self._call._call_lightning_module_hook(self._trainer, "on_load_checkpoint", checkpoint)
        self._call._call_callbacks_on_load_checkpoint(self._trainer, checkpoint)
        self._call._call_callbacks_load_state_dict(self._trainer, checkpoint)

    # What `self.log` and torchmetrics have added up.

    def note_metrics(self) -> None:
        """At the start. An attribute that differs later is state, and not a setting."""
        self._as_started = {
            name: copied(_plain(each)) for name, each in metrics_of(self._trainer).items()
        }

    def _state_of(self, name: str, metric: Any) -> dict[str, Any]:
        then = self._as_started.get(name, {})
        changed = {k: v for k, v in _plain(metric).items() if not same(v, then.get(k))}
        return {**changed, **metric.metric_state, "_update_count": metric._update_count}

    def logged(self) -> dict[str, Any]:
        connector, results = self._trainer._logger_connector, self.epoch._results.values()
        return {
            "last": {name: getattr(connector, name) for name in _LOGGED},
            "sums": [_sum(each) for each in results if not each.has_reset],
            "trackers": tracker_lengths(self._trainer),
            "metrics": {
                name: self._state_of(name, x) for name, x in metrics_of(self._trainer).items()
            },
        }

    def set_logged(self, saved: dict[str, Any]) -> None:
        fit_trackers(self._trainer, saved["trackers"])
        metrics, results = metrics_of(self._trainer), self.epoch._results
        for name in metrics.keys() & saved["metrics"].keys():
            # Copies, since the metrics of a collection share their states until they update.
            for key, value in {**copied(saved["metrics"][name]), "_computed": None}.items():
                setattr(metrics[name], key, value)
        results.clear()
        self.validation._results.clear()  # of a validation that an earlier fit() broke off
        for each in saved["sums"]:
            how, state = each["how"], each["state"]
            value = state["value"] if state else metrics.get(how["metric_attribute"])
            if value is not None and not each["has_group"]:
                results.log(
                    **how, value=value, batch_size=1, sync_dist_fn=self._trainer.strategy.reduce
                )
                vars(list(results.values())[-1]).update(state, _forward_cache=each["cache"])
        for name, value in saved["last"].items():
            setattr(self._trainer._logger_connector, name, value)


def _plain(metric: Any) -> dict[str, Any]:
    """Wrappers such as ``MinMaxMetric`` and ``Running`` keep state that they do not declare."""
    others = (*metric.metric_state, "_computed", "_forward_cache")
    found = ((key, value) for key, value in vars(metric).items() if key not in others)
    return {k: v for k, v in found if type(v) in (int, float) or isinstance(v, torch.Tensor)}


def _sum(result: Any) -> dict[str, Any]:
    meta = result.meta
    how = {name: getattr(meta, name) for name in _HOW_LOGGED}
    how |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should}
    how |= {"rank_zero_only": meta.sync.rank_zero_only}
    state = {key: value.detach() for key, value in result.metric_state.items()}
    cache = result._forward_cache
    cache = cache.detach() if isinstance(cache, torch.Tensor) else None
    return {"how": how, "state": state, "cache": cache, "has_group": meta.sync.group is not None}


def hyperparameters(owner: Any) -> dict[str, Any]:
    """A module's or a data module's entries in a checkpoint."""
    if owner is None or not owner.hparams:
        return {}
    entries = {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)}
    if is_a(owner.hparams, "Container"):  # OmegaConf's
        entries[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner.hparams
        entries[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)  # type: ignore[assignment]
    if hasattr(owner, "_hparams_name"):
        entries[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
    return entries


def combine(combined: Any, sources: list[Any], saved: Any) -> Callable[[], Any]:
    """Start an epoch that reads from ``sources``. The result says where it stands among them."""
    with replaced(combined, "_flattened", sources):
        mode = iter(combined)._iterator
    vars(mode).update(saved or {})
    return lambda: {"_idx": mode._idx, "_consumed": list(getattr(mode, "_consumed", ()))}


def reads_ahead(fetcher: Any) -> bool:
    return bool(getattr(fetcher, "batches", None))
