"""An optimizer's tensors keep their memory: a CUDA graph may hold it, and there may be no more."""

from collections import Counter
from typing import Any

import torch
from torch.optim import Optimizer

from safeckpt.state import dtensor
from safeckpt.state.base import Shared, copy_into, distinct, misfit
from safeckpt.state.modules.fit import place


def _plain(tensor: Any) -> Any:
    block = dtensor.local_block(tensor) if dtensor.is_dtensor(tensor) else None
    return block[0] if block else tensor


def own_tensors(optimizer: Optimizer, shared: Shared) -> dict[tuple[int, Any], torch.Tensor]:
    """By parameter's id and key, those that can be overwritten with no harm to another."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    found = {
        (id(parameter), key): (value, _plain(value))
        for parameter in parameters
        if isinstance(values := dict.get(optimizer.state, parameter), dict)
        for key, value in values.items()
        if place(_plain(value))
    }
    if not found:
        return {}
    others = (_plain(each) for p in parameters for each in (p, p.grad if p.is_leaf else None))
    foreign = {each.untyped_storage().data_ptr() for each in others if place(each)}
    if (starts := shared.starts) is None:
        moments = map(_plain, shared.moments())
        starts = shared.starts = Counter(each.data_ptr() for each in moments if place(each))
    return {
        key: value
        for key, (value, plain) in found.items()
        if starts[plain.data_ptr()] == 1 and plain.untyped_storage().data_ptr() not in foreign
        if not (plain.requires_grad or plain.is_inference() or distinct(plain))
    }


def loads_plainly(optimizer: Optimizer) -> bool:
    """Whether only torch's own code runs as it loads."""
    methods = (type(optimizer).load_state_dict, type(optimizer).__setstate__)
    return all(each.__module__.startswith("torch.optim") for each in methods)


def in_place(own: dict[tuple[int, Any], torch.Tensor], saved: dict[int, Any]) -> dict[int, Any]:
    """The saved state by parameter's id, in the live tensors wherever those fit."""
    tied = Counter(
        id(v) for each in saved.values() if isinstance(each, dict) for v in each.values()
    )
    result = {key: dict(each) if type(each) is dict else each for key, each in saved.items()}
    for (parameter, key), live in own.items():
        values = result.get(parameter)
        value = values.get(key) if type(values) is dict else None
        fits = type(value) is type(live) and tied[id(value)] == 1 and not misfit(value, live)
        if fits and _plain(value).stride() == _plain(live).stride():
            copy_into(live, value)  # type: ignore[arg-type]
            result[parameter][key] = live
    return result
