"""Finding the torchmetrics of a run."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from safeckpt.imported import imported_types


def _modules(trainer: Any) -> dict[str, Any]:
    """The module's own, and those that it or a callback holds, alone or in a plain container."""
    found = dict(trainer.lightning_module.named_modules())
    owners = {each.state_key: each for each in trainer.callbacks} | {"": trainer.lightning_module}
    for owner_name, owner in owners.items():
        for name, held in _held(owner):
            found |= held.named_modules(set(), f"{owner_name}/{name}")
    return found


def _held(owner: Any) -> Iterator[tuple[str, Any]]:
    kinds = imported_types("torchmetrics", "Metric", "MetricCollection", "MetricTracker")
    children = set(map(id, owner.children())) if isinstance(owner, nn.Module) else ()
    for name, value in vars(owner).items():
        items = enumerate(value) if type(value) in (list, tuple) else [("", value)]
        for key, item in value.items() if type(value) is dict else items:
            if not isinstance(item, kinds):
                break  # which keeps a long list of outputs cheap
            if id(item) not in children:
                yield f"{name}/{key}", item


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
