"""The copy of the state that a background save writes from. Its memory is reused."""

import contextlib
import mmap
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from safeckpt import devices
from safeckpt.format.encode import TensorPayload
from safeckpt.torch_private.tensors import copy_all

_ALIGNMENT = 64
_SLACK = 1 << 20  # so that a little more state next time needs no new memory
_MADV_WIPEONFORK = 18


class LateCopy(NamedTuple):
    """Copies that are under way on a side stream of one device."""

    device: torch.device
    end: Any  # an event
    sources: list[torch.Tensor]  # so that their memory goes to nothing else meanwhile

    def wait(self) -> None:
        with devices.current(self.device):
            self.end.synchronize()

    def hold_back_stream(self) -> None:
        """What this thread queues from now on runs after the copies. The host does not wait."""
        with devices.current(self.device):
            torch.get_device_module(self.device).current_stream().wait_event(self.end)


class Buffers:
    def __init__(self) -> None:
        self._arena = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pinning_was_tried = False
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[torch.Tensor] = []
        self._streams: dict[torch.device, Any] = {}

    def copy(
        self, payloads: Sequence[TensorPayload], late: Collection[TensorPayload] = ()
    ) -> list[LateCopy]:
        """Point the payloads at copies of their tensors. No kernel may be writing to them.

        All but the ``late`` ones, which are on devices with streams, are complete on return.
        """
        groups: dict[tuple[bool, torch.device], tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        late_names, started = {payload.name for payload in late}, []
        with torch.inference_mode(False), torch.no_grad():
            views = self._fit([payload.tensor for payload in payloads])
            for payload, view in zip(payloads, views, strict=True):
                key = payload.name in late_names, payload.tensor.device
                targets, sources = groups.setdefault(key, ([], []))
                targets.append(view)
                sources.append(payload.tensor)
            for (is_late, device), pair in sorted(groups.items(), key=lambda item: item[0][0]):
                if devices.has_streams(device):
                    started.append((is_late, self._start(device, *pair)))
            for (_, device), pair in groups.items():
                if not devices.has_streams(device):
                    copy_all(*pair)
        for is_late, copy in started:
            if not is_late:
                copy.wait()
        for payload, view in zip(payloads, views, strict=True):
            payload.tensor = view
            payload.forget_digests()  # those in the manifest must be of the bytes that are written
        return [copy for is_late, copy in started if is_late]

    def _start(
        self, device: torch.device, targets: list[torch.Tensor], sources: list[torch.Tensor]
    ) -> LateCopy:
        module = torch.get_device_module(device)
        with devices.current(device):
            if not self._pinning_was_tried:
                self._pinning_was_tried = True
                devices.pin(self._arena, device)
            if device not in self._streams:
                self._streams[device] = module.Stream(device)
            with module.stream(self._streams[device]):
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
            end = self._streams[device].record_event()
        return LateCopy(device, end, [source.detach() for source in sources])

    def _fit(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        layout = [(tensor.dtype, tensor.shape) for tensor in tensors]
        if layout != self._layout:
            sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
            total = sum(size + -size % _ALIGNMENT for size in sizes)
            self._layout, self._views = [], []
            if total >= self._arena.numel():
                self._arena = self._arena.new_empty(0)  # free the old before taking the new
                self._arena, self._pinning_was_tried = _allocate(total + _SLACK), False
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
