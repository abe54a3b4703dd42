"""Gives a module the tensors that training made, so that a checkpoint's values have a place."""

import copy
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.format.values import exists
from safeckpt.state.base import Action, misfit
from safeckpt.state.copies import ABSENT
from safeckpt.state.modules.fit import below, place
from safeckpt.state.modules.structure import EMA_COPY, PLAIN, Structure, forms, is_lazy_ema, text
from safeckpt.state.modules.unwrap import Survey
from safeckpt.torch_private.modules import buffers, children, parameters


class Staging:
    """Changes that are made for the checks, taken back, and made again once all has passed."""

    def __init__(self) -> None:
        #: Each exchanges what is in a place with what was there before.
        self._swaps: list[Action] = []
        self._is_on = True
        self._tied: dict[Hashable, torch.Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._swaps)

    def turn(self, on: bool) -> None:
        if on != self._is_on:
            for swap in self._swaps if on else reversed(self._swaps):
                swap()
        self._is_on = on

    def stage(
        self,
        survey: Survey,
        keys: Collection[str],
        saved: Mapping[str, Any],
        notes: Mapping[str, Any],
        built: Structure | None,
    ) -> None:
        """``keys`` do not fit. That is mended if training, there or here, is the cause."""
        now, made = forms(survey), notes.get("made")
        changes = built.changes(survey) if built else None
        for key in keys:
            value, kind = saved.get(key), None
            if made and key in made:
                firsts = [now.get(key), *([built.forms.get(key)] if built else [])]
                kind = made[key][1] if made[key][0] in map(text, firsts) else None
            elif built and changes and key in changes.made:
                kind = _as_built(survey, built, key, value)
            elif made is None and _is_waiting(survey, key):
                kind = "buffer"
            if kind and key.rpartition(".")[0] in survey.modules:
                self._put(survey, key, kind, value, notes.get("devices", {}).get(key))
        for path, module in survey.modules.items():
            if is_lazy_ema(module):
                part = f"{path}.{EMA_COPY}".lstrip(".")
                state = below(saved, part)
                if state and getattr(module, EMA_COPY) is None:
                    self._make_ema(module, state)
                elif not state and changes and part in changes.others.values():
                    self._set(children(module), EMA_COPY, ABSENT)
                    self._set(vars(module), EMA_COPY, None)

    def _put(self, survey: Survey, key: str, kind: str, value: Any, device: str | None) -> None:
        path, _, name = key.rpartition(".")
        owner = survey.modules[path]
        slots: Any = parameters(owner) if name in parameters(owner) else buffers(owner)
        live = slots[name] if name in slots else None  # noqa: SIM401 (TorchScript's has no get)
        if live is not None and (type(live) not in PLAIN or live.is_meta):
            return
        if kind in ("none", "gone", "attribute"):
            self._set(slots, name, None if kind == "none" else ABSENT)
            if kind == "attribute":
                self._set(vars(owner), name, None)
        elif type(value) in PLAIN and not (hasattr(type(owner), name) or name in children(owner)):
            near = torch.device(device) if device and exists(torch.device(device)) else None
            tensor = value.detach().to(near or _device_near(survey, path), copy=True)
            if kind == "parameter" and isinstance(live, nn.Parameter):
                self._set_data(live, tensor)  # an optimizer may hold it
                return
            if kind == "parameter":
                tensor, slots = nn.Parameter(tensor, requires_grad=False), parameters(owner)
            self._set(vars(owner), name, ABSENT)
            self._set(slots, name, self._tied.setdefault(place(value) or key, tensor))

    def _make_ema(self, ema: Any, state: Mapping[str, Any]) -> None:
        """Its copy is of the model as the first batches left it."""
        filled: dict[int, Any] = {}
        for key, tensor in Survey(ema.model, EMA_COPY).tensors().items():
            if is_lazy(tensor) and key in state:
                value = state[key].to(tensor.device, copy=True)
                is_parameter = isinstance(tensor, nn.Parameter)
                filled[id(tensor)] = nn.Parameter(value, False) if is_parameter else value
        twin = copy.deepcopy(ema.model, filled)
        survey = Survey(twin, EMA_COPY)
        tensors = survey.tensors()
        for key in state.keys() & {*survey.vacant, *tensors}:
            if key not in tensors or (key in survey.buffers and misfit(state[key], tensors[key])):
                Staging()._put(survey, key, _kind_of(survey, key), state[key], None)
        # init_ema() sets attributes too. On a stand-in, so that they can be taken back.
        trial = object.__new__(type(ema))
        vars(trial).update({k: dict(v) if v is children(ema) else v for k, v in vars(ema).items()})
        trial.init_ema(twin)
        self._set(vars(ema), EMA_COPY, ABSENT)
        self._set(children(ema), EMA_COPY, twin)
        for name, value in vars(trial).items():
            if value is not children(trial) and value is not vars(ema).get(name, ABSENT):
                self._set(vars(ema), name, value)

    def _set(self, slots: Any, name: str, value: Any) -> None:
        def swap() -> None:
            nonlocal value
            old = slots[name] if name in slots else ABSENT  # noqa: SIM401
            if value is not ABSENT:
                slots[name] = value
            elif old is not ABSENT:
                del slots[name]
            value = old

        swap()
        self._swaps.append(swap)

    def _set_data(self, parameter: nn.Parameter, data: torch.Tensor) -> None:
        gradient = None

        def swap() -> None:
            nonlocal data, gradient
            old = parameter.data, parameter.grad
            parameter.grad, parameter.data = None, data
            parameter.grad = gradient
            data, gradient = old

        swap()
        self._swaps.append(swap)


def _as_built(survey: Survey, built: Structure, key: str, value: Any) -> str | None:
    """What a key was before training changed it here, if the checkpoint has it so."""
    form = built.forms.get(key)
    if form is None and value is None:
        return (
            "attribute" if built.was_attribute(key) else "none" if built.was_none(key) else "gone"
        )
    if form and torch.is_tensor(value) and (value.shape, value.dtype) == form[:2]:
        return _kind_of(survey, key)
    return None


def _kind_of(survey: Survey, key: str) -> str:
    path, _, name = key.rpartition(".")
    return "parameter" if name in parameters(survey.modules[path]) else "buffer"


def _is_waiting(survey: Survey, key: str) -> bool:
    """For a file that does not say what training made: a buffer that is None or empty."""
    path, _, name = key.rpartition(".")
    owner = survey.modules.get(path)
    # A norm layer's statistics are None to say that it keeps none.
    if owner is None or name not in buffers(owner) or hasattr(owner, "track_running_stats"):
        return False
    buffer = buffers(owner)[name]
    return buffer is None or (not is_lazy(buffer) and not buffer.numel())


def devices(survey: Survey, keys: Collection[str]) -> dict[str, str]:
    """The devices of those tensors that are not where their module is."""
    tensors = survey.tensors()
    return {
        key: tensors[key].device.type
        for key in keys
        if key in tensors and tensors[key].device != _device_near(survey, key.rpartition(".")[0])
    }


def _device_near(survey: Survey, path: str) -> torch.device:
    """That of the first parameter in the innermost module around ``path`` that has any."""
    while True:
        found = next(survey.modules[path].parameters(), None)
        if found is not None or not path:
            return torch.device("cpu") if found is None else found.device
        path = path.rpartition(".")[0]
