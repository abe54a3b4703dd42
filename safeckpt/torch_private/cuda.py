"""Which GPUs this process has started."""

import torch

from safeckpt.torch_private.probe import missing


def has_context(index: int) -> bool:
    """Asking starts none. The public way sees only the memory of torch's own allocator."""
    if missing(torch, "_C._cuda_hasPrimaryContext"):
        return torch.cuda.memory_reserved(index) > 0
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined, unused-ignore]
