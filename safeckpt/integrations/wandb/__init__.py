"""One Weights & Biases run for each root, with its checkpoints. See docs/trackers.md."""

try:
    import wandb  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "wandb":
        raise
    raise ModuleNotFoundError(
        "safeckpt.integrations.wandb needs wandb: pip install 'safeckpt[wandb]'", name="wandb"
    ) from None

from safeckpt.integrations.wandb.callback import WandbCallback
from safeckpt.integrations.wandb.runs import init

__all__ = ["WandbCallback", "init"]
