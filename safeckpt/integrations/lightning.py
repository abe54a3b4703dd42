"""Exact resumes and safe files for the ``Trainer`` of ``lightning.pytorch``."""

try:
    from lightning.pytorch import Callback
    from lightning.pytorch.plugins import CheckpointIO
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("lightning"):
        raise
    raise ModuleNotFoundError(
        "safeckpt.integrations.lightning needs Lightning: pip install 'safeckpt[lightning]'",
        name="lightning",
    ) from None

from safeckpt.integrations.pl import callback, plugin, replicas
from safeckpt.integrations.pl.inference import load_from_checkpoint

__all__ = ["ReplicaCheck", "SafeCheckpoint", "SafeCheckpointIO", "load_from_checkpoint"]


class SafeCheckpoint(callback.SafeCheckpoint, Callback):
    """``Trainer(callbacks=[SafeCheckpoint(root)])`` saves there, and ``fit`` resumes exactly.

    It takes the options of ``CheckpointManager`` and of its ``restore``.
    """


class SafeCheckpointIO(plugin.SafeCheckpointIO, CheckpointIO):
    """Pass it as ``Trainer(plugins=[SafeCheckpointIO()])``. It also reads old ``.ckpt`` files."""


class ReplicaCheck(replicas.ReplicaCheck, Callback):
    """Under DDP, fails a save of a file on every rank if a parameter differs between the ranks."""
