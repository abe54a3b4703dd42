"""The trainer's arguments that shape a run. One that a hook changes in training is state."""

from collections.abc import Mapping
from typing import Any

from safeckpt.errors import bullets, warn

_ARGUMENTS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision"),
    *("limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
)
#: Lightning works the last one out from the loader's length.
_NAMES = (*_ARGUMENTS, "val_check_batch")


class Settings:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.as_started: dict[str, Any] = {}
        #: Those that the script gives otherwise than it did. They hold, whatever a hook had set.
        self._new: set[str] = set()

    def _now(self) -> dict[str, Any]:
        found = {name: getattr(self._trainer, name, "timed") for name in _NAMES}
        return {name: getattr(value, "value", value) for name, value in found.items()}

    def note_start(self) -> None:
        self.as_started = self._now()

    def adjusted(self) -> dict[str, Any]:
        return _differing(self._now(), self.as_started)

    def compare(self, saved: Mapping[str, Any], where: str, *, is_meant: bool) -> None:
        # A trainer that fits again starts with what its hooks have left.
        then = saved["settings"]
        new = _differing(_differing(self.as_started, then), then | saved["adjusted"])
        self.as_started, self._new = then | new, set(new)
        lines = [f"{k}: {then[k]} in the checkpoint, {new[k]} now" for k in _ARGUMENTS if k in new]
        if lines and not is_meant:
            warn(
                f"{where} was saved with other training arguments:\n{bullets(lines)}\nThe run "
                "goes on from there with the new ones. For a new run, choose another root."
            )

    def apply(self, adjusted: Mapping[str, Any]) -> bool:
        """Whether that has changed one."""
        wanted = _differing({**self.as_started, **adjusted}, self._now())
        for name in (names := wanted.keys() - self._new):
            setattr(self._trainer, name, wanted[name])
        return bool(names)


def _differing(these: Mapping[str, Any], those: Mapping[str, Any]) -> dict[str, Any]:
    """As text, since a limit of 1 is one batch, and one of 1.0 is all."""
    return {
        name: value for name, value in these.items() if str(value) != str(those.get(name, value))
    }
