"""Every private member of transformers and of TRL that the integration uses.

``Overrides`` passes the trainer's calls on to a ``Run``, and ``Internals`` serves the run's.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import transformers.trainer
import transformers.utils.hub

from safeckpt.integrations.patching import replaced
from safeckpt.integrations.transformers.hooks import bypassed
from safeckpt.integrations.transformers.options import Options
from safeckpt.integrations.transformers.run import Run

#: The methods of ``Trainer`` that are overridden or called, with their parameters.
METHODS = {
    "_inner_training_loop": "batch_size args resume_from_checkpoint trial ignore_keys_for_eval",
    "_init_training_state": (
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial"
    ),
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
        "steps_trained_in_current_epoch"
    ),
    "_maybe_log_save_evaluate": (
        "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate"
    ),
    "_finalize_training": "trial num_train_samples start_time",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_save_checkpoint": "model trial",
    "_get_output_dir": "trial",
    "_push_from_checkpoint": "checkpoint_folder",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_scaler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "get_resumed_dataloader": "dataloader num_batches",
}
#: What the logged losses are computed from.
COUNTERS = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"),
    "current_flos",
)
#: TRL's count of tokens, its metrics since the last log, and the batches that it has generated.
TRL_TOKENS, TRL_METRICS, TRL_BATCHES = "_total_train_tokens", "_metrics", "_buffered_inputs"
#: Among the counters, what an optuna trial has told its pruner.
REPORTS = "reports"
#: On a parameter that ``from_pretrained`` has read from a file.
LOADED = "_is_hf_initialized"

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def changed_in(stock: type) -> list[str]:
    """The methods that this ``Trainer`` does not have as they are expected."""

    def parameters(name: str) -> str | None:
        method = getattr(stock, name, None)
        return method and " ".join(list(inspect.signature(method).parameters)[1:])

    return [name for name, expected in METHODS.items() if parameters(name) != expected]


def buffers_batches(trainer: Any) -> bool:
    return hasattr(trainer, TRL_BATCHES)


@contextlib.contextmanager
def hub_ignoring(patterns: list[str]) -> Iterator[None]:
    """The trainer has no argument for files that its uploads should leave out."""
    api = transformers.utils.hub.hf_api()

    def upload_folder(*, ignore_patterns: Any = (), **kwargs: Any) -> Any:
        return api.upload_folder(ignore_patterns=[*ignore_patterns, *patterns], **kwargs)

    ours = SimpleNamespace(create_repo=api.create_repo, upload_folder=upload_folder)
    with replaced(transformers.trainer, "hf_api", lambda: ours):
        yield


class Overrides(_Base):  # type: ignore[misc]
    _checkpoint_options: Options
    _resume_request: Any = None
    _safe_run: Run | None = None
    _staging_folder: str | None = None

    def _inner_training_loop(self, batch_size: Any = None, **given: Any) -> Any:
        """It runs again after each failed try of ``auto_find_batch_size``."""
        trial = given.get("trial")
        internals = Internals(self, trial)
        run = Run(self, internals, self._checkpoint_options, self._resume_request, trial)
        folder = run.stand_in or self.args.output_dir  # callbacks write into checkpoint-N too
        with replaced(self, "_safe_run", run), replaced(self.args, "output_dir", folder), run.stack:
            return super()._inner_training_loop(run.start.batch_size(batch_size), **given)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        given = _named(super()._init_training_state, args, kwargs)
        super()._init_training_state(**given)
        if self._safe_run is None:
            raise bypassed(type(self).__name__, "the training loop")
        first = self._safe_run.locate(given["num_update_steps_per_epoch"])
        return given["num_train_epochs"] if first is None else first, 0

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        assert self._safe_run
        self._safe_run.before_wrapping()
        model, loader = super()._prepare_for_training(*args, **kwargs)
        return model, self._safe_run.open(model, loader)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        given = _named(super()._run_epoch, args, kwargs)
        assert self._safe_run

        def boundary() -> None:
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            self._maybe_log_save_evaluate(self._tr_loss, None, *(given[name] for name in names))

        given["train_dataloader"], updates = self._safe_run.begin_epoch(given["epoch"], boundary)
        if updates:  # told of a resume, the trainer counts on from there, and finds no files
            batches = updates * self.args.gradient_accumulation_steps
            given.update(resume_from_checkpoint=_RESUMED, steps_trained_in_current_epoch=batches)
        with replaced(self.args, "ignore_data_skip", False):
            super()._run_epoch(**given)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is in its place already, and skips nothing."""
        return dataloader

    def _load_rng_state(self, checkpoint: Any) -> None:
        if checkpoint is not _RESUMED:
            super()._load_rng_state(checkpoint)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, *args: Any, learning_rate: Any = None, **kwargs: Any
    ) -> None:
        assert self._safe_run
        last = self._safe_run.before_boundary({"norm": grad_norm, "rate": learning_rate})
        super()._maybe_log_save_evaluate(
            tr_loss, last["norm"], *args, learning_rate=last["rate"], **kwargs
        )
        self._safe_run.after_boundary()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._safe_run and self._safe_run.is_returning:  # eval_on_start, which the run has had
            return {}
        # Persistent workers would go on with random streams that no checkpoint has.
        with replaced(self.args, "dataloader_persistent_workers", False):
            return super()._evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._safe_run is None:
            super()._save_checkpoint(model, trial)
        else:
            self._safe_run.save()

    def _get_output_dir(self, trial: Any) -> Any:
        stand_in = self._safe_run and self._safe_run.stand_in
        return self._staging_folder or stand_in or super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging_folder is None:
            with hub_ignoring(self._checkpoint_options.patterns(self.args)):
                super()._push_from_checkpoint(checkpoint_folder)

    def _finalize_training(self, trial: Any, num_train_samples: Any, start_time: float) -> Any:
        assert self._safe_run
        self._safe_run.finish()
        return super()._finalize_training(trial, num_train_samples, self._safe_run.progress.started)

    def _load_best_model(self) -> None:
        if self._safe_run is None or not self._safe_run.load_best():
            super()._load_best_model()


_RESUMED = object()


def _named(method: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """A subclass's method may take ``*args``, so the names are the stock trainer's."""
    return dict(zip(METHODS[method.__name__].split(), args, strict=False), **kwargs)


class Internals:
    def __init__(self, trainer: Any, trial: Any) -> None:
        self._trainer, self._trial = trainer, trial

    def folder(self) -> Path:
        """``output_dir``, or a trial's folder in it."""
        return Path(self._trainer._get_output_dir(self._trial))

    @staticmethod
    def was_loaded(parameter: torch.Tensor) -> bool:
        return bool(getattr(parameter, LOADED, False))

    def counters(self) -> dict[str, Any]:
        trainer = self._trainer
        found = {name: getattr(trainer, name, None) for name in (*COUNTERS, TRL_TOKENS)}
        if self._trial is not None:  # its last result, which the search reads
            found["objective"] = getattr(trainer, "objective", None)
            found[REPORTS] = sorted(self._reports().items()) or None
        if metrics := self._metrics():
            found[TRL_METRICS] = {mode: dict(values) for mode, values in metrics.items()}
        return {name: value for name, value in found.items() if value is not None}

    def set_counters(self, saved: dict[str, Any]) -> None:
        for name, value in saved.items():
            if isinstance(value, torch.Tensor):  # the trainer adds to it in place
                value = value.to(self._trainer.args.device, copy=True)
            if name not in (TRL_METRICS, REPORTS):
                setattr(self._trainer, name, value)
        self._report_again(saved.get(REPORTS, ()))
        for mode, live in self._metrics().items():
            live.clear()
            live.update({k: list(v) for k, v in saved.get(TRL_METRICS, {}).get(mode, {}).items()})

    def _reports(self) -> dict[int, float]:
        """By step. Only optuna's trials have a study, and only on rank 0."""
        trial = self._trial
        trials = trial.study.get_trials(deepcopy=False) if hasattr(trial, "study") else ()
        return next((x.intermediate_values for x in trials if x.number == trial.number), {})

    def _report_again(self, reports: Iterable[tuple[int, float]]) -> None:
        known = set(self._reports())
        for step, value in reports if hasattr(self._trial, "study") else ():
            if step not in known:
                self._trial.report(value, step)
                self._trial.should_prune()  # successive halving notes its rungs here

    def _metrics(self) -> dict[str, Any]:
        found = getattr(self._trainer, TRL_METRICS, None)
        is_trls = isinstance(found, dict) and found.keys() == {"train", "eval"}
        return found if is_trls else {}  # type: ignore[return-value]

    def load_stock(self, folder: Path) -> None:
        trainer = self._trainer
        model = trainer.model_wrapped if trainer.is_fsdp_enabled else trainer.model
        trainer._load_from_checkpoint(str(folder), model)
        trainer._load_optimizer_and_scheduler(str(folder))
        trainer._load_scaler(str(folder))
        trainer._load_rng_state(str(folder))

    def write_export(self, staging: Path) -> None:
        """Have the trainer, with what its subclasses add, write ``checkpoint-N`` in there."""
        trainer = self._trainer
        with (
            replaced(trainer, "_staging_folder", str(staging)),
            replaced(trainer.args, "save_only_model", True),
        ):
            super(Overrides, trainer)._save_checkpoint(trainer.model_wrapped, self._trial)  # type: ignore[misc]

    def push(self, export: Path) -> None:
        self._trainer._push_from_checkpoint(str(export))
