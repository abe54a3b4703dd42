"""The copy of the state that a background save writes from. Its memory is reused."""

import contextlib
import mmap
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from safeckpt.format.encode import TensorPayload
from safeckpt.torch_private.tensors import copy_all

_ALIGNMENT = 64
_SLACK = 1 << 20  # so that a little more state next time needs no new memory
_MADV_WIPEONFORK = 18


class Buffers:
    def __init__(self) -> None:
        self._arena = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._is_pinned = False
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[torch.Tensor] = []
        self._streams: dict[torch.device, Any] = {}

    def copy(self, payloads: Sequence[TensorPayload]) -> None:
        """Point the payloads at copies of their tensors, complete when this returns."""
        sources = [payload.tensor for payload in payloads]
        by_device: dict[torch.device, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        with torch.inference_mode(False), torch.no_grad():
            views = self._fit(sources)
            for source, view in zip(sources, views, strict=True):
                pair = by_device.setdefault(source.device, ([], []))
                pair[0].append(view)
                pair[1].append(source)
            gpus = [device for device in by_device if device.type == "cuda"]
            for device in gpus:
                self._start_copy(device, *by_device.pop(device))
            for targets, tensors in by_device.values():
                copy_all(targets, tensors)
            for device in gpus:
                self._streams[device].synchronize()
        for payload, view in zip(payloads, views, strict=True):
            payload.tensor = view

    def _start_copy(
        self, device: torch.device, targets: list[torch.Tensor], tensors: list[torch.Tensor]
    ) -> None:
        self._pin()
        torch.cuda.synchronize(device)  # kernels in flight, on any stream, come first
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        with torch.cuda.stream(self._streams[device]):
            for target, tensor in zip(targets, tensors, strict=True):
                target.copy_(tensor, non_blocking=True)

    def _pin(self) -> None:
        """In place: torch's pinned allocator would round the size up to a power of two."""
        if not self._is_pinned:
            runtime, address = torch.cuda.cudart(), self._arena.data_ptr()
            torch.cuda.check_error(runtime.cudaHostRegister(address, self._arena.numel(), 0))
            weakref.finalize(self._arena, runtime.cudaHostUnregister, address).atexit = False
            self._is_pinned = True

    def _fit(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        layout = [(tensor.dtype, tensor.shape) for tensor in tensors]
        if layout != self._layout:
            sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
            total = sum(size + -size % _ALIGNMENT for size in sizes)
            self._layout, self._views = [], []
            if total > self._arena.numel():
                self._arena = self._arena.new_empty(0)  # free the old before taking the new
                self._arena, self._is_pinned = _allocate(total + _SLACK), False
            offset = 0
            for (dtype, shape), size in zip(layout, sizes, strict=True):
                self._views.append(self._arena[offset : offset + size].view(dtype).view(shape))
                offset += size + -size % _ALIGNMENT
            self._layout = layout
        return self._views


def _allocate(size: int) -> torch.Tensor:
    if sys.platform != "linux":
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Loader workers must not share these pages, or the next copy would fault in new ones.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            region.madvise(advice)
    return torch.frombuffer(region, dtype=torch.uint8)
