"""When a run writes and removes its ``checkpoint-N`` folders, and which of them is the best."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import broadcast_object_list
from transformers.trainer import TRAINER_STATE_NAME

from safeckpt import rng
from safeckpt.errors import warn
from safeckpt.integrations.patching import replaced
from safeckpt.integrations.transformers import exports

if TYPE_CHECKING:
    from safeckpt.integrations.transformers.private import Internals


class Exporter:
    """Every rank makes the same calls, since a sharded model is gathered for its export."""

    def __init__(self, trainer: Any, internals: "Internals", folder: Path) -> None:
        self._trainer, self._internals, self._folder = trainer, internals, folder

    @property
    def best(self) -> Any:
        """The step of the best export, or None."""
        return exports.step_of(self._trainer.state.best_model_checkpoint)

    def note_best(self, last_exported: int | None) -> bool:
        """Before an export. Returns whether it will be the best."""
        state = self._trainer.state
        step = state.best_global_step
        if step and step in (state.global_step, last_exported):
            state.best_model_checkpoint = str(exports.path(self._folder, step))
        return bool(step == state.global_step)

    def find_best(self) -> None:
        """After a resume, since ``output_dir`` may have moved."""
        state = self._trainer.state
        if self.best is not None:
            here = exports.path(self._folder, self.best)
            if here.is_dir() or not Path(state.best_model_checkpoint).is_dir():
                state.best_model_checkpoint = str(here)

    def export(self, *, may_push: bool = True) -> None:
        export = exports.path(self._folder, self._trainer.state.global_step)
        self._write(export)
        if may_push and self._trainer.args.push_to_hub:
            self._internals.push(export)
        self._rotate()

    def _write(self, export: Path) -> None:
        state, is_writer = self._trainer.state, self._trainer.args.should_save
        best = state.best_model_checkpoint
        with exports.staging(self._folder, is_writer=is_writer) as staging, rng.preserved():
            staged = exports.path(staging, state.global_step)
            if is_writer:
                staged.mkdir()
            self._internals.write_export(staging)
            has_moved, state.best_model_checkpoint = state.best_model_checkpoint != best, best
            if is_writer:
                if has_moved:  # into the staging folder
                    state.save_to_json(str(staged / TRAINER_STATE_NAME))
                exports.publish(staged, export)

    def _rotate(self) -> None:
        args, now = self._trainer.args, self._trainer.state.global_step
        if args.should_save:
            steps = exports.steps_in(self._folder)
            exports.remove(
                self._folder, exports.expired(steps, now, self.best, args.save_total_limit)
            )

    def repair(self, last_exported: int | None) -> None:
        """The job may have died between a checkpoint and its export."""
        step = self._trainer.state.global_step
        if last_exported == step:
            if self._lacks(exports.path(self._folder, step)):
                self._write(exports.path(self._folder, step))
            self._rotate()

    def repair_best(self, state_then: Callable[[], Any]) -> None:
        """Once its weights are loaded. The mirror has no exports."""
        trainer = self._trainer
        if self._lacks(best := Path(trainer.state.best_model_checkpoint)):
            trainer.store_flos()  # or the export would add them to the earlier state
            with replaced(trainer, "state", state_then()):
                trainer.state.best_model_checkpoint = str(best)
                self._write(best)
            self._rotate()

    def finish(self, root: Any) -> None:
        """With a limit of 1 only the best outlasts the run. Stock would delete file by file."""
        state, args = self._trainer.state, self._trainer.args
        if self.best is None:
            return
        if self._lacks(Path(state.best_model_checkpoint)):
            if not args.load_best_model_at_end:
                warn(
                    f"The best model's folder, {state.best_model_checkpoint}, is gone, so "
                    "best_model_checkpoint is None. A mirror holds no such folders. If "
                    f"{root} or its mirror has step {self.best}, load_best_model_at_end=True "
                    "writes the folder again, and safeckpt.load_weights reads that step."
                )
                state.best_model_checkpoint = None
        elif args.save_total_limit == 1 and args.should_save:
            exports.remove(self._folder, set(exports.steps_in(self._folder)) - {self.best})

    def _lacks(self, export: Path) -> bool:
        return bool(broadcast_object_list([not export.is_dir()])[0])
