"""bitsandbytes' 4-bit layers, which write their scales into a state dict and never read them.

The scales are the layer's own tensors, so they are filled in place like any such key. What is left
is one key of JSON text, whose ``nested_offset`` depends on the weights.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

import torch

from safeckpt.imported import imported_types
from safeckpt.state.base import Action

_OFFSET = "nested_offset"


def weights(named: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that are packed. Their bits are no numbers, whatever their dtype."""
    kinds = imported_types("bitsandbytes.nn", "Params4bit")
    found = [key for key, each in named.items() if isinstance(each, kinds)] if kinds else []
    return {key: named[key] for key in found if named[key].quant_state is not None}


def offsets(
    named: Mapping[str, Any], live: Mapping[str, Any], saved: Mapping[str, Any]
) -> tuple[dict[str, Action], dict[str, str]]:
    """By the key of each text, what loads it; and the reasons of those that do not fit."""
    actions: dict[str, Action] = {}
    faults = {}
    for name, weight in weights(named).items():
        key = f"{name}.quant_state.bitsandbytes__{weight.quant_state.quant_type}"
        if key not in live or key not in saved:
            continue
        then, now = _settings(saved[key]), _settings(live[key])
        offset, own = then.pop(_OFFSET, None), now.pop(_OFFSET, None)
        if then != now or type(offset) is not type(own):
            faults[key] = f"quantized with {then!r:.200} in the checkpoint, {now} now"
        else:
            actions[key] = functools.partial(_set_offset, weight, offset)
    return actions, faults


def _settings(text: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(bytes(text.tolist())))
    except (AttributeError, TypeError, ValueError, RecursionError):
        return {}


def _set_offset(weight: Any, offset: float | None) -> None:
    if offset is not None:
        weight.quant_state.offset = torch.full_like(weight.quant_state.offset, offset)
