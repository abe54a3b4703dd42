"""The trainer's own state, as one of the manager's objects."""

from collections.abc import Mapping
from typing import Any

from safeckpt.errors import UnsupportedTypeError
from safeckpt.format.encode import StateEncoder
from safeckpt.integrations.pl import private
from safeckpt.integrations.pl.limits import is_a, package_of
from safeckpt.integrations.pl.retyping import strip_types
from safeckpt.integrations.pl.settings import OF_VALIDATION, Settings
from safeckpt.state.copies import copied, is_small
from safeckpt.state.dtensor import Unsharder
from safeckpt.state.modules.fit import place

#: The entries of Lightning's checkpoint that the manager's other objects hold.
_ELSEWHERE = ("optimizer_states", "lr_schedulers")


class Record:
    def __init__(self, trainer: Any, loops: private.Loops) -> None:
        self._trainer, self._loops = trainer, loops
        self.settings = Settings(trainer)
        #: How things stood before the hooks of the epoch's start. None between epochs.
        self.top: dict[str, Any] | None = None
        #: The same for the last call of ``train_dataloader``.
        self.loading: dict[str, Any] = {}
        #: The settings that the validation loaders were built under, as for the sanity check.
        self.validation_settings = self.settings.now(OF_VALIDATION)
        #: In a rescue: whether the last batch still ``validates``, and ``has_new_score``.
        self.pending: dict[str, bool] | None = None
        #: What was restored. The ``Fit`` applies it, once the weights are in place.
        self.saved: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        if self.saved:
            return self.saved
        trainer = self._trainer
        # Any other stop may be a time limit, after which the run goes on.
        is_for_good = not self._loops.may_stop or any(
            is_a(each, "EarlyStopping") and each.stopping_reason.name != "NOT_STOPPED"
            for each in trainer.callbacks
        )
        return {
            "hooked": self._hooked(),
            "hparams": _storable(self._hparams()),
            "logged": self._loops.logged(),
            "should_stop": bool(trainer.should_stop and (is_for_good or self.pending)),
            "top": self.top,
            "pending": self.pending,
            "lists": self.lists(),
            "loading": self.loading,
            "validation_loaded_at": self._loops.validation_loaded_at,
            "validation_settings": self.validation_settings,
            "settings": self.settings.as_started,
            "adjusted": self.settings.adjusted(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state

    def lists(self) -> dict[str, int]:
        """The lengths of the module's lists, in which it may collect an epoch's outputs."""
        held = vars(self._trainer.lightning_module).items()
        return {name: len(value) for name, value in held if type(value) is list}

    def _hparams(self) -> dict[str, Any]:
        owners = self._trainer.lightning_module, self._trainer.datamodule
        return {k: v for owner in owners for k, v in private.hyperparameters(owner).items()}

    def _parts(self) -> dict[str, Any]:
        parts = self._trainer.precision_plugin, self._trainer.datamodule
        return {type(part).__qualname__: part for part in parts if part is not None}

    def _hooked(self) -> dict[str, Any]:
        """Lightning's checkpoint as its hooks leave it, with only the weights that they change."""
        trainer, hparams = self._trainer, self._hparams()
        weights = trainer.lightning_module.state_dict()
        # That one fails to load its own state.
        callbacks = [each for each in trainer.callbacks if not is_a(each, "SpikeDetection")]
        checkpoint = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": package_of(trainer).__version__,
            "state_dict": dict(weights),
            "loops": {"fit_loop": self._loops.fit.state_dict()},
            "callbacks": {c.state_key: s for c in callbacks if (s := c.state_dict())},
            **{key: [] for key in _ELSEWHERE},
            **{name: s for name, part in self._parts().items() if (s := part.state_dict())},
            **hparams,
        }
        self._loops.call_save_hooks(checkpoint)
        hooked = checkpoint.get("state_dict", {}).items()
        checkpoint["state_dict"] = {k: v for k, v in hooked if not _is_same(v, weights.get(k))}
        return {key: value for key, value in checkpoint.items() if key not in hparams}

    def mark(self) -> dict[str, Any]:
        """Copies of the small entries."""
        hooked = self._hooked()
        return {
            **_small(hooked),
            "callbacks": _small(hooked.get("callbacks", {})),
            "state_dict": {},
        }

    def apply(self, saved: Mapping[str, Any], marked: Mapping[str, Any] | None = None) -> None:
        """The saved state, or as much of an earlier one as a mark has."""
        trainer, hooked, marked = self._trainer, saved["hooked"], copied(marked or {})
        weights = trainer.lightning_module.state_dict()
        weights.update(hooked["state_dict"])
        callbacks = {**hooked.get("callbacks", {}), **marked.get("callbacks", {})}
        checkpoint = {**hooked, **marked, "callbacks": callbacks, "state_dict": weights}
        if marked:  # the hooks that follow must not change what is applied after them
            checkpoint = {
                **checkpoint,
                **_small(checkpoint),
                "callbacks": callbacks | _small(callbacks),
            }
        self._loops.set_progress(checkpoint["loops"]["fit_loop"])
        for name, part in self._parts().items():
            if name in checkpoint:
                part.load_state_dict(checkpoint[name])
        self._loops.call_load_hooks(checkpoint | self._hparams())
        if not marked:
            self._loops.set_logged(saved["logged"])
            self.settings.apply(saved["adjusted"])
            trainer.should_stop = saved["should_stop"]


def _small(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copied(value) for key, value in entries.items() if is_small(value)}


def _is_same(value: Any, own: Any) -> bool:
    return value is own or (place(value) or 0) == (place(own) or 1)


def _storable(entries: dict[str, Any]) -> dict[str, Any]:
    """A resume needs no hyperparameters, so one that is code fails no save."""
    left_out: dict[str, list[str]] = {}
    for name, entry in list(entries.items()):
        if isinstance(entry, dict):
            left_out[name] = [key for key, value in entry.items() if not _can_store(value)]
            entries[name] = {k: v for k, v in entry.items() if k not in left_out[name]}
    plain, types = strip_types(entries)
    return {"plain": plain, "types": types, "left_out": left_out}


def _can_store(value: Any) -> bool:
    try:
        StateEncoder(Unsharder(None)).encode(strip_types(value)[0], "")
    except UnsupportedTypeError:
        return False
    return True
