"""Which adapter an object gets."""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from safeckpt import rng
from safeckpt.data.loader import DataLoader
from safeckpt.errors import UnsupportedTypeError
from safeckpt.imported import imported_types
from safeckpt.state.accelerate import adapter as accelerate
from safeckpt.state.base import Adapter
from safeckpt.state.modules.adapter import ModuleAdapter
from safeckpt.state.objects.container import ContainerAdapter, elements
from safeckpt.state.objects.generators import GeneratorAdapter
from safeckpt.state.objects.loader import LoaderAdapter
from safeckpt.state.objects.stateful import ScalerAdapter, StatefulAdapter, StatefulLoaderAdapter
from safeckpt.state.objects.tensor import TensorAdapter
from safeckpt.state.optim.lr_scheduler import SchedulerAdapter
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.optim.zero import ZeroAdapter

BY_TYPE: list[tuple[Any, type[Adapter[Any]]]] = [
    (torch.nn.Module, ModuleAdapter),
    (torch.optim.Optimizer, OptimizerAdapter),
    (lr_scheduler.LRScheduler, SchedulerAdapter),
    (torch.amp.GradScaler, ScalerAdapter),
    (DataLoader, LoaderAdapter),
    (torch.Tensor, TensorAdapter),
    (rng.GENERATOR_TYPES, GeneratorAdapter),
]
_TORCHDATA = ("torchdata.stateful_dataloader", "StatefulDataLoader")
_FABRIC = "lightning.fabric.wrappers", "lightning_fabric.wrappers"
# Proxies that add no state to what they wrap: their module, their class and the attribute.
_PROXIES = (
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("accelerate.scheduler", "AcceleratedScheduler", "scheduler"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer", "optimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer", "optimizer"),
    *((home, "_FabricOptimizer", "optimizer") for home in _FABRIC),
    *((home, "_FabricModule", "_forward_module") for home in _FABRIC),
    *((home, "_FabricDataLoader", "_dataloader") for home in _FABRIC),
)


def _adapter_type(name: str, value: Any) -> type[Adapter[Any]] | None:
    if isinstance(value, imported_types("torch.distributed.optim", "ZeroRedundancyOptimizer")):
        return ZeroAdapter
    accelerate.refuse_own_loader(name, value)
    if accelerate.is_accelerator(value):
        return accelerate.AcceleratorAdapter
    if isinstance(value, random.SystemRandom):  # it has no state
        return None
    if _is_imitation(value):
        return StatefulAdapter
    for kinds, adapter in BY_TYPE:
        if isinstance(value, kinds):
            return adapter
    stateful = all(callable(getattr(value, m, None)) for m in ("state_dict", "load_state_dict"))
    if stateful and not isinstance(value, type):
        is_torchdata = isinstance(value, imported_types(*_TORCHDATA))
        return StatefulLoaderAdapter if is_torchdata else StatefulAdapter
    if isinstance(value, torch.utils.data.DataLoader):
        raise UnsupportedTypeError(
            f"{name} is a plain {type(value).__name__}, which cannot say where it is in an epoch. "
            f"Build it as safeckpt.DataLoader(...), or convert it and iterate over the result:\n"
            f"  loader = safeckpt.DataLoader.from_loader(loader)"
        )
    return None


def _is_imitation(value: Any) -> bool:
    """An optimizer such as Lookahead, which has the base class and not its insides."""
    if not isinstance(value, torch.optim.Optimizer):
        return False
    if not {"state", "param_groups"} <= vars(value).keys() or not _keeps_hooks(value):
        return True
    is_own = type(value).state_dict is not torch.optim.Optimizer.state_dict
    return is_own and not {"state", "param_groups"} <= value.state_dict().keys()


def _keeps_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step hook ends up in this optimizer, and not in one that it stands for."""

    def hook(*_: Any) -> None:
        pass

    try:
        handle = torch.optim.Optimizer.register_step_post_hook(optimizer, hook)
    except AttributeError:
        return False
    with handle:
        held = vars(optimizer).values()
        return any(isinstance(each, dict) and each.get(handle.id) is hook for each in held)


def _innermost(value: Any) -> Any:
    for home, name, attribute in _PROXIES:
        if isinstance(value, imported_types(home, name)):
            inner = _innermost(getattr(value, attribute))
            if isinstance(inner, DataLoader):  # Fabric passes no method on, and may have rebuilt it
                vars(value).update(epochs=inner.epochs, set_epoch=inner.set_epoch)
            return inner
    return value


def members(value: Any, path: str, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The objects inside a container that are stored under names of their own."""
    seen = seen or {id(value)}
    for key, item in elements(value):
        if type(item) in (int, float, str, bool) or id(item) in seen:
            continue
        seen.add(id(item))
        name = f"{path}.{key}"
        if isinstance(item, torch.Tensor):
            if isinstance(item, torch.nn.Parameter) or (item.is_leaf and item.requires_grad):
                yield name, item
        elif _adapter_type(name, _innermost(item)):
            yield name, item
        else:
            yield from members(item, name, seen)


def classify(name: str, value: Any, found: dict[str, tuple[type[Adapter[Any]], Any]]) -> None:
    if name in found:
        raise ValueError(f"Two objects are named {name!r}. Rename one of them.")
    value = _innermost(value)
    if kind := _adapter_type(name, value):
        found[name] = kind, value
    elif isinstance(value, dict | list | deque):
        found[name] = ContainerAdapter, value
        for member in members(value, name):
            classify(*member, found)
    else:
        raise UnsupportedTypeError(
            f"{name} is a {type(value).__name__}, which cannot be restored in place. Give it "
            "state_dict() and load_state_dict(), or keep its value in the manager's extra."
        )


def classify_parts(name: str, found: dict[str, tuple[type[Adapter[Any]], Any]]) -> list[str]:
    """Add what the accelerator of this name holds, unless it is there. Returns the new names."""
    before = set(found)
    for part, value in accelerate.parts(name, found[name][1], [each for _, each in found.values()]):
        if not any(_innermost(value) is known for _, known in found.values()):
            classify(part, value, found)
    return [each for each in found if each not in before]
