"""Modules: the unwrapped state dict, modes, ``requires_grad`` flags and pending gradients."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.errors import warn
from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved, Shared, copy_into
from safeckpt.state.fit import misfits
from safeckpt.state.unwrap import unwrapped, wrapper_modes

_HELD_BYTES = 64 << 20


class ModuleAdapter(Adapter[nn.Module]):
    kind = "module"

    def __init__(self, name: str, target: nn.Module, shared: Shared) -> None:
        super().__init__(name, target, shared)
        #: The frozen parameters as the script built them, and as the run that goes on did.
        self._script = self._built = self.mark()["frozen"]

    def _named(self) -> dict[str, nn.Parameter]:
        with unwrapped(self.target, self.name) as module:
            return dict(module.named_parameters(remove_duplicate=False))

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        return ((f"{self.name}.{key}", value) for key, value in self._named().items())

    def capture(self) -> Captured:
        with unwrapped(self.target, self.name) as module:
            state = module.state_dict()
            named = dict(module.named_parameters(remove_duplicate=False))
            notes = _flags(module, named)
        notes["frozen_as_built"] = self._built
        notes["gradients"] = self.shared.gradients.capture(named.items())
        notes["uninitialized"] = [key for key, value in state.items() if is_lazy(value)]
        for key in notes["uninitialized"]:
            del state[key]
        trainable = {id(state[key]): p.requires_grad for key, p in named.items() if key in state}
        return Captured(state, notes, "nan", trainable)

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        yield from super().counterparts(Saved(outline.state))
        named = self._named()
        yield from ((array, named.get(key)) for key, array in outline.notes["gradients"].items())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        state, notes = saved
        with unwrapped(self.target, self.name) as module:
            live = module.state_dict()
            named = dict(module.named_parameters(remove_duplicate=False))
            lazy = {key: live[key] for key in notes["uninitialized"] if key in live}
            lazy = {key: value for key, value in lazy.items() if is_lazy(value)}
            state.update(lazy)
            found = misfits(module, live, state)
        gradients = notes["gradients"]
        restoring.problems += [f"{self.name}.{key}: {why}" for key, why in found.items()]
        if not found:
            restoring.problems += self.shared.gradients.problems(self.name, named, gradients)
        if restoring.resized and any(type(value) is torch.Tensor for value in gradients.values()):
            restoring.notices.append(
                f"{self.name} was saved in the middle of gradient accumulation by another number "
                "of ranks, so the next optimizer step weighs its samples unevenly."
            )

        frozen, built = set(notes["frozen"]), list(notes["frozen_as_built"])
        changed = [key for key in set(built) ^ set(self._script) if key in named]
        if restoring.new_hyperparameters:
            built = self._script
            frozen = frozen.difference(changed) | set(built).intersection(changed)
        else:
            restoring.overruled += [
                f"{self.name}.{key}.requires_grad: {key not in built} in the checkpoint, "
                f"{key in built} now"
                for key in sorted(changed)
            ]
        flags = {"eval": set(notes["eval"]), "frozen": frozen}

        def apply() -> None:
            with unwrapped(self.target, self.name) as module:
                if lazy:  # loading would try to copy from them
                    module.load_state_dict(_without(state, lazy), strict=False)
                else:
                    module.load_state_dict(state)
            self.rewind(flags)
            self._built = built
            self.shared.gradients.apply(self._named().items(), gradients)

        return apply

    def mark(self) -> Any:
        with unwrapped(self.target, self.name) as module:
            return _flags(module, dict(module.named_parameters(remove_duplicate=False)))

    def rewind(self, mark: Any) -> None:
        evaluating, frozen = set(mark["eval"]), set(mark["frozen"])
        with unwrapped(self.target, self.name) as module:
            # Not train(): a module may override it to do more, such as merging weights.
            for key, each in module.named_modules(remove_duplicate=False):
                if each.training == (key in evaluating):
                    each.training = key not in evaluating
            for key, parameter in module.named_parameters(remove_duplicate=False):
                if parameter.requires_grad == (key in frozen):
                    parameter.requires_grad = key not in frozen
        wrapper_modes(self.target)

    def hold(self) -> Action:
        flags, gradients = self.mark(), self.shared.gradients.hold(self._named().items())
        copies, versions, room = [], [], _HELD_BYTES
        for key, tensor in itertools.chain(self.target.named_buffers(), self._named().items()):
            if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_inference():
                continue
            if (size := tensor.numel() * tensor.element_size()) <= room:
                room -= size
                copies.append((tensor, tensor.detach().clone()))
            else:
                versions.append((key, tensor, tensor._version))

        def undo() -> None:
            self.rewind(flags)
            self.shared.gradients.apply(self._named().items(), gradients)
            for tensor, copy in copies:
                if tensor.shape == copy.shape:
                    copy_into(tensor, copy)
            if changed := [key for key, tensor, version in versions if tensor._version != version]:
                warn(
                    f"The code above the inner loop changed {self.name}.{changed[0]}, and has now "
                    "done so twice in this epoch, so the resume is not exact. Run that code only "
                    "if loader.position == 0."
                )

        return undo


def _flags(module: nn.Module, named: dict[str, nn.Parameter]) -> dict[str, Any]:
    modules = module.named_modules(remove_duplicate=False)
    return {
        "eval": [key for key, each in modules if not each.training],
        "frozen": [key for key, parameter in named.items() if not parameter.requires_grad],
    }


def _without(state: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    for key in keys:
        del state[key]
    return state
