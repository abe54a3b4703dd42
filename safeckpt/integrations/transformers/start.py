"""How a run starts, as far as the trainer must know before it has built its optimizer."""

from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from safeckpt.checkpoint import Checkpoint
from safeckpt.errors import CheckpointNotFoundError, MismatchError, warn
from safeckpt.integrations.options import TRAINER
from safeckpt.integrations.transformers.place import Place
from safeckpt.integrations.transformers.progress import Progress


class Start:
    """From one of our checkpoints, from the folder of a stock one, or from the beginning."""

    def __init__(self, trainer: Any, origin: Checkpoint | Path | None) -> None:
        self._trainer, self.origin = trainer, origin
        #: The ``Progress`` in our checkpoint, or the ``TrainerState`` in a stock one.
        self.saved: Any = None
        self.stock: Any = None
        #: Where the loop over epochs starts. None if it has nothing left to do.
        self.place: Place | None = None
        self.is_finished = False
        if isinstance(origin, Checkpoint):
            try:
                self.saved = origin.load(TRAINER)
            except CheckpointNotFoundError as error:
                raise MismatchError(
                    f"{origin.path} was not saved by a Trainer. Choose another output_dir, or "
                    "take its weights alone with safeckpt.load_weights."
                ) from error
        elif origin:
            self.stock = TrainerState.load_from_json(str(origin / TRAINER_STATE_NAME))

    def batch_size(self, asked: int) -> int:
        """``auto_find_batch_size`` goes on with what it had found."""
        found = self.stock and self.stock.train_batch_size
        found = self.saved["settings"]["train_batch_size"] if self.saved else found
        return min(asked, found) if found and self._trainer.args.auto_find_batch_size else asked

    def locate(self, progress: Progress, updates_per_epoch: int, *, compare: bool) -> None:
        self.fill(progress)
        scale = 1.0
        if isinstance(self.origin, Checkpoint):
            then = self.saved["settings"]
            if compare:
                progress.compare(then, self.origin.path)
            scale = then["samples a step"] / progress.settings()["samples a step"]
        elif self.stock:
            epoch, updates = divmod(self.stock.global_step, updates_per_epoch)
            progress.place = Place(epoch, updates) if updates else Place(epoch - 1, 0, True, True)
        self.is_finished = bool(self.origin) and not progress.pending and self._has_nothing_left()
        if self.is_finished:
            warn(
                f"The run in {getattr(self.origin, 'path', self.origin)} has finished, so train() "
                "only loads its result. For a new run, choose another output_dir."
            )
        self.place = progress.place.resumed(is_finished=self.is_finished, scale=scale)

    def fill(self, progress: Progress) -> None:
        if self.saved:
            progress.load_state_dict(self.saved)
        elif self.stock:
            progress.take_over(self.stock)

    def _has_nothing_left(self) -> bool:
        """A stop that another callback asked for may be a time limit, after which a run goes on."""
        state = self._trainer.state
        return state.global_step >= state.max_steps or any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in self._trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )
