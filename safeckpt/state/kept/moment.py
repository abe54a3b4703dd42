"""All registered objects as of one step. The small state is copied, and the rest is watched."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch

from safeckpt.state.base import Adapter, Captured
from safeckpt.state.kept.modules import KeptModule
from safeckpt.state.kept.optimizers import KeptOptimizer
from safeckpt.state.kept.tensors import Doubt, Watch
from safeckpt.state.kept.trees import Copier
from safeckpt.state.modules.adapter import ModuleAdapter
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.registry import Registry
from safeckpt.state.snapshot import capture_all

_TRAINABLE = operator.attrgetter("requires_grad")
_FRESH = ("loader", "generator", "rng")  # their captures are copies already


class Kept:
    """What lasts from step to step: the walks of the modules, and the memory for the copies."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.modules = {each.name: KeptModule(each) for each in registry.of(ModuleAdapter)}
        self.watch, self.gradients = Watch(), Watch()
        self.states = {each.name: Watch() for each in registry.of(OptimizerAdapter)}

    def has_hidden_gradients(self) -> bool:
        return any(each.has_hidden_gradients() for each in self.modules.values())


class Moment:
    """A newer one of the same ``Kept`` spoils it."""

    def __init__(self, kept: Kept) -> None:
        self._kept, registry, copier = kept, kept.registry, Copier()
        if kept.has_hidden_gradients():
            raise Doubt("FSDP2 held gradients that it had not reduced")
        names: list[str] = []
        large: list[torch.Tensor] = []
        self._parameters: list[torch.Tensor] = []
        for module in kept.modules.values():
            module.keep(copier)
            names += module.names
            large += module.large
            self._parameters += module.parameters
        self._optimizers = [KeptOptimizer(each, copier) for each in registry.of(OptimizerAdapter)]
        alone = {a.name: a.target for a in registry.adapters.values() if _is_parameter(a)}
        known = set(map(id, self._parameters)).union(map(id, alone.values()))
        loose = [p for each in self._optimizers for p in each.parameters if id(p) not in known]
        names += [*alone, *["a parameter of an optimizer"] * len(loose)]
        large += [*alone.values(), *loose]
        self._parameters += [each for each in (*alone.values(), *loose) if each.is_leaf]
        self._trainable = list(map(_TRAINABLE, self._parameters))
        self._gradients = registry.gradients.keep(
            self._parameters, lambda some: kept.gradients.note([], some).changed
        )
        small = [
            each
            for each in registry.adapters.values()
            if not (isinstance(each, ModuleAdapter | OptimizerAdapter) or each.name in alone)
        ]
        self._small = capture_all(registry, small)
        for each in small:
            if each.kind not in _FRESH:
                live = self._small[each.name]
                state, notes = copier.copy(each.name, [live.state, live.notes])
                self._small[each.name] = dataclasses.replace(live, state=state, notes=notes)
        self._signs = [kept.watch.note(names + copier.names, large + copier.large)]
        for optimizer in self._optimizers:  # apart, since some make their state anew at each step
            labels = [f"the state of {optimizer.name}"] * len(optimizer.tensors)
            self._signs.append(kept.states[optimizer.name].note(labels, optimizer.tensors))

    def is_better_than_now(self) -> bool:
        """Whether gradients are piling up for these weights. The next batch adds to them."""
        is_piling = any(each.grad is not None for each in self._parameters)
        if not (self._optimizers and (is_piling or self._kept.has_hidden_gradients())):
            return False
        try:
            self._signs[0].check(quick=True)
        except Doubt:
            return False
        return True

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """For the length of the block. Raises a ``Doubt`` if it cannot be."""
        gradients = self._kept.registry.gradients
        with contextlib.ExitStack() as until:
            for each in self._kept.modules.values():
                each.put_back(until)
            for optimizer in self._optimizers:
                optimizer.put_back(until)
            for signs in self._signs:
                signs.check()
            if (pending := self._gradients()) is None:
                raise Doubt("the last step() left gradients pending, and they have changed")
            until.callback(setattr, gradients, "as_of", None)
            gradients.as_of = pending
            for parameter, was in zip(self._parameters, self._trainable, strict=True):
                if parameter.requires_grad != was:
                    until.callback(parameter.requires_grad_, not was)
                    parameter.requires_grad_(was)
            yield

    def captures(self) -> dict[str, Captured]:
        """Once it is put back, the other objects can be captured as they are."""
        modules = {name: each.capture() for name, each in self._kept.modules.items()}
        return self._small | modules | {each.name: each.capture() for each in self._optimizers}


def _is_parameter(adapter: Adapter[Any]) -> bool:
    target = adapter.target
    return adapter.kind == "tensor" and (
        target.requires_grad or isinstance(target, torch.nn.Parameter)
    )
