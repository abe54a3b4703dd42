"""Takes wrappers out of a module, by type and at any depth."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from safeckpt.errors import UnsupportedTypeError
from safeckpt.imported import imported_types
from safeckpt.torch_private import modules as private
from safeckpt.torch_private.modules import buffers, children, parameters

#: What wrappers put into the keys of other people's files.
WRAPPER_KEYS = {"module", *private.PRIVATE_WRAPPER_KEYS}


def _is_wrapper(module: nn.Module) -> bool:
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel
    return isinstance(module, parallel) or private.is_private_wrapper(module)


def _inner(module: nn.Module) -> nn.Module:
    # A subclass that adds state of its own is more than a wrapper.
    while _is_wrapper(module) and not (parameters(module) or buffers(module)):
        inside = list(children(module).values())
        if len(inside) != 1 or inside[0] is None:
            break
        module = inside[0]
    return module


class Survey:
    """A module's parts by the names that they have without wrappers, found in one walk."""

    def __init__(self, module: nn.Module, name: str) -> None:
        private.require_members(name, module)
        self._name = name
        self._refused = imported_types("torch.distributed.fsdp", "FullyShardedDataParallel")
        self.root = _inner(module)
        #: These hold a shared module or a tied parameter under each of its names.
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        #: The buffers that are not persistent, which ``buffers`` lacks.
        self.transient: dict[str, torch.Tensor] = {}
        #: The parameters, persistent buffers and children that are registered as None.
        self.vacant: list[str] = []
        #: The outermost wrapper of each wrapped module, with the place where it sits.
        self._slots: list[tuple[nn.Module, str, nn.Module]] = []
        self._outermost = module
        #: The types that have turned out to be neither wrappers nor refused.
        self._plain: set[type] = set()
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
        for key, parameter in parameters(module).items():
            if parameter is not None:
                self.parameters[prefix + key] = parameter
            else:
                self.vacant.append(prefix + key)
        for key, buffer in buffers(module).items():
            is_transient = key in private.non_persistent(module)
            if buffer is not None:
                (self.transient if is_transient else self.buffers)[prefix + key] = buffer
            elif not is_transient:
                self.vacant.append(prefix + key)
        for key, child in children(module).items():
            if child is None:
                self.vacant.append(prefix + key)
                continue
            if type(child) not in self._plain:
                if _is_wrapper(child):
                    self._slots.append((module, key, child))
                    child = _inner(child)
                else:
                    self._plain.add(type(child))
                self._check(child)
            self._walk(child, prefix + key, f"{prefix}{key}.")

    @contextlib.contextmanager
    def unwrapped(self) -> Iterator[nn.Module]:
        """The module as if nothing in it had been wrapped. The wrappers go back in afterwards."""
        try:
            for parent, key, wrapper in self._slots:
                children(parent)[key] = _inner(wrapper)
            yield self.root
        finally:
            for parent, key, wrapper in self._slots:
                children(parent)[key] = wrapper

    def anew(self) -> "Survey":
        return Survey(self._outermost, self._name)

    def tensors(self) -> dict[str, torch.Tensor]:
        """All that an ordinary state dict has."""
        return {**self.parameters, **self.buffers}

    def state_dict(self) -> dict[str, Any]:
        with self.unwrapped() as module:
            return module.state_dict()

    def custom(self) -> list[str]:
        """The paths of the modules that have a say in what the state dict holds."""
        kinds = set(filter(private.saves_otherwise, set(map(type, self.modules.values()))))
        found = self.modules.items()
        return [k for k, each in found if type(each) in kinds or private.is_patched_to_save(each)]

    def evaluating(self) -> list[str]:
        # A frozen TorchScript module has no mode.
        return [key for key, each in self.modules.items() if not getattr(each, "training", True)]

    def set_modes(self, evaluating: Collection[str]) -> None:
        # Not train(): a module may override it to do more, such as merging weights.
        for key, each in self.modules.items():
            if getattr(each, "training", None) == (key in evaluating):
                each.training = key not in evaluating
        for wrapper in (self._outermost, *(slot[2] for slot in self._slots)):
            inner = _inner(wrapper)
            while wrapper is not inner:
                wrapper.training = getattr(inner, "training", False)
                (wrapper,) = wrapper.children()


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state and not isinstance(
        module, torch.jit.ScriptModule
    )
