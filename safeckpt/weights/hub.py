"""What a transformers model says of the keys in the files that were published for it."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from safeckpt import rng
from safeckpt.imported import imported_types
from safeckpt.state.modules.unwrap import Survey
from safeckpt.state.renamed import Move
from safeckpt.state.selection import dotted, prefixes_of
from safeckpt.weights.unread import read

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def as_published(survey: Survey, live: Collection[str], stored: Collection[str]) -> Move | None:
    """Finds the live name of a key that has none, or drops it as stale. None for other models."""
    kinds = _kinds()
    models: dict[str, Any] = {k: m for k, m in survey.modules.items() if isinstance(m, kinds)}
    once_persistent = set(map(_ending, survey.transient))

    def move(key: str) -> str | None:
        path = next((each for each in ("", *prefixes_of(key)) if each in models), None)
        if path is None or key in live or key in survey.modules:
            return key
        model, own = models[path], key[len(path) :].removeprefix(".")
        if (ending := _ending(own)) in _OLD_NAMES:
            own = own.removesuffix(ending) + _OLD_NAMES[ending]
        base = model.base_model_prefix  # a file may be of the model with a head, or without
        for each in (own, dotted(base, own), own.removeprefix(f"{base}.")):
            if (new := dotted(path, each)) in live:
                return key if new in stored else new
        stale = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        is_stale = ending in once_persistent or any(re.search(pattern, own) for pattern in stale)
        return None if is_stale else key

    return move if models else None


def converted(model: Any, live: Mapping[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """If its files have other names or fused tensors, as Mixtral's, transformers converts them."""
    if not (isinstance(model, _kinds()) and state.keys() - live and live.keys() - state):
        return state
    state = read(state)
    if not all(type(value) is torch.Tensor for value in state.values()):
        return state
    kind: Any = next(each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))
    floats = (value.dtype for value in state.values() if value.is_floating_point())
    dtype = max(floats, key=lambda each: each.itemsize, default=None)
    options = {"dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        with rng.preserved():
            config = copy.deepcopy(vars(model)["config"])
            built, report = kind.from_pretrained(
                None, config=config, state_dict=dict(state), **options
            )
    except Exception:  # the mismatch is then reported as it is
        return state
    # That model is the config's. A script may have given the live one another head, or untied it.
    names: dict[int, list[str]] = {}
    for key, value in (values := built.state_dict(keep_vars=True)).items():
        if key not in report["missing_keys"]:
            names.setdefault(id(value), []).append(key)
    found = (key for tied in names.values() for key in [k for k in tied if k in state] or tied[:1])
    result = {key: values[key].detach() for key in found}
    lost = {key: shape for key, shape, _ in report["mismatched_keys"]}
    for key, shape in (lost | dict.fromkeys(report["unexpected_keys"], (0,))).items():
        result[key] = state.get(key, torch.empty(shape, device="meta"))  # which no load accepts
    return result


def optional(model: Any, live: Collection[str]) -> list[str]:
    """The live keys that its class lets a file lack, such as fixed position embeddings."""
    if not isinstance(model, _kinds()):
        return []
    rules = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return [key for key in live if any(re.search(each, key) for each in rules)]


def _kinds() -> tuple[type, ...]:
    return imported_types("transformers.modeling_utils", "PreTrainedModel")


def _ending(key: str) -> str:
    return ".".join(key.split(".")[-2:])
