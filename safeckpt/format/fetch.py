"""Stored arrays into CPU tensors: whole, or just the block that this rank holds."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import torch

from safeckpt.format import memory, shards
from safeckpt.format.collector import collector_paused
from safeckpt.format.manifest import ITEM_SIZES, Chunk
from safeckpt.format.reader import Read, check_files, read_all
from safeckpt.format.stored import Piece, View
from safeckpt.format.tree import references
from safeckpt.progress import progress_bar

_STAGE_BYTES = 16 << 20


def fetch(
    view: View,
    names: Iterable[str],
    boxes: Mapping[str, shards.Box],
    progress: bool | None,
    into: Mapping[str, torch.Tensor] = {},
) -> dict[str, torch.Tensor]:
    """Read and verify arrays. Of those in ``boxes``, only the chunks that the block touches.

    ``into`` has contiguous CPU tensors to use in place of new ones.
    """
    ahead, wanted = view.stored.read_ahead, dict.fromkeys(names)
    keys = [(name, _part(view, name, boxes.get(name))) for name in wanted] if ahead else []
    taken = {key[0]: ahead.pop(key) for key in keys if key in ahead}
    found = {name: list(view.pieces(name, boxes.get(name))) for name in wanted if name not in taken}
    check_files(
        piece.part.files[chunk.file]
        for pieces in found.values()
        for piece in pieces
        for chunk in piece.entry.chunks
    )
    tensors, reads, staged = _plan(view, found, boxes, into)
    with progress_bar("Loading", sum(t.nbytes for t in tensors.values()), progress) as advance:
        read_all(reads, advance)
        _read_staged(staged, tensors, advance)
    return tensors | taken


def verify(view: View, boxes: Mapping[str, shards.Box], progress: bool | None) -> None:
    """Check what ``fetch`` would read of these blocks, and keep nothing."""
    reads = [
        Read(piece.part.files[chunk.file], name, chunk, None)
        for name, box in boxes.items()
        for piece in view.pieces(name, box)
        for chunk in _touched(piece, box)
    ]
    with progress_bar("Verifying", sum(read.chunk.size for read in reads), progress) as advance:
        read_all(reads, advance)


def _touched(piece: Piece, wanted: shards.Box) -> list[Chunk]:
    dtype, shape, chunks = piece.entry
    held = piece.box or shards.whole(shape)
    rows = _within(shards.overlap(held, wanted), held)[0]
    row = math.prod(shape[1:]) * ITEM_SIZES[dtype]
    ends = itertools.accumulate(chunk.size for chunk in chunks)
    return [
        chunk
        for chunk, end in zip(chunks, ends, strict=True)
        if end - chunk.size < rows.stop * row and end > rows.start * row
    ]


def read_ahead(view: View, boxes: Mapping[str, shards.Box], progress: bool | None) -> None:
    """Read and verify a view's arrays, and keep them for the next ``fetch`` of the same blocks."""
    names = references([[item.state, item.notes] for item in view.objects.values()])
    for name, tensor in fetch(view, names, boxes, progress).items():
        view.stored.read_ahead[name, _part(view, name, boxes.get(name))] = tensor


def _part(view: View, name: str, box: shards.Box | None) -> shards.Box | None:
    """None for the whole array, however that was asked for."""
    return None if box is None or box == shards.whole(view.array(name).shape) else box


@collector_paused()
def _plan(
    view: View,
    found: dict[str, list[Piece]],
    boxes: Mapping[str, shards.Box],
    into: Mapping[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], list[Read], list[tuple[str, Piece, shards.Box]]]:
    """The tensors to fill, the reads that go straight into them, and the pieces that cannot."""
    tensors: dict[str, torch.Tensor] = {}
    reads: list[Read] = []
    staged: list[tuple[str, Piece, shards.Box]] = []
    for name, pieces in found.items():
        _, dtype, shape = view.array(name)
        box = boxes.get(name)
        extent = shards.extent(box) if box else shape
        tensor = into[name] if name in into else memory.allocate(extent, memory.DTYPES[dtype])
        tensors[name] = tensor
        for piece in pieces if tensor.numel() else ():
            if piece.box is None and box is None:
                reads += _reads(name, piece, memory.memory_of(tensor))
                continue
            wanted, held = box or shards.whole(shape), piece.box or shards.whole(shape)
            target = tensor[_within(shards.overlap(held, wanted), wanted)]
            if target.shape == piece.entry.shape and target.is_contiguous():
                reads += _reads(name, piece, memory.memory_of(target))
            else:
                staged.append((name, piece, wanted))
    return tensors, reads, staged


def _reads(name: str, piece: Piece, target: memoryview) -> list[Read]:
    reads, start = [], 0
    for chunk in piece.entry.chunks:
        part = target[start : (start := start + chunk.size)]
        reads.append(Read(piece.part.files[chunk.file], name, chunk, part))
    return reads


def _within(box: shards.Box, outer: shards.Box) -> tuple[slice, ...]:
    pairs = zip(box, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def _read_staged(
    staged: list[tuple[str, Piece, shards.Box]],
    tensors: dict[str, torch.Tensor],
    advance: Callable[[int], object],
) -> None:
    """Pieces that are wanted in part, or do not lie in order in their target: read, then copy."""
    while staged:
        reads, copies, size = [], [], 0
        while staged and size < _STAGE_BYTES:
            name, piece, wanted = staged.pop()
            shape, held = piece.entry.shape, piece.box or shards.whole(piece.entry.shape)
            common = shards.overlap(held, wanted)
            inner = _within(common, held)
            # Pages that no read touches are never backed by memory.
            scratch = torch.empty(shape, dtype=tensors[name].dtype, device="cpu")
            touched = set(_touched(piece, wanted))
            reads += [
                r for r in _reads(name, piece, memory.memory_of(scratch)) if r.chunk in touched
            ]
            size += sum(chunk.size for chunk in touched)
            copies.append((tensors[name][_within(common, wanted)], scratch[inner]))
        read_all(reads, int)
        for target, source in copies:
            target.copy_(source)
            advance(target.nbytes)
