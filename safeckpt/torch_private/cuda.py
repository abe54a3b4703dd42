"""Which GPUs this process has started."""

import gc

import torch

from safeckpt.torch_private.probe import missing


def has_context(index: int) -> bool:
    """Asking starts none. The public way is to look for a tensor: not all allocators count."""
    if missing(torch, "_C._cuda_hasPrimaryContext"):
        tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        return any(each.is_cuda and each.device.index == index for each in tensors)
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined, unused-ignore]
