"""A small record of one step, and what two such records of the same step show."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from safeckpt import rng
from safeckpt.data.loader import DataLoader, listen
from safeckpt.state.digests import ARRAYS, global_streams, is_dense, local_part, sample, text_of
from safeckpt.state.objects.generators import GeneratorAdapter
from safeckpt.state.objects.loader import LoaderAdapter
from safeckpt.state.objects.stateful import HoldsLoaders, StatefulAdapter
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.registry import Registry

_BATCH_VALUES, _BATCH_PARTS = 4096, 32
_TENSORS, _VALUES, _GROUPS = 8, 8, 16
#: A weight is off beyond rounding if it is off by this share of how far it has moved.
_TOLERANCE = 0.1

Trace = dict[str, Any]


class Tracer:
    """It changes nothing, and reads a bounded number of values."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        named = registry.parameters()
        names = sorted(k for k, v in named.items() if v.requires_grad and v.is_floating_point())
        stride = -(-len(names) // _TENSORS) | 1  # odd, as weights and biases take turns
        self._weights = {name: named[name] for name in names[::stride]}
        for each in self._loaders().values():
            listen(each, _digest)

    def close(self) -> None:
        for each in self._loaders().values():
            listen(each, None)

    def _loaders(self) -> dict[str, DataLoader[Any]]:
        found = {each.name: each.target for each in self._registry.of(LoaderAdapter)}
        for each in self._registry.of(StatefulAdapter):
            held = each.target.loaders() if isinstance(each.target, HoldsLoaders) else []
            found |= {f"{each.name} {at}": loader for at, loader in enumerate(held)}
        return found

    def setup(self) -> dict[str, Any]:
        """What a user may change on purpose, after which nothing is comparable."""
        return {
            name: text_of([each.batch_size, getattr(each.batch_sampler, "batch_size", None)])
            for name, each in self._loaders().items()
        }

    def weights(self) -> dict[str, list[float]]:
        parts = {name: local_part(each) for name, each in self._weights.items()}
        dense = {name: each for name, each in parts.items() if is_dense(each)}
        return {name: sample(each, _VALUES).cpu().tolist() for name, each in dense.items()}

    def take(self) -> Trace:
        registry, inputs = self._registry, {}
        for name, loader in self._loaders().items():
            if digest := listen(loader, _digest):
                inputs[f"the batch from {name}"] = digest
        for optimizer in registry.of(OptimizerAdapter):
            groups = optimizer.target.param_groups[:_GROUPS]
            rates = sorted(text_of(_number(group.get("lr"))) for group in groups)
            inputs[f"the learning rate of {optimizer.name}"] = ", ".join(dict.fromkeys(rates))
        inputs |= global_streams(rng.get_global_state())
        for generator in registry.of(GeneratorAdapter):
            inputs[f"the generator {generator.name}"] = text_of(generator.mark())
        return {"inputs": inputs, "weights": self.weights()}

    def is_repeatable(self) -> bool:
        on_cpu = all(each.is_cpu for each in self._weights.values())
        return on_cpu or torch.are_deterministic_algorithms_enabled()

    def roundings(self) -> dict[str, float]:
        return {name: torch.finfo(each.dtype).eps for name, each in self._weights.items()}


def _number(rate: Any) -> Any:
    """To five digits, since another machine's cosine may round the other way."""
    return None if rate is None else float(f"{float(rate):.5g}")


def _digest(batch: Any) -> str | None:
    """Of its arrays if it has any, since a path or a time beside them may differ harmlessly."""
    if not torch.is_grad_enabled():  # validation
        return None
    parts = batch.values() if isinstance(batch, Mapping) else batch
    is_record = isinstance(batch, Mapping | list | tuple)
    first = itertools.islice(parts, _BATCH_PARTS) if is_record else ()
    arrays = [each for each in first if isinstance(each, ARRAYS)] or [batch]
    return text_of(sorted(text_of(each, _BATCH_VALUES) for each in arrays))


def other_inputs(then: Trace, now: Trace) -> list[str]:
    found = []
    for name, new in now["inputs"].items():
        if (old := then["inputs"].get(name, new)) != new:
            found.append(name if new[0] == "#" else f"{name} ({old} then, {new} now)")
    return found


def far_weights(
    then: Trace, now: Trace, start: Mapping[str, list[float]], roundings: Mapping[str, float]
) -> list[str]:
    """The tensors that are off by more than rounding explains, unless only a few values are."""
    moved, off = 0, []
    for name in then["weights"].keys() & now["weights"].keys() & start.keys():
        sides = start[name], then["weights"][name], now["weights"][name]
        for first, old, new in zip(*sides, strict=True):
            moved += not first == old == new
            if abs(old - new) > _TOLERANCE * abs(old - first) + 4 * roundings[name] * abs(old):
                off.append(name)
    return sorted(set(off)) if 3 * len(off) > moved else []
