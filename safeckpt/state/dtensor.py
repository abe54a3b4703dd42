"""DTensors to a shard and its placement, and back."""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from safeckpt.format import shards
from safeckpt.format.memory import DTYPE_CODES
from safeckpt.format.stored import Array
from safeckpt.format.values import Target


def in_use() -> bool:
    """Importing DTensor takes a second, and none can exist until someone has."""
    return "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()


def is_dtensor(value: object) -> bool:
    return in_use() and isinstance(value, sys.modules["torch.distributed.tensor"].DTensor)


def _splits(tensor: Any) -> tuple[tuple[int, int], ...] | None:
    """The placements as cuts made one after another, or None if they are not such cuts."""
    splits: list[tuple[int, int]] = []
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        kind = type(placement).__name__
        if kind == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            return None
        # A strided shard, as FSDP2 makes over tensor parallelism, cuts after the later axes did.
        dimension, pieces, at = placement.dim % tensor.ndim, 1, 0
        while pieces < getattr(placement, "split_factor", 1) and at < len(splits):
            pieces *= tensor.device_mesh.size(splits[at][0]) if splits[at][1] == dimension else 1
            at += 1
        if pieces != getattr(placement, "split_factor", 1):
            return None
        splits.insert(at, (axis, dimension))
    return tuple(splits)


def _box(tensor: Any) -> shards.Box | None:
    mesh, splits = tensor.device_mesh, _splits(tensor)
    coordinate = mesh.get_coordinate()
    if splits is None or coordinate is None:
        return None
    box = shards.box_at(tensor.shape, mesh.shape, splits, coordinate)
    local = tensor._local_tensor
    fits = shards.extent(box) == local.shape or not (all(box) or local.numel())
    return box if fits else None


class Unsharder:
    """Gives the encoder this rank's part of a tensor subclass, or the reason to refuse it."""

    def __init__(self, ranks: Sequence[int] | None) -> None:
        """``ranks`` are the global ranks that save together; None if this process saves alone."""
        self._ranks = ranks and {rank: index for index, rank in enumerate(ranks)}
        self._meshes: dict[int, tuple[Any, list[int]]] = {}

    def __call__(self, tensor: Any) -> tuple[torch.Tensor, shards.Placement | None] | str:
        if not is_dtensor(tensor):
            return "Of tensor subclasses only DTensor is stored: convert it to a plain tensor."
        mesh, splits, box = tensor.device_mesh, _splits(tensor), _box(tensor)
        if splits is None or box is None:
            return (
                f"Its placements {tensor.placements} are not plain shards or replicas on this "
                "rank: redistribute it, or finish the step that makes it partial."
            )
        local = tensor._local_tensor.detach()
        if all(mesh.size(axis) == 1 for axis, _ in splits):
            return local, None
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = mesh, mesh.mesh.flatten().tolist()
        ranks = self._meshes[id(mesh)][1]
        if not self._ranks or any(rank not in self._ranks for rank in ranks):
            return (
                "It is sharded over ranks that are not saving with this one: use a "
                "CheckpointManager whose process_group has them all, or pass full_tensor()."
            )
        mesh_ranks = tuple(self._ranks[rank] for rank in ranks)
        placement = shards.Placement(tuple(tensor.shape), tuple(mesh.shape), mesh_ranks, splits)
        return local.view(shards.extent(box)) if not local.numel() else local, placement


def _distributed(block: torch.Tensor, like: Any) -> torch.Tensor:
    local = like._local_tensor
    block = block.to(local.device).view(local.shape)
    result: torch.Tensor = sys.modules["torch.distributed.tensor"].DTensor.from_local(
        block, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return result


def shard_like(whole: Any, live: Any) -> Any:
    """This rank's part of a whole tensor, if its live counterpart is distributed."""
    if type(whole) is not torch.Tensor or not is_dtensor(live) or whole.shape != live.shape:
        return whole
    box = _box(live)
    if box is None:
        return whole
    return _distributed(whole[tuple(slice(at.start, at.stop) for at in box)].contiguous(), live)


def targets(counterparts: Iterable[tuple[Any, Any]]) -> dict[str, Target]:
    """What to read of each stored array whose live counterpart is distributed."""
    found = {}
    for array, live in counterparts:
        if not isinstance(array, Array) or not is_dtensor(live) or (box := _box(live)) is None:
            continue
        rows = () if live.dtype in DTYPE_CODES else (live.element_size(),)  # stored as bytes
        if array.shape == (*live.shape, *rows):
            found[array.name] = Target(
                box + shards.whole(rows), functools.partial(_distributed, like=live)
            )
    return found
