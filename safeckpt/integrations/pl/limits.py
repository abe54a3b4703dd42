"""What cannot be resumed exactly, named before training starts."""

from importlib import import_module
from types import ModuleType
from typing import Any

from packaging.specifiers import SpecifierSet

from safeckpt.errors import UnsupportedTypeError, warn

#: The same as in the extras.
VERSIONS = ">=2.6,<2.7"
INSTALL = f"Upgrade safeckpt, or install a Lightning that it knows: {VERSIONS}"

_REFUSED = {"DeepSpeedStrategy": "DeepSpeed", "FSDPStrategy": "FSDP1", "XLAAccelerator": "XLA"}


def is_a(value: object, name: str) -> bool:
    """By the name of a base, which is the same in both packages."""
    return any(each.__name__ == name for each in type(value).__mro__)


def package_of(trainer: Any) -> ModuleType:
    return import_module(type(trainer.fit_loop).__module__.partition(".loops")[0])


def check(trainer: Any) -> None:
    for kind, name in _REFUSED.items():
        if is_a(trainer.strategy, kind) or is_a(trainer.strategy.accelerator, kind):
            raise UnsupportedTypeError(
                f"SafeCheckpoint cannot store the state of training with {name}. Use DDP, or FSDP2 "
                "through ModelParallelStrategy, or Lightning's own ModelCheckpoint."
            )
    if not SpecifierSet(VERSIONS).contains(version := package_of(trainer).__version__, True):
        warn(
            f"safeckpt was not tested with Lightning {version}, so a resume may not be exact. "
            + INSTALL
        )
    if any(is_a(each, "StochasticWeightAveraging") for each in trainer.callbacks):
        warn(
            "StochasticWeightAveraging replaces the scheduler and sets the model aside, so a "
            "resume in its epochs is not exact. Use WeightAveraging."
        )
