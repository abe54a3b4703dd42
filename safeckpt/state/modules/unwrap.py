"""Takes wrappers out of a module, by type and at any depth."""

import contextlib
from collections.abc import Collection, Iterator

from torch import nn

from safeckpt.errors import UnsupportedTypeError
from safeckpt.imported import imported_types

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


class Survey:
    """A module's parts by the names that they have without wrappers, found in one walk."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._name, self._kinds = name, _wrapper_types()
        self._refused = imported_types("torch.distributed.fsdp", "FullyShardedDataParallel")
        self.root = _inner(module, self._kinds)
        #: These hold a shared module or a tied parameter under each of its names.
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        #: The outermost wrapper of each wrapped module, with the place where it sits.
        self._slots: list[tuple[nn.Module, str, nn.Module]] = []
        self._outermost, self._special = module, self._kinds + self._refused
        self._check(self.root)
        self._walk(self.root, "", "")

    def _check(self, module: nn.Module) -> None:
        if isinstance(module, self._refused):
            raise UnsupportedTypeError(
                f"{self._name} uses FullyShardedDataParallel, whose flat shards cannot be stored "
                "correctly. Shard it with torch.distributed.fsdp.fully_shard (FSDP2) instead."
            )

    def _walk(self, module: nn.Module, path: str, prefix: str) -> None:
        self.modules[path] = module
        for key, parameter in module._parameters.items():
            if parameter is not None:
                self.parameters[prefix + key] = parameter
        for key, child in module._modules.items():
            if child is None:
                continue
            if isinstance(child, self._special):
                self._slots.append((module, key, child))
                child = _inner(child, self._kinds)
                self._check(child)
            self._walk(child, prefix + key, f"{prefix}{key}.")

    @contextlib.contextmanager
    def unwrapped(self) -> Iterator[nn.Module]:
        """The module as if nothing in it had been wrapped. The wrappers go back in afterwards."""
        try:
            for parent, key, wrapper in self._slots:
                parent._modules[key] = _inner(wrapper, self._kinds)
            yield self.root
        finally:
            for parent, key, wrapper in self._slots:
                parent._modules[key] = wrapper

    def evaluating(self) -> list[str]:
        # A frozen TorchScript module has no mode.
        return [key for key, each in self.modules.items() if not getattr(each, "training", True)]

    def set_modes(self, evaluating: Collection[str]) -> None:
        # Not train(): a module may override it to do more, such as merging weights.
        for key, each in self.modules.items():
            if getattr(each, "training", None) == (key in evaluating):
                each.training = key not in evaluating
        for wrapper in (self._outermost, *(slot[2] for slot in self._slots)):
            inner = _inner(wrapper, self._kinds)
            while wrapper is not inner:
                wrapper.training = getattr(inner, "training", False)
                (wrapper,) = wrapper.children()
