"""Whether a state dict fits a module, found out without loading it; and loading one that does."""

import contextlib
import copy
import inspect
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt import rng
from safeckpt.state.base import copy_into, distinct, misfit
from safeckpt.state.copies import same
from safeckpt.torch_private import modules as private
from safeckpt.torch_private.modules import EXTRA_STATE, METADATA, IncompatibleKeys
from safeckpt.torch_private.tensors import copy_all

MISSING = "missing from the checkpoint"
UNEXPECTED = "only in the checkpoint"


def misfits(
    module: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any], kept: Collection[str]
) -> dict[str, str]:
    """The keys that would not load as they are, each with the reason. ``kept`` need not load."""
    found = dict.fromkeys((key for key in saved if key not in live), UNEXPECTED)
    casts: dict[str, str] = {}  # torch would load these, and lose something in silence
    ties = {at: key for key in kept if (at := place(live[key]))}
    for key, value in live.items():
        if key in kept:
            continue
        if key not in saved:
            found[key] = MISSING
        elif isinstance(value, torch.Tensor) and not key.endswith(EXTRA_STATE):
            new = saved[key]
            if is_lazy(value):
                if isinstance(new, torch.Tensor) and new.dtype != value.dtype:
                    casts[key] = f"{new.dtype} in the checkpoint, {value.dtype} now"
            elif reason := misfit(new, value):
                shaped = isinstance(new, torch.Tensor) and new.shape == value.shape
                (casts if shaped else found)[key] = reason
            elif (at := place(value)) and (first := ties.setdefault(at, key)) != key:
                other = saved[first]
                if place(new) != place(other) and not torch.equal(new, other):
                    casts[key] = f"tied to {first} now, and different from it in the checkpoint"
    # A module with loading logic of its own may cope. Only a trial on a copy can tell.
    trials: dict[str, bool] = {}
    for key in list(found):
        owner = owner_with_logic(module, key)
        if owner is not None and owner not in trials:
            trials[owner] = _loads(module.get_submodule(owner), owner, saved)
        if owner is not None and trials[owner]:
            del found[key]
    return found | casts


def _is_dense(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, nn.Parameter)
    return plain and value.layout is torch.strided and not value.is_nested


def place(tensor: Any) -> Hashable:
    """The same for tensors that are tied; None where that cannot be told."""
    if not _is_dense(tensor) or not tensor.numel():
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def identical(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(identical(a[key], b[key]) for key in a)
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return same(a, b)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    # Comparing shards would be collective. They are never copies that nothing reads.
    return not (_is_dense(a) and _is_dense(b)) or bool(
        torch.equal(a, b := b.to(a.device)) or ((a == b) | (a.isnan() & b.isnan())).all()
    )


def unread(module: nn.Module, live: Mapping[str, Any], tensors: Mapping[str, Any]) -> list[str]:
    """The keys of a module's own state dict that it cannot load, or loads into another tensor."""
    places = {place(tensor) for tensor in tensors.values()} - {None}

    def is_registered(key: str) -> bool:
        at = place(live[key])
        if key not in tensors or at == place(tensors[key]):
            return key in tensors
        return at not in places and not (at and live[key].shape != tensors[key].shape)

    return [
        key
        for key in live
        if not key.endswith(EXTRA_STATE) and not is_registered(key)
        if owner_with_logic(module, key) is None
    ]


def load(
    module: nn.Module,
    live: Mapping[str, Any],
    state: dict[str, Any],
    tensors: Mapping[str, Any],
    kept: Collection[str],
) -> tuple[IncompatibleKeys, list[str]]:
    """``load_state_dict``, and a copy in place for the keys that it writes and does not read.

    It is not strict: a module may leave keys out of its own state dict, as adapters do. For the
    ``kept`` keys, ``state`` has the live values. Also returns the keys that it did not read.
    """
    if live.keys() == state.keys() and _only_copies(module, live, state):
        keys = [key for key in live if key not in kept]
        if keys:  # torch's own takes time in the square of the number of sibling modules
            with torch.no_grad():
                copy_all([live[key] for key in keys], [state[key] for key in keys])
        return IncompatibleKeys([], []), []
    ignored = unread(module, live, tensors)
    given = copy.copy(state)
    for key in (*ignored, *kept):
        # Logic of a module's own may need its keys all together.
        is_unset = key.endswith(EXTRA_STATE) or is_lazy(live[key])
        if is_unset or owner_with_logic(module, key) is None:
            given.pop(key, None)
    for key, tensor in live.items():
        if not _is_dense(tensor) or not distinct(tensor) or key.endswith(EXTRA_STATE):
            continue
        if not misfit(given.get(key), tensor):  # torch cannot write to an expanded tensor
            copy_into(tensor, given[key])
            given[key] = tensor  # copying a tensor to itself does nothing
    takes = inspect.signature(module.load_state_dict).parameters
    is_open = "strict" in takes or any(each.kind is each.VAR_KEYWORD for each in takes.values())
    # A buffer that was replaced during validation can be written only in that mode.
    sealed = any(_is_dense(tensor) and tensor.is_inference() for tensor in live.values())
    with torch.inference_mode() if sealed else contextlib.nullcontext():
        result = module.load_state_dict(given, **({"strict": False} if is_open else {}))
    missing, unexpected = (getattr(result, name, []) for name in IncompatibleKeys._fields)
    ignored += [key for key in unexpected if key in live]
    ignored = [key for key in ignored if key in state and key not in kept]
    for key in ignored:
        if isinstance(live[key], torch.Tensor) and not misfit(state[key], live[key]):
            copy_into(live[key], state[key])
    missing = [key for key in missing if key in live and key not in state]
    return IncompatibleKeys(missing, [key for key in unexpected if key not in live]), ignored


def _only_copies(module: nn.Module, live: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
    """Whether ``load_state_dict`` would do no more than copy into the tensors of ``live``."""
    return (
        bool(live)
        and private.shows_hooks(module)
        and private.is_ordinary(module)
        and not torch.__future__.get_swap_module_params_on_conversion()
        and all(
            type(tensor) is torch.Tensor
            and _is_dense(tensor)
            and _is_dense(state[key])
            and tensor.shape == state[key].shape
            and not (tensor.is_inference() or tensor.is_quantized or distinct(tensor))
            for key, tensor in live.items()
        )
    )


def owner_with_logic(module: nn.Module, key: str) -> str | None:
    """The path of the innermost module around a key that does not load the ordinary way."""
    if not private.shows_hooks(module):  # any part may have some
        return ""
    owner, path = None, str(key).split(".")[:-1]
    if _overrides_loading(module):
        owner = ""
    for depth in range(len(path) + 1):
        if private.has_loading_logic(module):
            owner = ".".join(path[:depth])
        if depth == len(path) or path[depth] not in private.children(module):
            break
        if (child := private.children(module)[path[depth]]) is None:
            break
        module = child
    return owner


def _overrides_loading(module: nn.Module) -> bool:
    return getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict


def _loads(module: nn.Module, path: str, saved: Mapping[str, Any]) -> bool:
    try:
        with rng.preserved():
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
    if hasattr(state, METADATA):
        vars(part)[METADATA] = inside(getattr(state, METADATA))
    return part
