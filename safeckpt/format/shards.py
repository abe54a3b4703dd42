"""Where the pieces of a sharded array lie. A few numbers say it, so no rank lists the others'."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from safeckpt.format.manifest import Mesh, Sharded

#: A block of an array: a range of indices in each dimension.
Box: TypeAlias = tuple[range, ...]
Splits: TypeAlias = Sequence[tuple[int, int]]


class Placement(NamedTuple):
    """How an array is laid over the ranks."""

    shape: tuple[int, ...]  # of the whole array
    mesh_shape: tuple[int, ...]
    mesh_ranks: tuple[int, ...]  # row-major
    splits: tuple[tuple[int, int], ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def extent(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def overlap(a: Box, b: Box) -> Box:
    pairs = zip(a, b, strict=True)
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in pairs)


def coordinate(index: int, mesh_shape: Sequence[int]) -> tuple[int, ...]:
    """Where the rank at a row-major index lies in a mesh."""
    return tuple(index // math.prod(mesh_shape[at + 1 :]) % n for at, n in enumerate(mesh_shape))


def box_at(
    shape: Sequence[int], mesh_shape: Sequence[int], splits: Splits, coordinate: Sequence[int]
) -> Box:
    """The block that a mesh coordinate holds. Each split cuts as ``torch.chunk`` does."""
    box = list(whole(shape))
    for axis, dimension in splits:
        width = -(-len(box[dimension]) // mesh_shape[axis])
        box[dimension] = box[dimension][coordinate[axis] * width :][:width]
    return tuple(box)


def replica_at(mesh_shape: Sequence[int], splits: Splits, replica: int) -> dict[int, int]:
    """The coordinate, along the axes that do not split, of the ranks that write."""
    coordinate = {}
    for axis in sorted(set(range(len(mesh_shape))) - {axis for axis, _ in splits}):
        replica, coordinate[axis] = divmod(replica, mesh_shape[axis])
    return coordinate


def pieces(array: Sharded, mesh: Mesh, wanted: Box) -> Iterator[tuple[int, Box]]:
    """The rank and block of each written piece that overlaps ``wanted``, without trying all."""
    strides = [math.prod(mesh.shape[axis + 1 :]) for axis in range(len(mesh.shape))]
    writers = replica_at(mesh.shape, array.splits, array.replica)
    found = [(sum(strides[axis] * at for axis, at in writers.items()), whole(array.shape))]
    if not all(wanted):
        return
    for axis, dimension in array.splits:
        parents, found = found, []
        for index, box in parents:
            span, want = box[dimension], wanted[dimension]
            width = -(-len(span) // mesh.shape[axis])
            first = max(want.start - span.start, 0) // width
            last = (min(want.stop, span.stop) - 1 - span.start) // width
            for at in range(first, last + 1):
                piece = (*box[:dimension], span[at * width :][:width], *box[dimension + 1 :])
                found.append((index + strides[axis] * at, piece))
    for index, box in found:
        yield mesh.ranks[index], box
