"""Modules: the unwrapped state dict, modes, ``requires_grad`` flags and pending gradients."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.errors import warn
from safeckpt.format.left_out import LEFT_OUT
from safeckpt.state import dtensor
from safeckpt.state.base import (
    Action,
    Adapter,
    Captured,
    Restoring,
    Saved,
    Shared,
    nothing,
    paired,
)
from safeckpt.state.checksum import Parts
from safeckpt.state.copies import copied
from safeckpt.state.modules import ddp, four_bit, fsdp, staging, transient
from safeckpt.state.modules.custom import CustomState
from safeckpt.state.modules.fit import place
from safeckpt.state.modules.frozen import Base
from safeckpt.state.modules.loading import Loading, fillable, identities
from safeckpt.state.modules.structure import Structure, retie
from safeckpt.state.modules.unwrap import Survey, has_extra_state
from safeckpt.state.replay import hold_tensors
from safeckpt.state.selection import Selection
from safeckpt.state.trainables import Trainables, freeze, frozen_in
from safeckpt.torch_private.modules import EXTRA_STATE, buffers

_HELD_BYTES = 64 << 20
_RESTRUCTURED = "any change of structure"


class ModuleAdapter(Adapter[nn.Module]):
    kind = "module"
    device_keys = (EXTRA_STATE,)

    def __init__(self, name: str, target: nn.Module, shared: Shared) -> None:
        super().__init__(name, target, shared)
        survey = self.survey()
        named = shared.just_found[name] = survey.parameters
        self._trainables = Trainables(name, named, shared.gradients)
        self._warned: set[str] = set()
        # These refuse what this torch does not let us store, now and not hours into the run.
        self.wrappers()
        fsdp.records(name, target, named)
        dtensor.require_placements(name, named)
        shared.guard.note(f"{name}/", survey.tensors())
        self._transient = transient.digests(survey.transient, {})
        self._note_built(survey)
        self._is_as_built = True
        self.base = None if shared.save_frozen else Base(survey)

    def _note_built(self, survey: Survey) -> None:
        self._structure = Structure(survey)
        self._custom = CustomState(self.name, survey, paths) if (paths := survey.custom()) else None

    def before_restore(self) -> None:
        """What the script does to the module before it restores, it will do in a resume too."""
        if self._is_as_built:
            self._note_built(self.survey())
            self._is_as_built = False

    def after_restore(self) -> None:
        self.shared.guard.narrow(f"{self.name}/", lambda: self.survey().tensors())

    def unchanged(self, *, just_built: bool, on_host: bool) -> Parts:
        if not self.base:
            return {}
        return self.base.unchanged(self.survey(), just_built=just_built, on_host=on_host)

    def identities(self) -> dict[str, Hashable]:
        return identities(self.survey(), f"{self.name}.")

    def wrappers(self) -> list[Any]:
        return ddp.wrappers_in(self.name, self.target, self.shared.ranks)

    def survey(self) -> Survey:
        fsdp.reshard(self.target)
        return Survey(self.target, self.name)

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        named = self.shared.just_found.get(self.name) or self.survey().parameters
        return ((f"{self.name}.{key}", value) for key, value in named.items())

    def _once(self, notice: str | None) -> None:
        if notice and notice not in self._warned:
            self._warned.add(notice)
            warn(notice)

    def capture(self) -> Captured:
        survey, self._is_as_built = self.survey(), False
        named, state = survey.parameters, survey.state_dict()
        notes = {"eval": survey.evaluating(), **self._trainables.capture(named)}
        if wrappers := self.wrappers():
            notes["ddp"] = list(map(ddp.capture, wrappers))
            self._once(ddp.without_buckets(self.name, wrappers, "saved"))
        if unreduced := fsdp.capture(self.name, self.target, named):
            notes["unreduced"] = unreduced
        notes["uninitialized"] = [key for key, value in state.items() if is_lazy(value)]
        for key in notes["uninitialized"]:
            del state[key]
        notes |= self._beyond_the_state(survey, state)
        if self.base and self.base.agreed:
            notes[LEFT_OUT] = self.base.leave_out(state)
        parameters = _parameters_in(state, named) | _parameters_in(notes.get("omitted", {}), named)
        captured = Captured(state, notes, "nan", parameters)
        captured.packed = {id(state[key]) for key in four_bit.weights(named) if key in state}
        captured.format_version = 2 if notes.get(LEFT_OUT) else 1
        captured.peers = ddp.peers(self.target) if self.shared.ranks else None
        return captured

    def _beyond_the_state(self, survey: Survey, state: dict[str, Any]) -> dict[str, Any]:
        """What else the same script needs to get this module back. Raises if nothing would do."""
        changes, omitted = self._structure.changes(survey), {}
        if self._custom:
            self._custom.require_readable(survey, state)
            omitted = self._custom.omitted(survey, state, changes.made, self.shared.optimized())
        if changes.others:
            notice = self._structure.judge(self.name, survey, changes, {*state, *omitted})
            if notice and _RESTRUCTURED not in self._warned:
                self._warned.add(_RESTRUCTURED)
                warn(notice)
        notes = {
            "devices": staging.devices(survey, changes.made) if changes.made else None,
            "omitted": omitted,
            "transient": transient.digests(survey.transient, self._transient),
        }
        return {"made": changes.made} | {key: value for key, value in notes.items() if value}

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        survey = self.survey()
        tensors = survey.tensors()
        yield from paired(outline.state, tensors | survey.state_dict())
        yield from paired(outline.notes.get("omitted", {}), tensors)
        yield from paired(outline.notes["gradients"], tensors)

    def names(self) -> set[str]:
        """Its keys, and with a dot at the end the paths of its parts."""
        survey = self.survey()
        return {*survey.tensors(), *survey.state_dict(), *(f"{path}." for path in survey.modules)}

    def homes(self, outline: Saved, selection: Selection) -> Iterator[tuple[Any, Any, bool]]:
        found = fillable(self.survey(), outline.state, outline.notes, selection, f"{self.name}.")
        return ((outline.state[key], tensor, True) for key, tensor in found.items())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        (state, notes), selection, prefix = saved, restoring.selection, f"{self.name}."
        before = self.survey()
        changed = self._structure.changes(before).made | notes.get("made", {})
        loading = Loading(before, state, notes, selection, prefix, self._structure)
        restoring.after_checks.callback(loading.staging.turn, False)
        if loading.misfits:
            restoring.problems += [f"{prefix}{key}: {why}" for key, why in loading.misfits.items()]
            remedy = loading.remedy(may_rename=not restoring.is_renaming)
            restoring.remedies.append(remedy and remedy.below(self.name))
            return nothing
        restoring.expected.append(loading.expected)
        restoring.writes |= loading.writes()
        restoring.skipped_fits |= loading.skipped()
        survey, evaluating = loading.survey, set(notes["eval"])
        if not (restoring.resized and self.name in restoring.per_rank):  # they may name the rank
            live = transient.digests(survey.transient, self._transient)
            if notice := transient.notice(prefix, notes.get("transient", {}), live):
                restoring.notices.append(notice)
        stored = {**state, **notes.get("omitted", {})}
        if self._custom and (notice := self._custom.stale(prefix, survey, stored, selection)):
            restoring.notices.append(notice)
        notes = _selected(notes, survey.parameters, selection, prefix)
        named = selection.taken(survey.parameters, prefix)
        apply_trainables = self._trainables.check(named, notes, restoring)
        apply_ddp = ddp.check(self.name, self.wrappers(), notes, restoring)
        apply_fsdp = fsdp.check(self.name, self.target, survey.parameters, notes, restoring)

        def apply() -> None:
            if notice := loading.apply(may_have_moved=restoring.runs_own_code)[1]:
                restoring.afterwards.append(notice)
            if changed:
                retie(self.survey(), selection.taken(changed, prefix), stored)
            loaded = self.survey()
            loaded.set_modes(evaluating)
            apply_trainables(selection.taken(loaded.parameters, prefix))
            apply_ddp()
            apply_fsdp()

        return apply

    def mark(self) -> Any:
        survey = self.survey()
        return {"eval": survey.evaluating(), "frozen": frozen_in(survey.parameters)}

    def rewind(self, mark: Any) -> None:
        survey = self.survey()
        survey.set_modes(set(mark["eval"]))
        freeze(survey.parameters, set(mark["frozen"]))

    def hold(self) -> Action:
        survey = self.survey()
        evaluating, undo_trainables = survey.evaluating(), self._trainables.hold(survey.parameters)
        modules, undo_ddp = survey.modules.values(), ddp.hold(self.wrappers())
        slots = [(each, *item) for each in modules for item in buffers(each).items()]
        extras = [
            (each, copied(each.get_extra_state())) for each in modules if has_extra_state(each)
        ]
        tensors = (*self.target.named_buffers(), *survey.parameters.items())
        undo_tensors = hold_tensors(((f"{self.name}.{k}", v) for k, v in tensors), _HELD_BYTES)

        def undo() -> None:
            survey.set_modes(set(evaluating))
            undo_trainables(survey.parameters)
            undo_ddp()
            for module, key, buffer in slots:
                if key in buffers(module) and buffers(module)[key] is not buffer:
                    buffers(module)[key] = buffer
            for module, extra in extras:
                module.set_extra_state(copied(extra))
            undo_tensors()

        return undo


def _selected(
    notes: dict[str, Any], named: dict[str, nn.Parameter], selection: Selection, prefix: str
) -> dict[str, Any]:
    """The notes, with the skipped parameters as they are now."""
    if not selection.skipped:
        return notes
    built = [*selection.taken(dict.fromkeys(notes["frozen_as_built"]), prefix)]
    built += [key for key in frozen_in(named) if selection.skips(key, prefix)]
    parts = {key: selection.taken(notes.get(key, {}), prefix) for key in ("gradients", "unreduced")}
    return {**notes, **parts, "frozen_as_built": built}


def _parameters_in(state: dict[str, Any], named: dict[str, nn.Parameter]) -> dict[int, bool]:
    """By id, the values of a state dict that are parameters, and whether each is trainable."""
    if not state:
        return {}
    found = {id(state[key]): p.requires_grad for key, p in named.items() if key in state}
    if renamed := {place(p): p.requires_grad for key, p in named.items() if key not in state}:
        places = {id(value): place(value) for value in state.values()}
        found |= {key: renamed[at] for key, at in places.items() if at and at in renamed}
    return found
