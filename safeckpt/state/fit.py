"""Whether a state dict fits a module, found out without loading it."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.state.base import misfit

MISSING = "missing from the checkpoint"
UNEXPECTED = "only in the checkpoint"


def misfits(module: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """The keys that would not load as they are, each with the reason."""
    found = dict.fromkeys((key for key in saved if key not in live), UNEXPECTED)
    casts: dict[str, str] = {}
    for key, value in live.items():
        if key not in saved:
            found[key] = MISSING
        elif isinstance(value, torch.Tensor) and not key.endswith("_extra_state"):
            if is_lazy(value) or not (reason := misfit(saved[key], value)):
                continue
            shaped = isinstance(saved[key], torch.Tensor) and saved[key].shape == value.shape
            (casts if shaped else found)[key] = reason
    # A module with loading logic of its own may cope. Only a trial on a copy can tell.
    trials: dict[str, bool] = {}
    for key in list(found):
        owner = _owner_with_logic(module, key)
        if owner is not None and owner not in trials:
            trials[owner] = _loads(module.get_submodule(owner), owner, saved)
        if owner is not None and trials[owner]:
            del found[key]
    return found | casts


def _owner_with_logic(module: nn.Module, key: str) -> str | None:
    """The path of the innermost module around a key that does not load the ordinary way."""
    owner, path = None, str(key).split(".")[:-1]
    if type(module).load_state_dict is not nn.Module.load_state_dict:
        owner = ""
    for depth in range(len(path) + 1):
        if (
            type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
            or module._load_state_dict_pre_hooks
            or module._load_state_dict_post_hooks
        ) and not hasattr(module, "reshard"):  # FSDP2's hook only reshards
            owner = ".".join(path[:depth])
        child = module._modules.get(path[depth]) if depth < len(path) else None
        if child is None:
            break
        module = child
    return owner


def _loads(module: nn.Module, path: str, saved: Mapping[str, Any]) -> bool:
    try:
        with torch.random.fork_rng(devices=[]):
            result = copy.deepcopy(module).load_state_dict(below(saved, path))
    except Exception:
        return False
    return not (result and (result.missing_keys or result.unexpected_keys))


def below(state: Mapping[str, Any], path: str) -> "OrderedDict[str, Any]":
    """The part of a state dict under a module's path, with its metadata."""

    def inside(mapping: Mapping[str, Any]) -> "OrderedDict[str, Any]":
        prefix = f"{path}." if path else ""
        return OrderedDict(
            (key[len(prefix) :], value)
            for key, value in mapping.items()
            if f"{key}.".startswith(prefix)
        )

    part = inside(state)
    if hasattr(state, "_metadata"):
        vars(part)["_metadata"] = inside(state._metadata)
    return part
