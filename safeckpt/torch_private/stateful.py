"""What schedulers and torchdata's loader keep to themselves."""

from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from safeckpt.torch_private.probe import require

#: Attributes of a scheduler, and so keys of its state dict.
NESTED, LAST_RATES = "_schedulers", "_last_lr"


def require_scheduler(subject: str, scheduler: Any) -> None:
    if isinstance(scheduler, SequentialLR | ChainedScheduler):
        require(subject, "find the schedulers inside another", scheduler, NESTED)
    for inner in getattr(scheduler, NESTED, ()):
        require_scheduler(subject, inner)
    try:
        LRScheduler.get_last_lr(scheduler)
    except AttributeError:  # a scheduler of the user's that keeps no such rates
        return
    require(subject, "give each parameter group its last rate", scheduler, LAST_RATES)


def has_started(subject: str, loader: Any) -> bool:
    """Whether torchdata's loader has begun a pass."""
    require(subject, "tell whether a pass has begun", loader, "_iterator", library="torchdata")
    return loader._iterator is not None
