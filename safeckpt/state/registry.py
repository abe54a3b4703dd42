"""The objects of one manager: which adapter each gets, and in which order they are handled."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch.optim import lr_scheduler

from safeckpt import rng
from safeckpt.data.loader import DataLoader
from safeckpt.errors import UnsupportedTypeError
from safeckpt.format.encode import StateEncoder
from safeckpt.format.tree import MAX_DEPTH
from safeckpt.state.base import Action, Adapter, Shared
from safeckpt.state.container import ContainerAdapter, ExtraAdapter, elements
from safeckpt.state.dtensor import Unsharder
from safeckpt.state.generators import GeneratorAdapter, GlobalRandomAdapter
from safeckpt.state.gradients import Gradients
from safeckpt.state.loader import LoaderAdapter
from safeckpt.state.module import ModuleAdapter
from safeckpt.state.optimizer import OptimizerAdapter
from safeckpt.state.scheduler import SchedulerAdapter
from safeckpt.state.stateful import ScalerAdapter, StatefulAdapter
from safeckpt.state.tensor import TensorAdapter

A = TypeVar("A", bound=Adapter[Any])

RESERVED = ("rng", "extra", "global_step", "config")

_BY_TYPE: list[tuple[Any, type[Adapter[Any]]]] = [
    (torch.nn.Module, ModuleAdapter),
    (torch.optim.Optimizer, OptimizerAdapter),
    (lr_scheduler.LRScheduler, SchedulerAdapter),
    (torch.amp.GradScaler, ScalerAdapter),
    (DataLoader, LoaderAdapter),
    (torch.Tensor, TensorAdapter),
    (rng.GENERATOR_TYPES, GeneratorAdapter),
]
# Modules come first, so that tied tensors go under their names, and optimizers before the
# schedulers that follow their groups. Random state is last: restoring the rest may draw from it.
_ORDER: tuple[str, ...] = (
    "module",
    "tensor",
    "stateful",
    "optimizer",
    "scheduler",
    "scaler",
    "container",
)
_ORDER += ("loader", "generator", "rng")


def _adapter_type(name: str, value: Any) -> type[Adapter[Any]] | None:
    for kinds, adapter in _BY_TYPE:
        if isinstance(value, kinds):
            return adapter
    stateful = all(callable(getattr(value, m, None)) for m in ("state_dict", "load_state_dict"))
    if stateful and not isinstance(value, type):
        return StatefulAdapter
    if isinstance(value, torch.utils.data.DataLoader):
        raise UnsupportedTypeError(
            f"{name} is a plain {type(value).__name__}, which cannot say where it is in an epoch. "
            f"Build it as safeckpt.DataLoader(...), or convert it and iterate over the result:\n"
            f"  loader = safeckpt.DataLoader.from_loader(loader)"
        )
    return None


def _innermost(value: Any) -> Any:
    """Accelerate's and Lightning's optimizers are proxies that are only subclasses in name."""
    while isinstance(value, torch.optim.Optimizer) and "param_groups" not in vars(value):
        inner = vars(value).get("optimizer") or vars(value).get("_optimizer")
        if inner is None:
            break
        value = inner
    return value


class Registry:
    def __init__(self, objects: Mapping[str, Any], ranks: list[int] | None) -> None:
        """``ranks`` are the global ranks that save together, or None for this process alone."""
        self.ranks = ranks
        self.gradients = Gradients()
        me = weakref.proxy(self)  # no cycle, so that a dropped manager frees its objects at once
        self._shared = Shared(self.gradients, lambda: me._parameters(), ranks)
        self.extra = ExtraAdapter("extra", {}, self._shared)
        self.adapters: dict[str, Adapter[Any]] = {}
        for name, value in objects.items():
            if not isinstance(name, str) or not name or not name.isprintable() or name in RESERVED:
                raise ValueError(
                    f"{name!r} cannot name an object. Use a string other than "
                    f"{', '.join(RESERVED)}."
                )
            self._add(name, value)
        self.adapters["extra"] = self.extra
        self.adapters["rng"] = GlobalRandomAdapter("rng", None, self._shared)
        order = sorted(self.adapters.values(), key=lambda adapter: _ORDER.index(adapter.kind))
        self.adapters = {adapter.name: adapter for adapter in order}
        #: The objects that the last restore left as they were.
        self.skipped: set[str] = set()
        self._undo: list[Action] = []
        self.watch()
        weakref.finalize(self, self.gradients.unwatch)

    def _add(self, name: str, value: Any) -> None:
        if name in self.adapters:
            raise ValueError(f"Two objects are named {name!r}. Rename one of them.")
        value = _innermost(value)
        if kind := _adapter_type(name, value):
            self.adapters[name] = kind(name, value, self._shared)
        elif isinstance(value, dict | list):
            container = self.adapters[name] = ContainerAdapter(name, value, self._shared)
            self._add_members(container, name, value, 0)
            StateEncoder(Unsharder(self.ranks)).encode(container.capture().state, name)
        else:
            raise UnsupportedTypeError(
                f"{name} is a {type(value).__name__}, which cannot be restored in place. Give it "
                "state_dict() and load_state_dict(), or keep its value in the manager's extra."
            )

    def _add_members(self, container: ContainerAdapter, path: str, value: Any, depth: int) -> None:
        for key, item in elements(value) if depth < MAX_DEPTH else ():
            name = f"{path}.{key}"
            is_data = isinstance(item, torch.Tensor) and not (item.is_leaf and item.requires_grad)
            if is_data or not _adapter_type(name, item):
                self._add_members(container, name, item, depth + 1)
            elif not any(item is member for member in container.members.values()):
                container.members[name] = item
                self._add(name, item)

    def of(self, kind: type[A]) -> list[A]:
        return [adapter for adapter in self.adapters.values() if isinstance(adapter, kind)]

    def watch(self) -> None:
        self.gradients.watch(adapter.target for adapter in self.of(OptimizerAdapter))

    def _parameters(self) -> dict[str, torch.Tensor]:
        return {k: v for adapter in self.adapters.values() for k, v in adapter.parameters()}

    # The loaders' host.

    def mark(self) -> Any:
        marks = {name: adapter.mark() for name, adapter in self.adapters.items()}
        random = marks.pop("rng")
        return {"rng": random, "objects": {k: v for k, v in marks.items() if v is not None}}

    def replay(self, mark: Any) -> Action:
        undo = self._undo = [adapter.hold() for adapter in self.adapters.values()]
        marks = {**mark.get("objects", {}), "rng": mark["rng"]}
        for name, adapter in self.adapters.items():
            if name in marks and name not in self.skipped:
                adapter.rewind(marks[name])

        def finish() -> None:
            if self._undo is undo:
                self.settle()
                self.forget_replay()

        return finish

    def settle(self) -> None:
        """Leave the rewound state, if a replay is on. A save must see the real one."""
        _run(self._undo)

    def forget_replay(self) -> None:
        self._undo = []


def _run(actions: Iterable[Action]) -> None:
    for action in actions:
        action()
