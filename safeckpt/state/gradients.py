"""Tells the gradients that an optimizer step has used from those that are still pending."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

Named = Iterable[tuple[str, torch.Tensor]]

#: Stands for a gradient that the loop zeroes in place. Optimizers treat zeros and None differently.
ZEROS = "zeros"


class _Use(NamedTuple):
    gradient: "weakref.ref[torch.Tensor]"
    version: int
    reused: bool  # the step before saw the same tensor, so the loop does not set it to None


class Gradients:
    def __init__(self) -> None:
        #: How many optimizer steps there were that should have moved a parameter.
        self.steps = 0
        self._used: dict[int, _Use] = {}
        self._hooks: list[RemovableHandle] = []

    def watch(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self.unwatch()
        for optimizer in optimizers:
            hook = torch.compiler.disable(self._stepped)
            self._hooks.append(optimizer.register_step_post_hook(hook))

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _stepped(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        used, paused = self._used, True
        for group in optimizer.param_groups:
            rate = group.get("lr")
            paused &= "initial_lr" in group and isinstance(rate, int | float) and rate == 0
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    last = used.get(id(parameter))
                    reused = last is not None and last.gradient() is gradient
                    used[id(parameter)] = _Use(weakref.ref(gradient), gradient._version, reused)
        self.steps += not paused

    def capture(self, named: Named) -> dict[str, Any]:
        pending: dict[str, Any] = {}
        for name, parameter in named:
            if not parameter.is_leaf or (gradient := parameter.grad) is None:
                continue
            use = self._used.get(id(parameter))
            if use is None or use.gradient() is not gradient:
                pending[name] = gradient
            elif use.version == gradient._version:
                if use.reused and _is_plain(gradient):
                    pending[name] = ZEROS
            else:
                pending[name] = ZEROS if _is_plain(gradient) and not gradient.any() else gradient
        return pending

    def problems(
        self, owner: str, named: Mapping[str, torch.Tensor], saved: Mapping[str, Any]
    ) -> list[str]:
        def fits(value: Any, parameter: torch.Tensor) -> bool:
            if isinstance(value, str) or torch.nn.parameter.is_lazy(parameter):
                return True
            return isinstance(value, torch.Tensor) and value.shape == parameter.shape

        return [
            f"{owner}: the pending gradient of {name} fits no parameter"
            for name, value in saved.items()
            if name not in named or not fits(value, named[name])
        ]

    def apply(self, named: Named, saved: Mapping[str, Any]) -> None:
        values = {}
        for name, parameter in named:  # a tied parameter comes under several names
            if parameter.is_leaf and (name in saved or id(parameter) not in values):
                values[id(parameter)] = parameter, saved.get(name)
        for parameter, value in values.values():
            self._used.pop(id(parameter), None)
            if value is None:
                parameter.grad = None
            elif isinstance(value, str):
                parameter.grad = zeros = torch.zeros_like(parameter)
                self._used[id(parameter)] = _Use(weakref.ref(zeros), zeros._version, True)
            elif _is_plain(value):
                parameter.grad = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            else:
                parameter.grad = value.detach().to(parameter.device, copy=True)

    def hold(self, named: Named) -> dict[str, Any]:
        """The pending gradients, safe from being zeroed in place."""
        pending = self.capture(named).items()
        return {name: value if isinstance(value, str) else value.clone() for name, value in pending}


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided
