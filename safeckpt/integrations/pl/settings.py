"""The trainer's settings that shape a run. One that a hook changes in training is state."""

import functools
from collections.abc import Mapping
from typing import Any

from safeckpt.errors import bullets, warn

#: Those that take effect as the loaders are built.
OF_TRAINING, OF_VALIDATION = ("limit_train_batches", "val_check_interval"), ("limit_val_batches",)
#: A script that changes one of these between two jobs is warned.
_COMPARED = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision"),
    *(*OF_TRAINING, *OF_VALIDATION, "check_val_every_n_epoch"),
)
#: It is None as long as it is what the loaders gave, which may be otherwise in the next job.
_BATCHES = "fit_loop.max_batches"
_NAMES = (
    *(*_COMPARED, "val_check_batch", "reload_dataloaders_every_n_epochs", "log_every_n_steps"),
    *("fit_loop.min_epochs", "fit_loop.max_epochs", _BATCHES),
    *("fit_loop.epoch_loop.min_steps", "fit_loop.epoch_loop.max_steps"),
)


class Settings:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.as_started: dict[str, Any] = {}
        self.note_loaders()

    def _slot(self, name: str) -> tuple[Any, str]:
        *path, last = name.split(".")
        return functools.reduce(getattr, path, self._trainer), last

    def now(self, names: tuple[str, ...] = _NAMES) -> dict[str, Any]:
        found = {name: getattr(*self._slot(name), "timed") for name in names}
        if found.get(_BATCHES) == self._batches:
            found[_BATCHES] = None
        return {name: getattr(value, "value", value) for name, value in found.items()}

    def note_loaders(self) -> None:
        self._batches = getattr(*self._slot(_BATCHES))

    def note_start(self) -> None:
        self.as_started = self.now()

    def adjusted(self) -> dict[str, Any]:
        return _differing(self.now(), self.as_started)

    def compare(self, saved: Mapping[str, Any], where: str, *, is_meant: bool) -> None:
        """What the script now gives otherwise holds, so ``saved`` loses a hook's value of it."""
        then = saved["settings"]
        # A trainer that fits again starts with what its hooks have left.
        new = _differing(_differing(self.as_started, then), then | saved["adjusted"])
        self.as_started = then | new
        earlier = (saved["top"] or {}).get("adjusted", {}), saved["loading"].get("settings", {})
        for values in (*earlier, saved["adjusted"], saved["validation_settings"]):
            for name in new:
                values.pop(name, None)
        lines = [f"{k}: {then[k]} in the checkpoint, {new[k]} now" for k in _COMPARED if k in new]
        if lines and not is_meant:
            warn(
                f"{where} was saved with other training arguments:\n{bullets(lines)}\nThe run "
                "goes on from there with the new ones. For a new run, choose another root."
            )

    def apply(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """These, and the rest as they started. Returns those that it had to set."""
        changed = _differing({**self.as_started, **values}, self.now())
        for name, value in changed.items():
            is_as_loaded = name == _BATCHES and value is None
            setattr(*self._slot(name), self._batches if is_as_loaded else value)
        return changed


def _differing(these: Mapping[str, Any], those: Mapping[str, Any]) -> dict[str, Any]:
    """As text, since a limit of 1 is one batch, and one of 1.0 is all."""
    return {key: value for key, value in these.items() if str(value) != str(those.get(key, value))}
