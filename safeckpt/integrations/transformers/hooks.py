"""The two callbacks that stand before and after all others."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerCallback

from safeckpt.integrations.transformers.run import Run


@contextlib.contextmanager
def hooked(trainer: Any, current: Callable[[], Run | None]) -> Iterator[None]:
    first, last = _First(trainer, current), _Last(trainer, current)
    trainer.callback_handler.callbacks.insert(0, first)
    trainer.callback_handler.callbacks.append(last)
    try:
        yield
    finally:
        trainer.pop_callback(first)
        trainer.pop_callback(last)


class _Hooks(TrainerCallback):
    def __init__(self, trainer: Any, current: Callable[[], Run | None]) -> None:
        self._name, self._current = type(trainer).__name__, current

    @property
    def _run(self) -> Run:
        if not (run := self._current()) or not run.is_open:
            raise bypassed(self._name, "the training loop")
        return run


def bypassed(trainer: str, what: str) -> TypeError:
    return TypeError(
        f"{trainer} replaces {what} of transformers' Trainer, so safeckpt cannot save or resume "
        "it. Call super() in that method, or use a CheckpointManager in your own loop."
    )


class _First(_Hooks):
    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self._run.before_epoch_begin()


class _Last(_Hooks):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._run.after_train_begin()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if not self._run.has_counted():
            raise bypassed(self._name, "the method that logs and saves")

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.is_torn |= control.should_training_stop or control.should_epoch_stop
