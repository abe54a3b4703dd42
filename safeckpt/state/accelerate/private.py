"""Every use of Accelerate's private members, and the set-ups in which they can be trusted."""

import re
import sys
from typing import Any, NamedTuple

from safeckpt.errors import UnsupportedTypeError, warn

#: The first release that is known, and the first that is not. The extra has the same bounds.
KNOWN = (1, 10), (1, 17)
_LISTS = "_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects"
_BACKENDS = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA", "FSDP": "FSDP1"}


class Held(NamedTuple):
    """What an accelerator has prepared, and what was given to ``register_for_checkpointing``."""

    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    loaders: list[Any]
    objects: list[Any]


def check(accelerator: Any) -> None:
    """Refuse what cannot resume exactly, and warn of what may not."""
    backend = _BACKENDS.get(accelerator.distributed_type.name)
    if backend and not getattr(accelerator, "is_fsdp2", False):
        raise UnsupportedTypeError(
            f"This Accelerator uses {backend}, which keeps training state where safeckpt cannot "
            "save it. Use DDP or FSDP2 (fsdp_version=2), or Accelerate's own save_state()."
        )
    held(accelerator)
    if not KNOWN[0] <= tuple(map(int, re.findall(r"\d+", _version())[:2])) < KNOWN[1]:
        warn(
            f"This release of safeckpt does not know the internals of accelerate {_version()}, so "
            f"a resume may not be exact. Check it with `safeckpt audit`, or {_remedy()}"
        )


def held(accelerator: Any) -> Held:
    return Held(*(_member(accelerator, name) for name in _LISTS))


def drops_last(loader: Any) -> bool:
    return bool(_member(loader, "_drop_last"))


def mark_prepared(loader: Any) -> None:
    """``Accelerator.prepare`` then hands it back as it is."""
    loader._is_accelerate_prepared = True


def set_step_was_skipped(optimizer: Any, value: bool) -> None:
    _member(optimizer, "_is_overflow")
    optimizer._is_overflow = value


def _member(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise UnsupportedTypeError(
            f"accelerate {_version()} has no {type(owner).__name__}.{name}, which an exact resume "
            f"needs. Upgrade safeckpt, or {_remedy()}"
        )
    return getattr(owner, name)


def _version() -> str:
    return str(sys.modules["accelerate"].__version__)


def _remedy() -> str:
    first, beyond = (".".join(map(str, each)) for each in KNOWN)
    return f"install 'accelerate>={first},<{beyond}'."
