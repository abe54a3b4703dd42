"""Many tensors at once: copies of the small ones, and signs of a change in the large."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from safeckpt.format.subclasses import inner_tensors
from safeckpt.state.dtensor import is_dtensor
from safeckpt.state.overlaps import span
from safeckpt.torch_private.dtensor import local
from safeckpt.torch_private.tensors import plain_view, version

SMALL_BYTES = 256 << 10
_SAMPLE = 32
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


class Doubt(Exception):
    """Why the state of the last step cannot be had."""


def is_small(tensor: torch.Tensor) -> bool:
    return _is_dense(tensor) and span(tensor) * tensor.element_size() <= SMALL_BYTES


def may_be_numpys(tensor: torch.Tensor) -> bool:
    """Whether torch has never written to it, and its memory is shared with other code."""
    is_shared = _is_dense(tensor) and tensor.is_cpu and not tensor.untyped_storage().resizable()
    return is_shared and versions([tensor]) == [0]


def _is_dense(tensor: torch.Tensor) -> bool:
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not is_odd


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold its values."""
    if type(tensor) in _PLAIN or is_lazy(tensor):
        return [tensor] if _is_dense(tensor) and tensor.data_ptr() else []
    inner = [local(tensor)] if is_dtensor(tensor) else list(inner_tensors(tensor).values())
    return [part for each in inner or [plain_view(tensor)] for part in _parts(each)]


def addresses(tensors: Sequence[torch.Tensor]) -> list[Any]:
    try:
        if _PLAIN.issuperset(map(type, tensors)):
            return list(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:  # one is sparse
        pass
    return [[part.data_ptr() for part in _parts(each)] for each in tensors]


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """With those of the tensors inside: FSDP2 adds to a gradient's shard, past the DTensor."""
    try:
        if _PLAIN.issuperset(map(type, tensors)):
            return list(map(version, tensors))
    except RuntimeError:  # one is from inference mode
        pass
    nested = ([each, *(() if type(each) in _PLAIN else _parts(each))] for each in tensors)
    return [sum(version(each) for each in some if not each.is_inference()) for some in nested]


class _Gathering:
    """Copies runs of values into memory that it has set aside, in one call for each dtype."""

    def __init__(self, runs: Sequence[torch.Tensor]) -> None:
        groups: dict[object, list[int]] = {}
        for at, run in enumerate(runs):
            groups.setdefault((run.device, run.dtype), []).append(at)
        self._calls = []
        self.copies = list(runs)
        for places in groups.values():
            some = [runs[at] for at in places]
            flat = some[0].new_empty(sum(map(len, some)))
            self._calls.append((some, flat))
            for at, copy in zip(places, flat.split(list(map(len, some))), strict=True):
                self.copies[at] = copy

    def take(self) -> None:
        for some, flat in self._calls:
            torch.cat(some, out=flat)


def _run(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Values from all over its memory. The stride is odd, so as not to keep to one column."""
    count = min(most, size := span(tensor))
    stride = (size // max(count, 1) - 1) | 1 if size else 1
    return tensor.detach().as_strided((count,), (stride,), tensor.storage_offset())


class Copies:
    """Of small tensors. Each ``take`` overwrites the last."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._places = self._places_now()
        with torch.inference_mode(False):
            self._gathering = _Gathering([_run(each, span(each)) for each in tensors])
            pairs = zip(tensors, self._gathering.copies, strict=True)
            self.by_id = {id(t): copy.as_strided(t.shape, t.stride()) for t, copy in pairs}

    def _places_now(self) -> list[tuple[int, torch.Size]]:
        return [(each.data_ptr(), each.shape) for each in self._tensors]

    def have_moved(self) -> bool:
        return self._places_now() != self._places

    def take(self) -> None:
        self._gathering.take()


class Watch:
    """Samples tensors at each step. It holds on to their memory only once that has stayed put."""

    def __init__(self) -> None:
        self._addresses: list[Any] | None = None
        self._gathering: _Gathering | None = None

    def note(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> "Signs":
        now, gathering = addresses(tensors), self._gathering
        if gathering is None or now != self._addresses:
            with torch.inference_mode(False):
                gathering = _Gathering([run for _, run in _samples(tensors)])
        self._gathering, self._addresses = gathering if now == self._addresses else None, now
        gathering.take()
        return Signs(names, tensors, now, versions(tensors), gathering.copies)


class Signs(NamedTuple):
    """The address, the version and a sample of each tensor, as they were."""

    names: Sequence[str]
    tensors: Sequence[torch.Tensor]
    addresses: list[Any]
    versions: list[int]
    samples: list[torch.Tensor]

    def changed(self, *, quick: bool = False) -> list[int]:
        """The places of those that have. Being ``quick``, it reads nothing from a device."""
        then = zip(self.addresses, self.versions, strict=True)
        now = zip(addresses(self.tensors), versions(self.tensors), strict=True)
        changed = [at for at, (a, b) in enumerate(zip(then, now, strict=True)) if a != b]
        if quick or len(runs := _samples(self.tensors)) != len(self.samples):
            return changed
        pairs = zip(runs, self.samples, strict=True)
        return changed + [at for (at, run), sample in pairs if _bytes(run) != _bytes(sample)]

    def check(self, *, quick: bool = False) -> None:
        if changed := self.changed(quick=quick):
            raise Doubt(f"{self.names[changed[0]]} has changed since the last step()")


def _samples(tensors: Sequence[torch.Tensor]) -> list[tuple[int, torch.Tensor]]:
    return [(at, _run(part, _SAMPLE)) for at, each in enumerate(tensors) for part in _parts(each)]


def _bytes(run: torch.Tensor) -> Any:
    """Value by value from a device, where a strided copy would need memory."""
    if not (run.is_cpu or run.is_contiguous()):
        run = torch.stack([each.cpu() for each in run])
    return run.cpu().contiguous().view(torch.uint8).tolist()
