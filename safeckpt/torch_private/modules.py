"""Modules: their own members, torch's wrappers around them, and how they load."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from safeckpt.torch_private.probe import missing, require

if TYPE_CHECKING:
    from torch.nn.modules.module import _IncompatibleKeys

    IncompatibleKeys = _IncompatibleKeys
else:
    IncompatibleKeys = type(nn.Module().load_state_dict({}))

# These two are in every file that torch has written, so it cannot rename them.
#: How the key of a module's ``get_extra_state()`` ends.
EXTRA_STATE = "_extra_state"
#: The attribute of a state dict that holds its modules' versions.
METADATA = "_metadata"

# The dicts themselves. The public iterators are slower, and leave out repeats and empty slots.
parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]]
buffers: Callable[[nn.Module], dict[str, torch.Tensor | None]]
children: Callable[[nn.Module], dict[str, nn.Module | None]]
#: The names of those buffers that a state dict leaves out.
non_persistent: Callable[[nn.Module], set[str]]
_MEMBERS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
parameters, buffers, children, non_persistent = map(operator.attrgetter, _MEMBERS)

#: The wrappers of ``torch.compile`` and of activation checkpointing, and their child's name.
_WRAPPERS = {"OptimizedModule": "_orig_mod", "ActivationWrapper": "_checkpoint_wrapped_module"}
PRIVATE_WRAPPER_KEYS = {*_WRAPPERS.values(), "_fsdp_wrapped_module"}

_SAVING = ("state_dict", "_save_to_state_dict")
_METHODS = (
    *(*_SAVING, "get_extra_state"),
    *("load_state_dict", "_load_from_state_dict", "set_extra_state"),
)
_HOOKS = (
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def require_members(subject: str, module: nn.Module) -> None:
    require(subject, "find a module's parameters, buffers and children", module, *_MEMBERS)


def is_private_wrapper(module: nn.Module) -> bool:
    """Known by its class's name or by its child's, so torch may move it, and rename either."""
    names = {
        kind.__name__
        for kind in type(module).__mro__
        if kind.__module__.startswith("torch.") and not kind.__module__.startswith("torch.nn.")
    }
    return bool(names) and any(
        name in names or key in children(module) for name, key in _WRAPPERS.items()
    )


def shows_hooks(module: nn.Module) -> bool:
    """Whether ``is_ordinary`` and ``has_loading_logic`` can be asked."""
    return not missing(module, *_HOOKS, *_METHODS)


def is_ordinary(module: nn.Module) -> bool:
    """Whether no part of it has a hook or a method of its own for saving or loading."""
    kinds = set()
    for each in module.modules():
        kinds.add(type(each))
        if any(map(vars(each).get, (*_HOOKS, *_METHODS))):
            return False
    return all(getattr(k, name) is getattr(nn.Module, name) for k in kinds for name in _METHODS)


def saves_otherwise(kind: type) -> bool:
    """Whether a class has its own way to make a state dict."""
    return any(getattr(kind, name, None) is not getattr(nn.Module, name, None) for name in _SAVING)


def is_patched_to_save(module: nn.Module) -> bool:
    """Whether one module has been given such a way, by a hook or in place of the method."""
    held = vars(module)
    return "state_dict" in held or bool(held.get("_state_dict_hooks", True))


def has_forward_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


def has_loading_logic(module: nn.Module) -> bool:
    """FSDP2's hooks only reshard."""
    hooks = (
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    )
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict or any(
        not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully_shard")
        for hook in hooks
    )
