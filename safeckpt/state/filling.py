"""Restoring without a copy of the state: verify the arrays, and later read them into live memory.

Meanwhile the live tensor stands for its array, so that checking and loading go their usual way.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import psutil
import torch
from torch.nn.parameter import is_lazy

from safeckpt.errors import CheckpointError, CorruptCheckpointError
from safeckpt.format import memory, shards
from safeckpt.format.fetch import fetch, verify
from safeckpt.format.stored import Array, View
from safeckpt.format.tree import tensor_nodes
from safeckpt.state import dtensor
from safeckpt.state.base import distinct
from safeckpt.state.modules.fit import place
from safeckpt.state.overlaps import clusters

#: Smaller arrays are held, and so is a smaller state unless the limit forbids it.
_LEAST_BYTES, _LEAST_STATE = 16 << 10, 64 << 20
_MOST_PIECE = 32 << 20


class _Home(NamedTuple):
    tensor: torch.Tensor  # as the live object has it
    local: torch.Tensor
    box: shards.Box


def limit_for(view: View, given: int | None, *, prefers_none: bool) -> int | None:
    """None if the state is to be held. With ``prefers_none``, a second read is the quicker way."""
    stored = view.stored
    own = sum(file.record.data_size for file in stored.shared.files)
    own += (stored.summary.size - own) // max(int(os.environ.get("WORLD_SIZE", 1)), 1)
    if given is not None:
        return given if stored.summary.size > given else None
    if stored.summary.size < _LEAST_STATE:
        return None
    room = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return _MOST_PIECE if prefers_none or own > room // 2 else None


class Filling:
    """Making one verifies the arrays that it will fill in."""

    def __init__(
        self,
        view: View,
        found: Iterable[tuple[Any, Any, bool]],
        trees: Any,
        limit: int | None,
        progress: bool | None,
        tensors: Iterable[torch.Tensor],
    ) -> None:
        """``found`` is as ``Adapter.homes`` gives it, and ``trees`` are all that will be read.

        Of the live ``tensors``, those that share a part of their memory are not filled.
        With no ``limit`` it reads once, and takes only the shards that would be staged on a device.
        """
        # Well under the limit, since the allocator keeps a few pieces that have been freed.
        self._view, self._piece = view, min(max((limit or 0) // 8, 1 << 20), _MOST_PIECE)
        self._progress = progress
        nodes, ahead = tensor_nodes(trees), {name for name, _ in view.stored.read_ahead}
        homes: dict[str, list[_Home | None]] = {}
        for array, live, is_home in found:
            is_wanted = limit or (dtensor.is_dtensor(live) and not live.is_cpu)
            if is_wanted and isinstance(array, Array) and not (limit and array.name in ahead):
                home = _home(array, live, is_home, nodes[array.name][0])
                homes.setdefault(array.name, []).append(home)
        # An array that is used in any other way, or tied otherwise than its tensors, is held.
        places = {
            name: {place(h.local) if h else None for h in each} for name, each in homes.items()
        }
        shared = ({*map(place, each.values())} for each in clusters(enumerate(tensors)))
        overlapping = {at for each in shared if len(each) > 1 for at in each}
        users = Counter(at for each in places.values() for at in each)
        self._homes = {
            name: home
            for name, (home, *others) in homes.items()
            if home and len(others) + 1 == len(nodes[name]) and len(places[name]) == 1
            if users[place(home.local)] == 1 and place(home.local) not in overlapping
        }
        boxes = {name: home.box for name, home in self._homes.items()}
        self._held = {} if limit else fetch(view, boxes, boxes, progress)
        verify(view, boxes if limit else {}, progress)

    @property
    def stand_ins(self) -> dict[str, torch.Tensor]:
        return {name: home.tensor for name, home in self._homes.items()}

    def fill(self) -> None:
        """If this raises, the tensors hold a mix of two states."""
        homes, self._homes = self._homes, {}
        while self._held:
            name, value = self._held.popitem()
            homes.pop(name).local.copy_(value)
        direct = {k: h for k, h in homes.items() if h.local.is_cpu and h.local.is_contiguous()}
        try:
            boxes, into = ({k: h[at] for k, h in direct.items()} for at in (2, 1))
            fetch(self._view, direct, boxes, self._progress, into)  # type: ignore[arg-type]
            torch.autograd.graph.increment_version([home.local for home in direct.values()])
            pieces = (p for k, h in homes.items() if k not in direct for p in self._pieces(k, h))
            for batch in self._batches(pieces):
                read = fetch(self._view, batch, {k: h.box for k, h in batch.items()}, False)
                for name, home in batch.items():
                    home.local.copy_(read.pop(name))
        except (CheckpointError, OSError) as error:
            kind = CorruptCheckpointError if isinstance(error, CheckpointError) else OSError
            raise kind(
                f"{self._view.stored.location} was verified, and then changed, expired or failed "
                f"while it was read in: {error} Some tensors hold its values and others do not, so "
                "load again before you go on."
            ) from error

    def _pieces(self, name: str, home: _Home) -> Iterator[tuple[str, _Home]]:
        rows = max(self._piece * len(home.local) // home.local.nbytes, 1)
        for start in range(0, len(home.local), rows):
            box = (home.box[0][start : start + rows], *home.box[1:])
            yield name, home._replace(local=home.local[start : start + rows], box=box)

    def _batches(self, pieces: Iterable[tuple[str, _Home]]) -> Iterator[dict[str, _Home]]:
        batch: dict[str, _Home] = {}
        size = 0
        for name, piece in pieces:
            if batch and (name in batch or size + piece.local.nbytes > self._piece):
                yield batch
                batch, size = {}, 0
            batch[name], size = piece, size + piece.local.nbytes
        yield batch


def _home(array: Array, live: Any, is_home: bool, node: dict[str, Any]) -> _Home | None:
    dtype, order = memory.DTYPES[array.dtype], node.get("order")
    is_sharded = dtensor.is_dtensor(live)
    if is_lazy(live):
        return None
    if array.shape != live.shape or math.prod(array.shape) * dtype.itemsize < _LEAST_BYTES:
        return None
    if node.keys() - {"data", "device", "order"} or live.is_meta or live.is_inference():
        return None
    if not is_home:  # it is new, and on the CPU the memory that it is read into stays live
        if live.is_cpu or dtype != live.dtype or (order and is_sharded):
            return None
        if is_sharded:
            live = torch.empty_like(live)
        else:
            axes = order or list(range(live.ndim))
            live = torch.empty_permuted(array.shape, axes, dtype=dtype, device=live.device)
    block = dtensor.local_block(live) if is_sharded else (live, shards.whole(array.shape))
    if block is None or live.dtype != dtype or not place(local := block[0].detach()):
        return None
    is_odd = distinct(local) or local.is_conj() or local.is_neg() or local.is_quantized
    return None if is_odd else _Home(live.detach(), local, block[1])
