"""One stored state into one module, for ``restore`` and ``load_weights`` alike."""

import copy
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from safeckpt.errors import bullets
from safeckpt.format.left_out import LeftOut
from safeckpt.state.base import copy_into, misfit
from safeckpt.state.modules import four_bit
from safeckpt.state.modules.fit import UNEXPECTED, identical, load, misfits, owner_with_logic, place
from safeckpt.state.modules.frozen import Expected
from safeckpt.state.modules.staging import Staging
from safeckpt.state.modules.structure import Structure
from safeckpt.state.modules.unwrap import Survey, has_extra_state
from safeckpt.state.remedy import Remedy, propose
from safeckpt.state.selection import Selection
from safeckpt.torch_private.modules import EXTRA_STATE, IncompatibleKeys


def identities(survey: Survey, prefix: str) -> dict[str, Hashable]:
    """Every name that ``skip`` may match in a live module, as ``Selection`` takes them."""
    named = {**survey.tensors(), **survey.state_dict(), **survey.parameters}
    return {
        prefix + key: place(value) or (id(value) if key in survey.parameters else prefix + key)
        for key, value in named.items()
    }


def shapes(state: Mapping[str, Any]) -> dict[str, tuple[int, ...] | None]:
    """None for a value that has none."""
    return {
        key: tuple(value.shape) if isinstance(value, (torch.Tensor, LeftOut)) else None
        for key, value in ((k, None if is_lazy(v) else v) for k, v in state.items())
    }


def fillable(
    survey: Survey,
    stored: Collection[str],
    notes: Mapping[str, Any],
    selection: Selection,
    prefix: str,
) -> dict[str, torch.Tensor]:
    """The tensors of which loading does nothing but copy the stored value in."""
    if survey.custom():
        return {}
    tensors, made = survey.tensors(), notes.get("made", ())
    with survey.unwrapped() as module:
        plain = {k: v for k, v in tensors.items() if owner_with_logic(module, k) is None}
    # set_extra_state() may make or initialize layers, before torch loads them.
    rebuilt = tuple(f"{k}.".lstrip(".") for k, m in survey.modules.items() if has_extra_state(m))
    return {
        key: tensor
        for key, tensor in selection.taken(plain, prefix).items()
        if key in stored and key not in made and not (is_lazy(tensor) or key.startswith(rebuilt))
    }


class Loading:
    """Making one finds what does not fit. It may stage changes: ``staging.turn(False)`` ends them.

    ``state`` has a ``LeftOut`` in place of each frozen tensor that was not stored.
    """

    def __init__(
        self,
        survey: Survey,
        state: dict[str, Any],
        notes: Mapping[str, Any],
        selection: Selection,
        prefix: str,
        built: Structure | None = None,
    ) -> None:
        self.survey, self.staging = survey, Staging()
        self._selection, self._prefix = selection, prefix
        self._stored, self._lazy = state, notes.get("uninitialized", ())
        self._omitted = selection.taken(notes.get("omitted", {}), prefix)
        #: The keys that would not load as they are, each with the reason.
        self.misfits = self._fit()
        if self.misfits:
            try:
                self.staging.stage(survey, self.misfits, self._state | self._omitted, notes, built)
                if self.staging:
                    self.survey = survey.anew()
                    self.misfits = self._fit()
            except BaseException:
                self.staging.turn(False)
                raise

    def _fit(self) -> dict[str, str]:
        survey, selection, prefix = self.survey, self._selection, self._prefix
        live, tensors = survey.state_dict(), survey.tensors()
        taken = selection.taken(self._stored, prefix)
        # A state dict may have only what is trainable at the time.
        live.update({key: tensors[key] for key in taken if key not in live and key in tensors})
        records = {k: v for k, v in taken.items() if type(v) is LeftOut and k in live}
        stored = [key for key, value in taken.items() if type(value) is not LeftOut]
        expected = {key: (record, live[key]) for key, record in records.items()}
        self.expected = Expected(prefix, expected, [*stored, *self._omitted])
        self._actions, faults = four_bit.offsets(
            survey.parameters, live, {k: taken[k] for k in stored}
        )
        #: The keys that ``load_state_dict`` has nothing to do for.
        self._kept = {*records, *self._actions, *faults}
        self._kept.update(key for key in self._lazy if key in live and is_lazy(live[key]))
        self._kept.update(key for key in self._omitted if key in live and key not in taken)
        self._kept.update(key for key in live if selection.skips(key, prefix))
        state = copy.copy(self._stored)  # with its metadata
        state.clear()
        state.update({key: taken[key] for key in stored})
        state.update({key: live[key] for key in self._kept})
        self._live, self._state, self._tensors = live, state, tensors
        with survey.unwrapped() as module:
            found = misfits(module, live, state, self._kept)
        found |= {k: UNEXPECTED for k, v in taken.items() if type(v) is LeftOut and k not in live}
        for key, value in self._omitted.items():
            if key not in tensors:
                found[key] = UNEXPECTED
            elif not is_lazy(tensors[key]) and (reason := misfit(value, tensors[key])):
                found[key] = reason
        return found | faults

    def remedy(self, *, may_rename: bool, tolerated: Collection[str] = ()) -> Remedy | None:
        """What would do away with the misfits, in names that are relative to the module."""
        stored, live = shapes(self._stored | self._omitted), shapes(self._tensors | self._live)
        ties = identities(self.survey, "")
        return propose(stored, live, self.misfits, ties, may_rename=may_rename, tolerated=tolerated)

    def skipped(self) -> dict[str, bool]:
        """For each skipped key that is not left out, whether it would have loaded."""
        live, stored, prefix = self._live, self._stored, self._prefix
        return {
            prefix + key: key in live and key in stored and _fits(key, stored[key], live[key])
            for key in ({**stored, **live} if self._selection.skipped else ())
            if self._selection.skips(key, prefix) and type(stored.get(key)) is not LeftOut
        }

    def writes(self) -> dict[str, tuple[Any, Any]]:
        keys = (key for key in self._tensors if key in self._state and key not in self._kept)
        return {self._prefix + key: (self._tensors[key], self._state[key]) for key in keys}

    def apply(self, *, may_have_moved: bool = False) -> tuple[IncompatibleKeys, str | None]:
        """Returns the keys that only one side has, and a warning if some did not come back."""
        self.staging.turn(True)
        if may_have_moved:
            self.survey = self.survey.anew()
            self._fit()
        live, state = self._live, self._state
        with self.survey.unwrapped() as module:
            result, unread = load(module, live, state, self._tensors, self._kept)
        for key, value in self._omitted.items():
            if (tensor := self._tensors.get(key)) is not None:
                if is_lazy(tensor):
                    tensor.materialize(value.shape, dtype=value.dtype)
                copy_into(tensor, value)
        for action in self._actions.values():
            action()
        extra = [key for key in self.misfits if type(self._stored.get(key)) is LeftOut]
        result.unexpected_keys.extend(extra)
        return result, self._notice(unread)

    def _notice(self, unread: list[str]) -> str | None:
        now = self.survey.state_dict() if unread else {}
        lost = [
            self._prefix + k for k in unread if k in now and not identical(now[k], self._state[k])
        ]
        if not lost:
            return None
        return (
            "These keys did not come back, since state_dict() writes them and load_state_dict() "
            f"does not read them:\n{bullets(lost, 4)}\n"
            "The checkpoint holds them. Make the module read them, and restore again."
        )


def _fits(key: str, saved: Any, live: Any) -> bool:
    is_tensor = isinstance(live, torch.Tensor) and not key.endswith(EXTRA_STATE)
    return not is_tensor or is_lazy(live) or not misfit(saved, live)
