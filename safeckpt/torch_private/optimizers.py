"""Whether an optimizer has a say in its state dict."""

from types import MethodType

from torch.optim import Optimizer


def saves_otherwise(optimizer: Optimizer) -> bool:
    """Where its hooks cannot be seen, it may."""
    is_stock = optimizer.state_dict == MethodType(Optimizer.state_dict, optimizer)
    return not is_stock or bool(getattr(optimizer, "_optimizer_state_dict_post_hooks", True))
