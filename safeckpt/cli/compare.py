"""Pairs up the values of two sources, and measures how far apart each pair is."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from safeckpt.cli import contents
from safeckpt.cli.contents import Contents
from safeckpt.cli.outline import NOTES, Path, Unread, label, leaves
from safeckpt.errors import MismatchError
from safeckpt.format.packing import CONTAINERS, LEAST_ITEMS, is_long
from safeckpt.format.stored import Stored, View
from safeckpt.progress import progress_bar
from safeckpt.state.copies import same
from safeckpt.weights.keys import bare_key

Leaves = dict[Path, Any]

_BATCH_BYTES = 64 << 20
_SLICE = 1 << 18  # elements that are widened at once


@dataclass
class Comparison:
    a: str
    b: str
    #: Whether only the models' weights could be compared.
    weights_only: bool
    tensors: list[dict[str, Any]] = field(default_factory=list)
    values: list[dict[str, Any]] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)


def compare(a: Contents, b: Contents, name: str | None) -> Comparison:
    left, right, whole = _aligned(a, b, name)
    result = Comparison(a.location, b.location, not whole and name is None)
    pairs = _pairs(left, right)
    if a.drops_ties:
        pairs += [(x, y) for y, x in _tied(right, [(y, x) for x, y in pairs])]
    if b.drops_ties:
        pairs += _tied(left, pairs)
    seen_left, seen_right = {x for x, _ in pairs}, {y for _, y in pairs}
    result.only_in_a = [label(path) for path in left if path not in seen_left]
    result.only_in_b = [label(path) for path in right if path not in seen_right]
    # A pair goes by its shorter name, which has no wrapper in it.
    for key, x, y in _read(
        [(min(label(x), label(y), key=len), left[x], right[y]) for x, y in pairs]
    ):
        one, other = _numbers(x), _numbers(y)
        if one and other:
            if found := _measure(one, other):
                result.tensors.append({"name": key, **found})
            else:
                result.unchanged.append(key)
        elif one or other or not _equal(x, y):
            result.values.append({"name": key, "a": _shown(x, one), "b": _shown(y, other)})
    return result


def _aligned(a: Contents, b: Contents, name: str | None) -> tuple[Leaves, Leaves, bool]:
    """What to compare, and whether that is everything."""
    if name is None and a.checkpoint and b.checkpoint:
        ranks = min(a.checkpoint.summary.world_size, b.checkpoint.summary.world_size)
        apart = [*a.checkpoint.body.per_rank, *b.checkpoint.body.per_rank]
        return _state(a.checkpoint, ranks, apart), _state(b.checkpoint, ranks, apart), True
    if name is not None:
        left, right = (dict(leaves(side.part(name, any_name=True))) for side in (a, b))
        return left, right, False
    everything = dict(leaves(a.tree)), dict(leaves(b.tree))
    files = not (a.checkpoint or b.checkpoint)
    if files and _meet(*everything):
        return *everything, True
    weights = dict(leaves(a.part(None))), dict(leaves(b.part(None)))
    if not _meet(*weights):
        with contextlib.suppress(MismatchError):
            inner = dict(leaves(a.part("model"))), dict(leaves(b.part("model")))
            if _meet(*inner):
                return *inner, False
        if files:
            return *everything, True
    return *weights, False


def _meet(left: Leaves, right: Leaves) -> bool:
    return any(contents.is_tensor(left[path]) for path, _ in _pairs(left, right))


def _state(stored: Stored, ranks: int, per_rank: list[str]) -> Leaves:
    summary = stored.summary
    found: Leaves = {("global_step",): summary.step, (NOTES, "world_size"): summary.world_size}
    found.update(leaves(stored.config, ("config",)))
    for rank in range(ranks):
        view, start = View(stored, rank), (f"rank {rank}",) if rank else ()
        for name, item in view.objects.items():
            if rank == 0 or name in per_rank:
                found.update(leaves(contents.outline(view, item.state), (*start, name)))
                found.update(leaves(contents.outline(view, item.notes), (*start, name, NOTES)))
    # An empty dict on one side is no value: the other side's keys say all there is to say.
    return {path: leaf for path, leaf in found.items() if not _is_nothing(path, leaf)}


def _is_nothing(path: Path, leaf: Any) -> bool:
    return (isinstance(leaf, dict) and not leaf) or (leaf is None and path[-1] in (NOTES, "config"))


def _pairs(left: Leaves, right: Leaves) -> list[tuple[Path, Path]]:
    """Paths that are equal, or else equal but for wrappers."""

    def bare(path: Path) -> Path:
        return tuple(bare_key(key) if isinstance(key, str) else key for key in path)

    free = {bare(path): path for path in right if path not in left}
    found = [(path, path if path in right else free.pop(bare(path), None)) for path in left]
    return [(path, other) for path, other in found if other is not None]


def _tied(side: Leaves, pairs: list[tuple[Path, Path]]) -> list[tuple[Path, Path]]:
    """More pairs, for tensors that are tied to paired ones."""
    paired = dict(pairs)
    twins = {contents.identity(side[path]): other for path, other in pairs}
    rest = ((path, contents.identity(side[path])) for path in side if path not in paired)
    return [(path, twins[key]) for path, key in rest if key in twins]


def _read(pairs: list[tuple[str, Any, Any]]) -> Iterator[tuple[str, Any, Any]]:
    """The pairs with their tensors read, a batch at a time."""
    sizes = [sum(v.size for v in pair[1:] if isinstance(v, Unread)) for pair in pairs]
    with progress_bar("Comparing", sum(sizes), None) as advance:
        start = size = 0
        for stop in range(1, len(pairs) + 1):
            size += sizes[stop - 1]
            if size >= _BATCH_BYTES or stop == len(pairs):
                keys, xs, ys = zip(*pairs[start:stop], strict=True)
                yield from zip(
                    keys, contents.read(xs, False), contents.read(ys, False), strict=True
                )
                advance(size)
                start, size = stop, 0


@dataclass
class _Numbers:
    dtype: str
    shape: list[Any]
    flat: torch.Tensor


def _numbers(value: Any) -> _Numbers | None:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        with contextlib.suppress(TypeError, ValueError):  # torch lacks a few of numpy's dtypes
            flat = torch.from_numpy(np.require(value.reshape(-1), requirements=["C", "W"]))
            return _Numbers(f"numpy {value.dtype}", list(value.shape), flat)
    if not isinstance(value, torch.Tensor):
        return None
    dtype, value = str(value.dtype).removeprefix("torch."), value.detach()
    if value.is_nested:
        parts = value.unbind()
        flat = torch.cat([part.reshape(-1) for part in parts])
        return _Numbers(dtype, [list(part.shape) for part in parts], flat)
    if value.layout is not torch.strided:
        dtype, value = f"{dtype} {str(value.layout).removeprefix('torch.')}", value.to_dense()
    dense = value.dequantize() if value.is_quantized else value.resolve_conj().resolve_neg()
    return _Numbers(dtype, list(value.shape), dense.contiguous().view(-1))


def _measure(a: _Numbers, b: _Numbers) -> dict[str, Any] | None:
    """None if they have the same bits, taking any NaN for any other."""
    found: dict[str, Any] = {"dtype": [a.dtype, b.dtype], "shape": [a.shape, b.shape]}
    found |= dict.fromkeys(("elements", "differing", "max_abs", "relative", "nonfinite"))
    if a.shape != b.shape:
        return found
    alike = a.flat.dtype == b.flat.dtype
    if not a.flat.numel():
        return None if a.dtype == b.dtype else found
    if a.dtype == b.dtype and torch.equal(_bytes(a.flat), _bytes(b.flat)):
        return None
    differing, largest, moved, norm, nonfinite = 0, 0.0, 0.0, 0.0, [0, 0]
    for parts in zip(a.flat.split(_SLICE), b.flat.split(_SLICE), strict=True):
        x, y = map(_widened, parts)
        # Bits tell apart what a double cannot: large integers, and the two zeros.
        unequal = (_bytes(parts[0]) != _bytes(parts[1])).any(1) if alike else x != y
        differing += int((unequal & ~(x.isnan() & y.isnan())).sum())
        finite = x.isfinite(), y.isfinite()
        nonfinite = [
            count + int((~mask).sum()) for count, mask in zip(nonfinite, finite, strict=True)
        ]
        both = finite[0] & finite[1]
        gaps = (x - y).abs().where(both, 0)
        largest = max(largest, float(gaps.max()))
        moved = math.hypot(moved, float(gaps.norm()))
        norm = math.hypot(norm, float(x.abs().where(both, 0).norm()))
    if not differing and a.dtype == b.dtype:
        return None
    sizes = {"max_abs": largest, "relative": moved / norm if norm else None}
    return found | {
        "elements": len(a.flat),
        "differing": differing,
        "nonfinite": nonfinite,
        **sizes,
    }


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    """A row for each element."""
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).view(len(flat), -1)


def _widened(flat: torch.Tensor) -> torch.Tensor:
    try:
        return flat.to(torch.complex128 if flat.is_complex() else torch.float64)
    except (RuntimeError, NotImplementedError):  # packed values, which torch cannot convert
        return _bytes(flat)[:, 0].double()


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):  # inside a packed container
        one, other = _numbers(a), _numbers(b)
        return one is not None and other is not None and not _measure(one, other)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if type(a) is type(b) and isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_equal, a, b))
    return type(a) is type(b) and same(a, b)


def _shown(value: Any, numbers: _Numbers | None) -> Any:
    if numbers:
        return f"{numbers.dtype} {numbers.shape}"
    if type(value) in CONTAINERS and len(value) >= LEAST_ITEMS and is_long(value):
        return f"a {type(value).__name__} of {len(value):,}"
    return value
