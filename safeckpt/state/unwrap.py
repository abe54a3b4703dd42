"""Takes wrappers out of a module, by type and at any depth."""

import contextlib
import sys
from collections.abc import Iterator

from torch import nn

from safeckpt.errors import UnsupportedTypeError

# By name, since a wrapper cannot be in use before its module is imported, and some import slowly.
_WRAPPERS = (
    ("torch.nn", "DataParallel", "module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)
#: What wrappers put into the keys of other people's files.
WRAPPER_KEYS = {attribute for _, _, attribute in _WRAPPERS} | {"_fsdp_wrapped_module"}


def imported_types(module: str, *names: str) -> tuple[type, ...]:
    """Those of a module's classes that exist, if the module has been imported."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)


def _wrapper_types() -> tuple[type, ...]:
    return tuple(kind for home, name, _ in _WRAPPERS for kind in imported_types(home, name))


def _inner(module: nn.Module, wrappers: tuple[type, ...]) -> nn.Module:
    # A subclass that adds state of its own is more than a wrapper.
    while isinstance(module, wrappers) and not (module._parameters or module._buffers):
        children = list(module._modules.values())
        if len(children) != 1 or children[0] is None:
            break
        module = children[0]
    return module


@contextlib.contextmanager
def unwrapped(module: nn.Module, name: str) -> Iterator[nn.Module]:
    """The module as if nothing in it had been wrapped. The wrappers go back in afterwards."""
    wrappers = _wrapper_types()
    refused = imported_types("torch.distributed.fsdp", "FullyShardedDataParallel")
    slots = []
    for parent in module.modules():
        if isinstance(parent, refused):
            raise UnsupportedTypeError(
                f"{name} uses FullyShardedDataParallel, whose flat shards cannot be stored "
                "correctly. Shard it with torch.distributed.fsdp.fully_shard (FSDP2) instead."
            )
        if not isinstance(parent, wrappers) or _inner(parent, wrappers) is parent:
            slots += [
                (parent, key, child)
                for key, child in parent._modules.items()
                if child is not None and isinstance(child, wrappers)
            ]
    try:
        for parent, key, child in slots:
            parent._modules[key] = _inner(child, wrappers)
        yield _inner(module, wrappers)
    finally:
        for parent, key, child in slots:
            parent._modules[key] = child


def wrapper_modes(module: nn.Module) -> None:
    """Give each wrapper the train or eval mode of what it wraps."""
    wrappers = _wrapper_types()
    for each in module.modules():
        if isinstance(each, wrappers):
            each.training = _inner(each, wrappers).training
