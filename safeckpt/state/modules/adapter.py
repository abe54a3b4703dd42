"""Modules: the unwrapped state dict, modes, ``requires_grad`` flags and pending gradients."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.errors import warn
from safeckpt.state import dtensor
from safeckpt.state.base import (
    Action,
    Adapter,
    Captured,
    Restoring,
    Saved,
    Shared,
    copy_into,
    nothing,
    paired,
)
from safeckpt.state.copies import copied
from safeckpt.state.modules import ddp, fsdp
from safeckpt.state.modules.fit import load, misfits, place
from safeckpt.state.modules.unwrap import Survey
from safeckpt.state.trainables import Trainables, freeze, frozen_in
from safeckpt.torch_private.modules import EXTRA_STATE, buffers
from safeckpt.torch_private.tensors import version

_HELD_BYTES = 64 << 20


class ModuleAdapter(Adapter[nn.Module]):
    kind = "module"
    device_keys = (EXTRA_STATE,)

    def __init__(self, name: str, target: nn.Module, shared: Shared) -> None:
        super().__init__(name, target, shared)
        named = self._survey().parameters
        self._trainables = Trainables(name, named, shared.gradients)
        self._warned = False
        # These refuse what this torch does not let us store, now and not hours into the run.
        self._wrappers()
        fsdp.records(name, target, named)
        dtensor.require_placements(name, named)

    def _wrappers(self) -> list[Any]:
        return ddp.wrappers_in(self.name, self.target, self.shared.ranks)

    def _survey(self) -> Survey:
        fsdp.reshard(self.target)
        return Survey(self.target, self.name)

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        return ((f"{self.name}.{key}", value) for key, value in self._survey().parameters.items())

    def capture(self) -> Captured:
        survey = self._survey()
        named = survey.parameters
        with survey.unwrapped() as module:
            state = module.state_dict()
        notes = {"eval": survey.evaluating(), **self._trainables.capture(named)}
        if wrappers := self._wrappers():
            notes["ddp"] = list(map(ddp.capture, wrappers))
            if not self._warned and (notice := ddp.without_buckets(self.name, wrappers, "saved")):
                self._warned = True
                warn(notice)
        if unreduced := fsdp.capture(self.name, self.target, named):
            notes["unreduced"] = unreduced
        notes["uninitialized"] = [key for key, value in state.items() if is_lazy(value)]
        for key in notes["uninitialized"]:
            del state[key]
        return Captured(state, notes, "nan", _parameters_in(state, named))

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        survey = self._survey()
        with survey.unwrapped() as module:
            live, named = module.state_dict(), survey.parameters
        yield from paired(outline.state, live)
        yield from ((array, named.get(key)) for key, array in outline.notes["gradients"].items())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        state, notes = saved
        survey, evaluating = self._survey(), set(notes["eval"])
        with survey.unwrapped() as module:
            live = module.state_dict()
            lazy = [key for key in notes["uninitialized"] if key in live and is_lazy(live[key])]
            state.update({key: live[key] for key in lazy})
            found = misfits(module, live, state)
        if found:
            restoring.problems += [f"{self.name}.{key}: {why}" for key, why in found.items()]
            return nothing
        apply_trainables = self._trainables.check(survey.parameters, notes, restoring)
        apply_ddp = ddp.check(self.name, self._wrappers(), notes, restoring)
        apply_fsdp = fsdp.check(self.name, self.target, survey.parameters, notes, restoring)
        for key in lazy:  # loading would try to copy from them
            del state[key]

        def apply() -> None:
            with survey.unwrapped() as module:
                if unread := getattr(load(module, live, state), "unexpected_keys", None):
                    raise KeyError(f"its load_state_dict() does not read {unread[0]}")
            loaded = self._survey()
            loaded.set_modes(evaluating)
            apply_trainables(loaded.parameters)
            apply_ddp()
            apply_fsdp()

        return apply

    def mark(self) -> Any:
        survey = self._survey()
        return {"eval": survey.evaluating(), "frozen": frozen_in(survey.parameters)}

    def rewind(self, mark: Any) -> None:
        survey = self._survey()
        survey.set_modes(set(mark["eval"]))
        freeze(survey.parameters, set(mark["frozen"]))

    def hold(self) -> Action:
        survey = self._survey()
        evaluating, undo_trainables = survey.evaluating(), self._trainables.hold(survey.parameters)
        modules, undo_ddp = survey.modules.values(), ddp.hold(self._wrappers())
        slots = [(each, *item) for each in modules for item in buffers(each).items()]
        extras = [(each, copied(each.get_extra_state())) for each in modules if _has_extra(each)]
        copies, versions, room = [], [], _HELD_BYTES
        for key, tensor in (*self.target.named_buffers(), *survey.parameters.items()):
            if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_inference():
                continue
            if (size := tensor.numel() * tensor.element_size()) <= room:
                room -= size
                copies.append((tensor, tensor.detach().clone()))
            else:
                versions.append((key, tensor, version(tensor)))

        def undo() -> None:
            survey.set_modes(set(evaluating))
            undo_trainables(survey.parameters)
            undo_ddp()
            for module, key, buffer in slots:
                if key in buffers(module) and buffers(module)[key] is not buffer:
                    buffers(module)[key] = buffer
            for module, extra in extras:
                module.set_extra_state(copied(extra))
            for tensor, copy in copies:
                if tensor.shape == copy.shape:
                    copy_into(tensor, copy)
            if changed := [key for key, tensor, then in versions if version(tensor) != then]:
                warn(
                    f"The code above the inner loop changed {self.name}.{changed[0]}, and has now "
                    "done so twice in this epoch, so the resume is not exact. Run that code only "
                    "if loader.position == 0."
                )

        return undo


def _parameters_in(state: dict[str, Any], named: dict[str, nn.Parameter]) -> dict[int, bool]:
    """By id, the values of a state dict that are parameters, and whether each is trainable."""
    found = {id(state[key]): p.requires_grad for key, p in named.items() if key in state}
    if renamed := {place(p): p.requires_grad for key, p in named.items() if key not in state}:
        places = {id(value): place(value) for value in state.values()}
        found |= {key: renamed[at] for key, at in places.items() if at and at in renamed}
    return found


def _has_extra(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state and not isinstance(
        module, torch.jit.ScriptModule
    )
