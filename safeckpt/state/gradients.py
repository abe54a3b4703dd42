"""Tells the gradients that an optimizer step has used from those that are still pending."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from safeckpt.torch_private.tensors import version

K = TypeVar("K")
Named = Iterable[tuple[str, torch.Tensor]]

#: Stands for a gradient that the loop zeroes in place. Optimizers treat zeros and None differently.
ZEROS = "zeros"

#: A gradient as a step left it, its version, and whether the loop zeroes that optimizer's in place.
#: A plain tuple, since every step makes one for each parameter.
_Use = tuple["weakref.ref[torch.Tensor]", int, bool]


class Gradients:
    def __init__(self) -> None:
        self._steps = self._doubtful_steps = 0
        self._overflow: torch.Tensor | None = None
        self._used: dict[int, _Use] = {}
        self._hooks: list[RemovableHandle] = []
        #: While this is set to a result of ``keep``, captures give that.
        self.as_of: dict[int, Any] | None = None

    @property
    def steps(self) -> int:
        """How many optimizer steps there were that should have moved a parameter."""
        if self._overflow is not None and not self._overflow.any():
            self._steps += self._doubtful_steps
        self._doubtful_steps, self._overflow = 0, None
        return self._steps

    def watch(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self.unwatch()
        for optimizer in dict.fromkeys(optimizers):
            hook = torch.compiler.disable(self._stepped)
            self._hooks.append(optimizer.register_step_post_hook(hook))

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _stepped(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        used, groups = self._used, optimizer.param_groups
        held = (parameter for group in groups for parameter in group["params"])
        seen = [(id(each), gradient) for each in held if (gradient := each.grad) is not None]
        reused = any(key in used and used[key][0]() is gradient for key, gradient in seen)
        for key, gradient in seen:
            used[key] = weakref.ref(gradient), version(gradient), reused
        if all(map(_is_paused, groups)):
            return
        # A scaler leaves it to a fused optimizer to skip a step. Asking would wait for the device.
        if isinstance(overflow := getattr(optimizer, "found_inf", None), torch.Tensor):
            self._doubtful_steps, self._overflow = self._doubtful_steps + 1, overflow
        else:
            self._steps += 1

    def capture(self, named: Named) -> dict[str, Any]:
        if self.as_of is not None:
            return {name: self.as_of[id(each)] for name, each in named if id(each) in self.as_of}
        return {
            name: ZEROS if is_zero else gradient for name, gradient, is_zero in self._unused(named)
        }

    def keep(
        self,
        parameters: Iterable[torch.Tensor],
        watch: Callable[[list[torch.Tensor]], Callable[[], list[int]]],
    ) -> Callable[[], dict[int, Any] | None]:
        """The result gives what is pending now by its parameter's id, or None if that is lost.

        What ``watch`` returns tells which of the gradients that it was given have changed since.
        """
        unused = list(self._unused((id(p), p) for p in parameters if p.grad is not None))
        # A used gradient is not held, since the loop is about to free it.
        zeros = {key: ZEROS for key, _, is_zero in unused if is_zero is True}
        held = [each for each in unused if each[2] is not True]
        changed = watch([gradient for _, gradient, _ in held])

        def pending() -> dict[int, Any] | None:
            if not all(held[at][2] for at in changed()):
                return None
            return zeros | {key: ZEROS if is_zero else each for key, each, is_zero in held}

        return pending

    def _unused(
        self, named: Iterable[tuple[K, torch.Tensor]]
    ) -> Iterator[tuple[K, torch.Tensor, Any]]:
        """Each gradient that the next step will meet, and whether as zeros. It does not wait."""
        for name, parameter in named:
            if not parameter.is_leaf or (gradient := parameter.grad) is None:
                continue
            used, then, reused = self._used.get(id(parameter), (None, 0, False))
            if used is None or used() is not gradient:
                yield name, gradient, False
            elif then == version(gradient):
                if reused and _is_plain(gradient):
                    yield name, gradient, True
            else:
                yield name, gradient, _is_plain(gradient) and ~gradient.any().bool()

    def problems(
        self, owner: str, named: Mapping[str, torch.Tensor], saved: Mapping[str, Any]
    ) -> list[str]:
        def fits(value: Any, parameter: torch.Tensor) -> bool:
            if isinstance(value, str) or torch.nn.parameter.is_lazy(parameter):
                return True
            if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
                return False
            return _gradient_dtype(parameter) in (None, value.dtype)

        return [
            f"{owner}: the pending gradient of {name} fits no parameter"
            for name, value in saved.items()
            if name not in named or not fits(value, named[name])
        ]

    def apply(
        self, named: Named, saved: Mapping[str, Any], earlier: Mapping[int, torch.Tensor] = {}
    ) -> None:
        """In place, since a CUDA graph or a flat buffer keeps a gradient's address.

        ``earlier`` has, by id, the gradients to fill for parameters that have none now.
        """
        values = {}
        for name, parameter in named:  # a tied parameter comes under several names
            if parameter.is_leaf and (name in saved or id(parameter) not in values):
                values[id(parameter)] = parameter, saved.get(name)
        filled: set[int] = set()  # a loop may have given two parameters one gradient
        for key, (parameter, value) in values.items():
            use = self._used.pop(key, None)
            if value is None:
                # Unless the loop is known to make it anew for each step, it may be a fixed one.
                is_passing = use is not None and use[0]() is parameter.grad and not use[2]
                if _drop_gradient(parameter, unless_held=not is_passing):
                    continue
            live = parameter.grad if parameter.grad is not None else earlier.get(key)
            if live is not None and (id(live) in filled or not _takes(live, value)):
                live = None
            if not isinstance(value, torch.Tensor):
                if live is None:
                    live = torch.empty_like(parameter, dtype=_gradient_dtype(parameter))
                parameter.grad = live.zero_()
                self._used[key] = weakref.ref(live), version(live), True
            elif _is_plain(value):
                live = torch.empty_like(parameter, dtype=value.dtype) if live is None else live
                parameter.grad = live.copy_(value)
            else:
                parameter.grad = value.detach().to(parameter.device, copy=True)
            filled.add(id(parameter.grad))

    def hold(self, named: Mapping[str, torch.Tensor]) -> Callable[[Named], None]:
        """The result brings back the pending gradients, even if they were zeroed in place."""
        pending = self.capture(named.items()).items()
        copies = {k: value if isinstance(value, str) else value.clone() for k, value in pending}
        earlier = {id(named[k]): grad for k in copies if (grad := named[k].grad) is not None}
        return lambda now: self.apply(now, copies, earlier)


def _drop_gradient(parameter: torch.Tensor, *, unless_held: bool) -> bool:
    """False if it stays, because something else holds it or the buffer that it is a view of."""
    gradient, parameter.grad = parameter.grad, None
    if gradient is None or not unless_held or not _takes(gradient, ZEROS):
        return True
    if gradient.untyped_storage().nbytes() <= gradient.nbytes:
        other_holders = weakref.ref(gradient)
        del gradient
        gradient = other_holders()
    parameter.grad = gradient
    return gradient is None


def _takes(live: torch.Tensor, value: Any) -> bool:
    """Whether a gradient can be overwritten with a saved value."""
    if not _is_plain(live) or live.requires_grad or live.is_inference():
        return False
    is_expanded = not live.is_contiguous() and not all(live.stride())
    return not is_expanded and (not isinstance(value, torch.Tensor) or value.dtype == live.dtype)


def _is_paused(group: dict[str, Any]) -> bool:
    """Whether a scheduler holds the rate at zero, as at the start of a warm-up."""
    rate = group.get("lr")
    return "initial_lr" in group and getattr(rate, "is_cpu", True) and bool(rate == 0)


def _gradient_dtype(parameter: torch.Tensor) -> torch.dtype | None:
    """None if it takes any. In an older torch it takes only its own."""
    return getattr(parameter, "grad_dtype", parameter.dtype)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided
