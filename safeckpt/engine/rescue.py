"""``save_on_error``: after an exception, a save of the state as of the last step."""

import contextlib
import inspect
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from safeckpt import devices
from safeckpt.engine.checkpointer import Capture, Checkpointer
from safeckpt.errors import warn
from safeckpt.interrupts import uninterrupted
from safeckpt.state.kept.moment import Kept, Moment
from safeckpt.state.kept.tensors import Doubt
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.snapshot import Snapshot, take_snapshot

PATIENCE = 30.0  # seconds, for the other ranks

_WHAT = "the save after an error"
_NO_STEP = "no step() has been taken since the start, or the last restore"


class _Last:
    """What optimizers' hooks hold, so that they keep no manager alive."""

    def __init__(self) -> None:
        self.moment: Moment | None = None
        self.why_not = _NO_STEP
        self.hooks: list[Any] = []

    def drop(self, why: str) -> None:
        self.moment, self.why_not = None, why

    def hook(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        """A step drops the moment. One with a closure changes nothing until that has returned."""
        is_closure_first = [*inspect.signature(type(optimizer).step).parameters][1:2] == ["closure"]

        def drop(*_: Any) -> None:
            if self.moment:
                self.drop(f"{name} has begun a step since the last step()")

        def before(_: Any, args: Any, kwargs: Any) -> Any:
            if self.moment and callable(closure := kwargs.get("closure")):
                return args, {**kwargs, "closure": _Closure(closure, drop)}
            if self.moment and is_closure_first and len(args) > 1 and callable(args[1]):
                return (args[0], _Closure(args[1], drop), *args[2:]), kwargs
            drop()
            return None

        self.hooks.append(optimizer.register_step_pre_hook(torch.compiler.disable(before)))
        # Some optimizers never call their closure.
        self.hooks.append(optimizer.register_step_post_hook(torch.compiler.disable(drop)))

    def unhook(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


class _Closure:
    def __init__(self, closure: Callable[..., Any], then: Callable[[], None]) -> None:
        self._closure, self._then = closure, then

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._closure(*args, **kwargs)
        self._then()
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._closure, name)


class Rescue:
    def __init__(self, engine: Checkpointer) -> None:
        self._engine, self._last = engine, _Last()
        self._kept: Kept | None = None
        self._step, self._has_warned = 0, False
        #: Whether the last save to begin has all that the kept step has.
        self._is_covered = False
        weakref.finalize(self, self._last.unhook)

    def keep(self, step: int) -> None:
        last, registry = self._last, self._engine.registry
        for each in () if last.hooks else registry.of(OptimizerAdapter):
            last.hook(each.name, each.target)
        if last.moment and last.moment.is_better_than_now():
            return
        last.drop("the exception came from step() itself")
        try:
            registry.settle()
            self._kept = self._kept or Kept(registry)
            last.moment = Moment(self._kept)
        except Doubt as doubt:
            last.drop(str(doubt))
            if not self._has_warned:
                self._has_warned = True
                warn(f"save_on_error would save nothing now, since {doubt}.")
        self._step, self._is_covered = step, False

    def cover(self) -> None:
        """As another save begins."""
        self._is_covered = True

    def saved(self) -> None:
        """After another save has succeeded."""
        if self._is_covered:
            self._last.drop("the last checkpoint already holds every finished step")

    def release(self) -> None:
        self._last.drop(_NO_STEP)
        self._last.unhook()
        self._kept = None

    def capture(self, before: Callable[[], object] | None) -> Capture:
        """All on the host. Raises a ``Doubt`` on every rank, unless it is surely that step's."""
        engine, started = self._engine, time.monotonic()
        group, registry, moment = engine.group, engine.registry, self._last.moment
        if not group.regroup(_WHAT, PATIENCE):
            raise Doubt(f"not every rank has left its with block within {PATIENCE:.0f} s")

        def put_back() -> int:
            if moment is None:
                raise Doubt(self._last.why_not)
            devices.wait_for_kernels()
            if before:
                self._prepare(before)
            until.enter_context(moment.put_back())
            return self._step

        def snapshot() -> Snapshot:
            assert moment
            with uninterrupted():
                taken = take_snapshot(registry, earlier=moment.captures())
            for payload in taken.payloads.values():  # checks on a device would need its memory
                payload.tensor = payload.tensor.cpu()
            return taken

        with contextlib.ExitStack() as until:
            step = group.agree(_WHAT, put_back, _one_step)
            registry.settle_dealt(partial(group.agree, _WHAT))
            registry.review_frozen(partial(group.agree, _WHAT), on_host=True)
            taken = group.everywhere(_WHAT, snapshot)
        return Capture(taken, step, engine.facts(None) | {"rescue": True}, started)

    def _prepare(self, before: Callable[[], object]) -> None:
        registry = self._engine.registry
        mark = registry.mark()
        clocks = registry.changed_since(mark)
        before()
        if changed := [name for name in registry.changed_since(mark) if name not in clocks]:
            raise Doubt(f"a callback's before_save sets {changed[0]}, and the step is over")


def _one_step(steps: list[int]) -> int:
    if min(steps) != max(steps):
        raise Doubt(f"one rank has finished step {max(steps)}, and another only step {min(steps)}")
    return steps[0]
