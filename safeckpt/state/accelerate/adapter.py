"""What an ``Accelerator`` holds that decides the next steps."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from safeckpt.errors import UnsupportedTypeError, warn
from safeckpt.format.tree import Member
from safeckpt.imported import imported_types
from safeckpt.state.accelerate import private
from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved, Shared

#: By the id of Accelerate's own loader, the one that ``prepare`` has given in its place.
PREPARED: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
#: The accelerator of each loader that the script has got from ``prepare``.
OWNERS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()

_USE_PREPARE = (
    "Prepare it with safeckpt's prepare instead:\n"
    "  from safeckpt.integrations.accelerate import prepare\n"
    "  model, optimizer, loader = prepare(accelerator, model, optimizer, loader)"
)


def is_accelerator(value: object) -> bool:
    return isinstance(value, imported_types("accelerate.accelerator", "Accelerator"))


def refuse_own_loader(name: str, value: Any) -> None:
    """Raise for a loader that Accelerate has prepared, unless torchdata gives it a position."""
    if not isinstance(value, imported_types("accelerate.data_loader", "DataLoaderAdapter")):
        return
    if not vars(value)["use_stateful_dataloader"]:
        raise UnsupportedTypeError(
            f"{name} comes from accelerator.prepare(), and cannot say where it is in an epoch. "
            + _USE_PREPARE
        )
    warn(
        f"{name} comes from accelerator.prepare(). It keeps its position, but not its epoch or the "
        f"random state of its workers, so a resume may not be exact. {_USE_PREPARE}"
    )


def implied(objects: list[Any]) -> Any:
    """The accelerator that comes with these registered objects, if they have none."""
    if any(map(is_accelerator, objects)):
        return None
    for loader, accelerator in OWNERS.items():
        if any(loader is each for each in objects):
            return accelerator
    optimizers = imported_types("accelerate.optimizer", "AcceleratedOptimizer")
    prepared: list[Any] = [each for each in objects if isinstance(each, optimizers)]
    if any(each.gradient_state.num_steps > 1 for each in prepared):
        warn(
            "The Accelerator accumulates gradients and is not registered, so a resume in the "
            'middle of an accumulation is not exact. Pass objects={"accelerator": accelerator}.'
        )
    return None


def _is_covered(model: Any, tensors: Iterable[torch.Tensor]) -> bool:
    """By its tensors, since a model may be registered unwrapped, in parts, or inside another."""
    return set(map(id, tensors)).issuperset(map(id, _tensors(model)))


def _tensors(module: Any) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def parts(name: str, accelerator: Any, registered: list[Any]) -> Iterator[tuple[str, Any]]:
    """What ``save_state`` would save, and the loaders that ``prepare`` made."""
    held = private.held(accelerator)
    tensors = [t for x in registered if isinstance(x, torch.nn.Module) for t in _tensors(x)]
    for number, model in enumerate(held.models):
        if not _is_covered(model, tensors):
            tensors += _tensors(model)
            yield f"{name}.models.{number}", model
    if accelerator.scaler is not None:
        yield f"{name}.scaler", accelerator.scaler
    for kind in "optimizers", "schedulers", "objects":
        for number, each in enumerate(getattr(held, kind)):
            yield f"{name}.{kind}.{number}", each
    for number, each in enumerate(held.loaders):
        if (ours := PREPARED.get(id(each))) is not None:
            yield f"{name}.loaders.{number}", ours


class AcceleratorAdapter(Adapter[Any]):
    kind = "stateful"

    def __init__(self, name: str, target: Any, shared: Shared) -> None:
        super().__init__(name, target, shared)
        private.check(target)
        #: Its parts that are stored under names of their own, and not registered otherwise.
        self.members: list[str] = []
        self._objects = list(private.held(target).objects)
        self._models = len(private.held(target).models)
        self._built = target.gradient_accumulation_steps

    def capture(self) -> Captured:
        held = private.held(self.target)
        for late in held.objects:
            if not any(late is each for each in self._objects):
                raise UnsupportedTypeError(
                    f"A {type(late).__name__} was given to register_for_checkpointing after the "
                    "manager was built, so it would not be saved. Register it before."
                )
        for late in held.models[self._models :]:
            if not _is_covered(late, self.shared.tensors()):
                warn(
                    f"A {type(late).__name__} was prepared after the manager was built, so it is "
                    "not saved. If training changes it, prepare it before."
                )
        self._models = len(held.models)
        # Only the loader whose pass began last ends an accumulation, so their order matters.
        numbers = {id(loader): number for number, loader in enumerate(held.loaders)}
        reading = map(id, self.target.gradient_state.dataloader_references)
        order = [numbers[each] for each in reading if each in numbers]
        state = {**self.mark(), "members": list(map(Member, self.members))}
        return Captured(state, {"built": self._built, "reading": order})

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        state, then, now = dict(saved.state), saved.notes["built"], self._built
        if then != now:  # the script's holds, as it does under Accelerate
            state["step"] %= state["gradient_accumulation_steps"]
            state["gradient_accumulation_steps"] = now
            if state["step"]:
                restoring.notices.append(
                    f"{self.name} was saved in the middle of an accumulation, and "
                    f"gradient_accumulation_steps has gone from {then} to {now}. "
                    "The next optimizer step mixes gradients of both scales."
                )

        def apply() -> None:
            self.rewind(state)
            loaders = private.held(self.target).loaders
            reading = [loaders[n] for n in saved.notes["reading"] if n < len(loaders)]
            for loader in reading:
                loader.reset()
            self.target.gradient_state.dataloader_references = [None, *reading]

        return apply

    def mark(self) -> dict[str, Any]:
        accelerator = self.target
        optimizers = private.held(accelerator).optimizers
        return {
            "step": accelerator.step,
            "sync_gradients": accelerator.sync_gradients,
            "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
            "step_was_skipped": [each.step_was_skipped for each in optimizers],
        }

    def rewind(self, mark: Any) -> None:
        accelerator = self.target
        for name in "step", "sync_gradients", "gradient_accumulation_steps":
            setattr(accelerator, name, mark[name])
        optimizers = private.held(accelerator).optimizers
        for optimizer, value in zip(optimizers, mark["step_was_skipped"], strict=False):
            private.set_step_was_skipped(optimizer, value)
