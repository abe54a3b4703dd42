"""DTensors to a shard and its placement, and back."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from safeckpt.errors import MismatchError, UnsupportedTypeError
from safeckpt.format import shards
from safeckpt.format.encode import OwnShard
from safeckpt.format.memory import DTYPE_CODES
from safeckpt.format.stored import Array, Block
from safeckpt.format.values import Target
from safeckpt.torch_private import dtensor as private


def in_use() -> bool:
    """Importing DTensor takes a second, and none can exist until someone has."""
    return "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _is_plain(tensor: object) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def has_subclass_shards(values: Iterable[Any]) -> bool:
    return in_use() and any(is_dtensor(v) and not _is_plain(private.local(v)) for v in values)


def require_placements(owner: str, named: Mapping[str, Any]) -> None:
    for key, tensor in named.items() if in_use() else ():
        for placement in tensor.placements if is_dtensor(tensor) else ():
            private.split_factor(f"{owner}.{key}", placement)


def _splits(tensor: Any) -> tuple[tuple[int, int], ...] | None:
    """The placements as cuts made one after another, or None if they are not such cuts."""
    splits: list[tuple[int, int]] = []
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if type(placement).__name__ == "Replicate":
            continue
        if (factor := private.split_factor("A DTensor", placement)) is None:
            return None
        # A strided shard, as FSDP2 makes over tensor parallelism, cuts after the later axes did.
        dimension, pieces, at = placement.dim % tensor.ndim, 1, 0
        while pieces < factor and at < len(splits):
            pieces *= tensor.device_mesh.size(splits[at][0]) if splits[at][1] == dimension else 1
            at += 1
        if pieces != factor:
            return None
        splits.insert(at, (axis, dimension))
    return tuple(splits)


def _held(tensor: Any) -> tuple[tuple[tuple[int, int], ...], shards.Box] | None:
    """The cuts and this rank's block, or None if the local tensor is not such a block."""
    mesh, splits = tensor.device_mesh, _splits(tensor)
    coordinate = mesh.get_coordinate()
    if splits is None or coordinate is None:
        return None
    box = shards.box_at(tensor.shape, mesh.shape, splits, coordinate)
    local = private.local(tensor)
    fits = shards.extent(box) == local.shape or not (all(box) or local.numel())
    return (splits, box) if fits else None


def _box(live: Any) -> shards.Box:
    if (held := _held(live)) is None:
        raise UnsupportedTypeError(
            f"A DTensor of shape {tuple(live.shape)} with the placements {live.placements} cannot "
            "be restored: they are not plain shards or replicas on this rank. Redistribute it "
            "first. Nothing was changed."
        )
    return held[1]


def local_block(tensor: Any) -> tuple[torch.Tensor, shards.Box] | None:
    """This rank's shard and where it lies, if the placements are plain shards or replicas."""
    held = _held(tensor)
    return held and (private.local(tensor), held[1])


def gathered(mine: Any, tensors: Iterable[Any]) -> list[Any]:
    """The values of the ranks in these tensors' meshes, all of which must call this."""
    values = [mine]
    for mesh in dict.fromkeys(tensor.device_mesh for tensor in tensors if is_dtensor(tensor)):
        for axis in range(mesh.ndim):
            found: list[Any] = [None] * mesh.size(axis)
            torch.distributed.all_gather_object(found, values, mesh.get_group(axis))
            values = list({repr(each): each for some in found for each in some}.values())
    return values


class Unsharder:
    """Gives the encoder this rank's part of a DTensor, or the reason to refuse it."""

    def __init__(self, ranks: Sequence[int] | None) -> None:
        """``ranks`` are the global ranks that save together; None if this process saves alone."""
        self._ranks = {rank: index for index, rank in enumerate(ranks or ())}
        #: Whether each rank keeps its shards of plain tensors to itself too.
        self.keeps_all = False
        self._meshes: dict[int, tuple[Any, tuple[int, ...] | None]] = {}

    def __call__(
        self, tensor: Any
    ) -> tuple[torch.Tensor, shards.Placement | None] | OwnShard | str:
        mesh, local, held = tensor.device_mesh, private.local(tensor), _held(tensor)
        if not _is_plain(local) and hasattr(local, "wait"):  # a collective that is under way
            local = local.wait()
        if held is None:
            return (
                f"Its placements {tensor.placements} are not plain shards or replicas on this "
                "rank: redistribute it, or finish the step that makes it partial."
            )
        (splits, box), mesh_shape = held, tuple(mesh.shape)
        is_whole = all(mesh_shape[axis] == 1 for axis, _ in splits)
        if (members := () if is_whole else self._members(mesh)) is None:
            return (
                "It is sharded over ranks that are not saving with this one: use a "
                "CheckpointManager whose process_group has them all, or pass full_tensor()."
            )
        if not _is_plain(local) or (self.keeps_all and not is_whole):
            return OwnShard(local, tuple(tensor.shape), box)
        local = local.detach()
        if is_whole:
            return local, None
        placement = shards.Placement(tuple(tensor.shape), mesh_shape, members, splits)
        return local.view(shards.extent(box)) if not local.numel() else local, placement

    def _members(self, mesh: Any) -> tuple[int, ...] | None:
        """Worked out once for each mesh, which may have thousands of ranks."""
        if id(mesh) not in self._meshes:
            found = tuple(self._ranks.get(rank, -1) for rank in mesh.mesh.flatten().tolist())
            self._meshes[id(mesh)] = mesh, None if -1 in found else found
        return self._meshes[id(mesh)][1]


def shard_like(whole: Any, live: Any) -> Any:
    """This rank's part of a whole tensor, if its live counterpart is distributed."""
    if not is_dtensor(live) or type(whole) not in (torch.Tensor, torch.nn.Parameter):
        return whole
    if whole.shape != live.shape:
        return whole
    part = whole.detach()[tuple(slice(at.start, at.stop) for at in _box(live))]
    return private.with_shard(part.contiguous(), live)


def targets(counterparts: Iterable[tuple[Any, Any]]) -> dict[str, Target]:
    """What to read of each stored array whose live counterpart is distributed."""
    found = {}
    for array, live in counterparts:
        if isinstance(array, Block) and is_dtensor(live) and array.shape == live.shape:
            if array.box != _box(live):
                raise MismatchError(
                    f"A tensor subclass of shape {array.shape} was saved in other shards than "
                    "this rank has, and cannot be cut anew. Restore it with as many ranks, sharded "
                    "as they were, or name the object that holds it in skip=[...]. Nothing was "
                    "changed."
                )
            found[array.name] = Target((), functools.partial(private.with_shard, like=live))
        if not isinstance(array, Array) or not is_dtensor(live):
            continue
        rows = () if live.dtype in DTYPE_CODES else (live.element_size(),)  # stored as bytes
        if array.shape == (*live.shape, *rows):
            box = _box(live) + shards.whole(rows)
            found[array.name] = Target(box, functools.partial(private.with_shard, like=live))
    return found
