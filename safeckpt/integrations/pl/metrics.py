"""Finding the torchmetrics of a run."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from safeckpt.imported import imported_types
from safeckpt.state.copies import NAMESPACES

#: The search leaves a container after this many items in a row without a metric, and each one
#: inside it after half as many. That keeps it cheap beside data, and ends it in a cycle.
_PATIENCE = 64
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _modules(trainer: Any) -> dict[str, Any]:
    """The module's own, and those that it, a submodule or a callback holds in containers."""
    own = dict(trainer.lightning_module.named_modules())
    found, registered = dict(own), set(map(id, own.values()))
    kinds = imported_types("torchmetrics", "Metric", "MetricCollection", "MetricTracker")
    owners = dict(own)
    for each in trainer.callbacks:
        key = each.state_key
        while key in owners:  # callbacks of one class share it
            key += "'"
        owners[key] = each
    for owner_name, owner in owners.items() if kinds else ():
        for name, value in vars(owner).items():
            for path, held in () if name in _OF_EVERY_MODULE else _held(value, kinds, _PATIENCE):
                if id(held) not in registered:
                    found |= held.named_modules(set(), f"{owner_name}/{name}{path or '/'}")
    return found


def _held(value: Any, kinds: Any, patience: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kinds):
        yield "", value
    elif patience:
        misses = 0
        for key, item in _items(value):
            misses += 1
            for path, held in _held(item, kinds, patience // 2):
                misses = 0
                yield f"/{key}{path}", held
            if misses == patience:
                break


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict | nn.ModuleDict):
        return value.items()
    if isinstance(value, list | tuple | deque | nn.ModuleList):
        return enumerate(value)
    return vars(value).items() if isinstance(value, NAMESPACES) else ()


def _of_kind(modules: Mapping[str, Any], name: str) -> dict[str, Any]:
    kind = imported_types("torchmetrics", name)
    return {path: each for path, each in modules.items() if isinstance(each, kind)}


def metrics_of(trainer: Any) -> dict[str, Any]:
    modules = _modules(trainer)
    for each in _of_kind(modules, "MetricCollection").values():
        each.values(copy_state=False)  # which shares their states
    return _of_kind(modules, "Metric")


def tracker_lengths(trainer: Any) -> dict[str, int]:
    return {name: len(each) for name, each in _of_kind(_modules(trainer), "MetricTracker").items()}


def fit_trackers(trainer: Any, lengths: Mapping[str, int]) -> None:
    """A tracker is a list that gains a metric for each epoch."""
    for name, tracker in _of_kind(_modules(trainer), "MetricTracker").items():
        length = lengths.get(name, len(tracker))
        while len(tracker) > length:
            delattr(tracker, str(len(tracker) - 1))  # `del` would rename its first one too
        while len(tracker) < length:
            tracker.increment()
