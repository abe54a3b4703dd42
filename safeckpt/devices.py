"""The accelerators that this process uses. Nothing here starts another: that costs its memory."""

import contextlib
import logging
import weakref
from typing import Any

import torch

from safeckpt.rng import started_accelerators
from safeckpt.torch_private.cuda import has_context

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable

_log = logging.getLogger("safeckpt")


def in_use() -> list[torch.device]:
    return [
        torch.device(kind, index)
        for kind, module in started_accelerators().items()
        for index in range(module.device_count())
        if _is_started(kind, module, index)
    ]


def _is_started(kind: str, module: Any, index: int) -> bool:
    if kind == "cuda":
        return has_context(index)
    return kind == "mps" or bool(module.memory_reserved(index))


def wait_for_kernels() -> None:
    """On every stream. Until then, a tensor may still change between two reads of it."""
    for device in in_use():
        with current(device):
            torch.accelerator.synchronize(device)


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Calls that name no device start the current one, which is the first on any new thread."""
    module = torch.get_device_module(device)
    return module.device(device) if has_streams(device) else contextlib.nullcontext()


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def pin(memory: torch.Tensor, device: torch.device) -> None:
    """In place, for as long as it lives: torch's own pinning rounds up to a power of two."""
    if device.type != "cuda":
        return
    runtime, address = torch.cuda.cudart(), memory.data_ptr()
    try:
        with current(device):
            torch.cuda.check_error(runtime.cudaHostRegister(address, memory.nbytes, _FOR_EVERY_GPU))
    except RuntimeError as error:
        with contextlib.suppress(RuntimeError):  # else the script's next kernel would raise it
            torch.zeros(1, device=device).add_(1)
        text = "Could not pin %d MiB (%s), so background saves stall training for longer."
        _log.warning(text, memory.nbytes >> 20, error)
        return

    def unpin() -> None:
        with current(device):
            runtime.cudaHostUnregister(address)

    weakref.finalize(memory, unpin).atexit = False
