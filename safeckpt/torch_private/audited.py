"""What only the audit looks at."""

from typing import Any

import torch
from torch import nn

from safeckpt.torch_private import modules
from safeckpt.torch_private.probe import require
from safeckpt.torch_private.stateful import LAST_RATES

#: A scheduler that is rebuilt at the right epoch differs in these keys of its state.
SCHEDULER_BOOKKEEPING = ("_step_count", LAST_RATES)


def dataset_of(iterator: Any) -> Any:
    """What an iterator of torch's loader reads. It does not know the loader."""
    require("The audit", "tell which loader a batch came from", iterator, "_dataset")
    return iterator._dataset


def persistent_buffers(module: nn.Module) -> list[torch.Tensor]:
    """Not by ``state_dict()``, which may gather from other ranks."""
    require("The audit", "tell which buffers are saved", module, "_non_persistent_buffers_set")
    return [
        buffer
        for each in module.modules()
        for name, buffer in modules.buffers(each).items()
        if buffer is not None and name not in each._non_persistent_buffers_set
    ]
