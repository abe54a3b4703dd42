"""Exact, atomic, verified checkpoints for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

from safeckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    ConflictError,
    CorruptCheckpointError,
    CorruptCheckpointWarning,
    DataChangedWarning,
    FormatVersionError,
    MismatchError,
    NonFiniteError,
    Preempted,
    ResumeWarning,
    UnsupportedTypeError,
)
from safeckpt.version import __version__ as __version__

if TYPE_CHECKING:
    from safeckpt.callbacks import Callback
    from safeckpt.checkpoint import Checkpoint, checkpoints, open_checkpoint
    from safeckpt.data.loader import DataLoader
    from safeckpt.files import average, load, load_weights, save
    from safeckpt.format.classes import register_type
    from safeckpt.manager import CheckpointManager

__all__ = [
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointWarning",
    "ConflictError",
    "CorruptCheckpointError",
    "CorruptCheckpointWarning",
    "DataChangedWarning",
    "DataLoader",
    "FormatVersionError",
    "MismatchError",
    "NonFiniteError",
    "Preempted",
    "ResumeWarning",
    "UnsupportedTypeError",
    "average",
    "checkpoints",
    "load",
    "load_weights",
    "open_checkpoint",
    "register_type",
    "save",
]

# Imported on first use, so that listing and verifying do not wait for torch.
_HOMES = {
    "Callback": "callbacks",
    "Checkpoint": "checkpoint",
    "CheckpointManager": "manager",
    "DataLoader": "data.loader",
    "average": "files",
    "checkpoints": "checkpoint",
    "load": "files",
    "load_weights": "files",
    "open_checkpoint": "checkpoint",
    "register_type": "format.classes",
    "save": "files",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'safeckpt' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"safeckpt.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
