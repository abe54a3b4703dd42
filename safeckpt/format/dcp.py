"""The folders of ``torch.distributed.checkpoint``. Nothing that their metadata names is run."""

import functools
import io
import math
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from safeckpt.errors import CorruptCheckpointError, UnsupportedTypeError
from safeckpt.format.foreign import Trust, unpickle
from safeckpt.format.reader import present
from safeckpt.storage.base import Source, join

METADATA = ".metadata"


class Deferred(NamedTuple):
    """A value that stays in storage until it is wanted."""

    shape: tuple[int, ...] | None  # None for what is no tensor
    read: Callable[[], Any]


class _Item(NamedTuple):
    """One ``torch.save`` inside a data file: a value, or a block of a tensor."""

    file: str
    offset: int
    length: int
    corner: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Every class and function becomes a record of what it was given."""

    def find_class(self, module: str, name: str) -> Any:
        class Record:
            def __init__(self, *given: Any) -> None:
                self.given = given

            def __setstate__(self, state: Any) -> None:
                self.fields = state

        return Record


def read_dcp(source: Source, folder: str, trust: Trust) -> Any:
    """The tree that was saved, with a ``Deferred`` for each leaf."""
    path, where = join(folder, METADATA), source.describe(folder)
    if not source.is_file(path):
        raise CorruptCheckpointError(
            f"{where} is a DCP folder with no {METADATA}: its save did not finish, or a copy left "
            "that hidden file out."
        )
    text = source.read(path, 0, source.size(path))
    try:
        metadata = _Unpickler(io.BytesIO(text)).load().fields
        items = _items(metadata["storage_data"], where)
        tree: dict[Any, Any] = {}
        for key, entry in metadata["state_dict_metadata"].items():
            size = (getattr(entry, "fields", None) or {}).get("size")
            shape = None if size is None else _numbers(size)
            read = functools.partial(_read, source, folder, key, items[key], shape, trust)
            *parents, last = (metadata.get("planner_data") or {}).get(key, (key,))
            node = functools.reduce(lambda node, step: node.setdefault(step, {}), parents, tree)
            node[last] = Deferred(shape, read)
        return _with_lists(tree)
    except UnsupportedTypeError:
        raise
    except Exception as error:  # a pickle can fail in any way
        raise CorruptCheckpointError(
            f"{where} is a DCP folder whose {METADATA} is damaged: {error!r:.200}"
        ) from None


def _items(stored: dict[Any, Any], where: str) -> dict[str, list[_Item]]:
    items: dict[str, list[_Item]] = {}
    for index, place in stored.items():
        if transforms := place.fields.get("transform_descriptors"):
            raise UnsupportedTypeError(
                f"{where} is a DCP folder that is compressed or otherwise transformed "
                f"({transforms}). Convert it with torch's dcp_to_torch_save first."
            )
        file, offset, length = (place.fields[k] for k in ("relative_path", "offset", "length"))
        if "/" in file or "\\" in file or min(offset, length) < 0:
            raise ValueError(f"it points outside the folder, at {file}")
        corner = index.fields.get("offset")
        item = _Item(file, offset, length, () if corner is None else _numbers(corner))
        items.setdefault(index.fields["fqn"], []).append(item)
    return items


def _numbers(size: Any) -> tuple[int, ...]:
    return tuple(map(int, size.given[0]))


def _with_lists(node: Any) -> Any:
    """DCP makes text of a dict's keys, so numbers are a list's."""
    if not isinstance(node, dict):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[at]) for at in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}


def _read(
    source: Source,
    folder: str,
    key: str,
    items: list[_Item],
    shape: tuple[int, ...] | None,
    trust: Trust,
) -> Any:
    def load(item: _Item) -> Any:
        path = join(folder, item.file)
        with present(source, path):
            if item.offset + item.length > source.size(path):
                raise EOFError
            data = source.read(path, item.offset, item.length)
        return unpickle(io.BytesIO(data), f"{key} in {source.describe(path)}", "cpu", trust)

    if shape is None:
        return load(items[0])
    whole, count = None, 0
    for item in items:
        block = load(item)
        if len(items) == 1 and block.shape == shape:
            return block
        whole = torch.empty(shape, dtype=block.dtype, device="cpu") if whole is None else whole
        spans = zip(item.corner, block.shape, strict=False)
        part = whole[tuple(slice(start, start + length) for start, length in spans)]
        if part.shape == block.shape:
            count += part.copy_(block).numel()
    if count != math.prod(shape):
        raise CorruptCheckpointError(f"{source.describe(folder)} lacks some shards of {key}.")
    return whole


def read_whole(tree: Any, place: Callable[[torch.Tensor], Any] = lambda same: same) -> Any:
    if isinstance(tree, dict):
        return {key: read_whole(value, place) for key, value in tree.items()}
    if isinstance(tree, list):
        return [read_whole(value, place) for value in tree]
    value = tree.read() if isinstance(tree, Deferred) else tree
    return place(value) if isinstance(value, torch.Tensor) else value
