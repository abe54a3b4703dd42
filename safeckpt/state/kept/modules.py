"""What a forward or a backward pass changes in a module: buffers, modes and its wrappers' notes."""

import operator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from safeckpt.state.base import Captured
from safeckpt.state.kept.tensors import Copies, Doubt, is_small
from safeckpt.state.kept.trees import Copier
from safeckpt.state.modules import ddp, fsdp
from safeckpt.state.modules.adapter import ModuleAdapter
from safeckpt.state.modules.fit import place
from safeckpt.state.modules.unwrap import Survey
from safeckpt.torch_private.modules import buffers, children, parameters

_MODE = operator.attrgetter("training")


class KeptModule:
    """It walks the module only when that has changed."""

    def __init__(self, adapter: ModuleAdapter) -> None:
        self._adapter, self._name = adapter, adapter.name
        self._walk()

    def _walk(self) -> None:
        survey = self._adapter.survey()
        for path, each in survey.modules.items():
            if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm is not None:
                raise Doubt(f"{self._name}.{path} has a max_norm, so forward changes its weights")
        modules = list(self._adapter.target.modules())
        self._modules = [each for each in modules if hasattr(each, "training")]
        self._tables = [table(each) for table in (children, parameters) for each in modules]
        self._parts = _values(self._tables)
        self._shelves = list(map(buffers, modules))
        self._parameters = survey.parameters
        self._wrappers = self._adapter.wrappers()
        self._is_sharded = bool(fsdp.records(self._name, self._adapter.target, survey.parameters))
        self._has_others = bool(_others(survey, survey.state_dict()))
        self._sort_buffers(survey)

    def _sort_buffers(self, survey: Survey) -> None:
        self._slots = [(shelf, key) for shelf in self._shelves for key, _ in shelf.items()]
        self._buffers = _values(self._shelves)
        named = survey.buffers | survey.transient
        small = {id(each): each for each in named.values() if is_small(each)}
        self._copies = Copies(list(small.values()))
        large = self._parameters | {k: v for k, v in named.items() if id(v) not in small}
        #: What a ``Watch`` has to cover.
        self.names, self.large = [f"{self._name}.{key}" for key in large], list(large.values())
        self.parameters = list(self._parameters.values())

    def has_hidden_gradients(self) -> bool:
        target = self._adapter.target
        return self._is_sharded and bool(fsdp.capture(self._name, target, self._parameters))

    def keep(self, copier: Copier) -> None:
        if self._is_sharded:
            fsdp.reshard(self._adapter.target)
        if not are_same(_values(self._tables), self._parts):
            self._walk()
        elif not are_same(_values(self._shelves), self._buffers) or self._copies.have_moved():
            self._sort_buffers(self._adapter.survey())
        self._copies.take()
        self._modes = list(map(_MODE, self._modules))
        self._ddp = list(map(ddp.capture, self._wrappers))
        self._others = {}
        if self._has_others:
            survey = self._adapter.survey()
            self._others = copier.copy(self._name, _others(survey, survey.state_dict()))

    def put_back(self, until: ExitStack) -> None:
        """Nothing is written to a tensor: the copies take the buffers' places for a while."""
        if self._is_sharded:
            self._adapter.survey().state_dict()  # which reshards even in the middle of a forward
        has_slots = len(_values(self._shelves)) == len(self._slots)
        if not (has_slots and are_same(_values(self._tables), self._parts)):
            raise Doubt(f"{self._name} has got other parts since the last step()")
        for (shelf, key), buffer in zip(self._slots, self._buffers, strict=True):
            until.callback(shelf.__setitem__, key, shelf[key])
            shelf[key] = self._copies.by_id.get(id(buffer), buffer)
        for module, mode in zip(self._modules, self._modes, strict=True):
            until.callback(setattr, module, "training", module.training)
            module.training = mode

    def capture(self) -> Captured:
        captured = self._adapter.capture()
        if _others(self._adapter.survey(), captured.state).keys() != self._others.keys():
            raise Doubt(f"the state_dict() of {self._name} has got other keys")
        for key, value in self._others.items():
            if id(captured.state[key]) in captured.packed:
                captured.packed.add(id(value))
            captured.state[key] = value
        captured.notes.pop("unreduced", None)
        if self._ddp:
            captured.notes["ddp"] = self._ddp
        return captured


def _others(survey: Survey, state: dict[str, Any]) -> dict[str, Any]:
    """The entries that are no parameter and no buffer, such as extra state."""
    tensors = survey.tensors()
    rest = {key: value for key, value in state.items() if key not in tensors}
    places = set(map(place, tensors.values())) - {None} if rest else ()
    return {k: v for k, v in rest.items() if not (torch.is_tensor(v) and place(v) in places)}


def _values(tables: list[Any]) -> list[Any]:
    return [value for table in filter(None, tables) for value in table.values()]


def are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
