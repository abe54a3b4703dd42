"""Reads what ``packing.py`` writes.

Each value in a column stands for at least one stored byte that no other column uses, so a small
file cannot ask for a vast list.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from safeckpt.format.packing import MAPPINGS
from safeckpt.format.tree import references

if TYPE_CHECKING:
    from safeckpt.format.decode import StateDecoder


class Unpacker:
    """Unpacks one container."""

    def __init__(self, decoder: "StateDecoder", used: set[str]) -> None:
        """``used`` holds the arrays that the columns of this tree have read."""
        self._decoder, self._used = decoder, used
        self._pools: list[list[Any]] = []

    def unpack(self, content: Any) -> Any:
        into = self._decoder.plain(content["into"])
        with self._decoder.inside():
            for blocks in content["pools"]:
                self._pools.append(list(itertools.chain.from_iterable(map(self._rows, blocks))))
        items = self._column(content["items"])
        if len(items) != content["length"] or len(into):
            raise ValueError("a packed container of the wrong length")
        if type(into) in MAPPINGS:
            for key, item in zip(self._keys(content["keys"]), items, strict=True):
                into[key] = item
            return into
        if type(into) is deque:
            return deque(items, into.maxlen)
        if type(into) not in (list, tuple, set, frozenset):
            raise ValueError("packed items with no container")
        return items if type(into) is list else type(into)(items)

    def _read(self, node: Any) -> Any:
        (name,) = references(node)
        if name in self._used:
            raise ValueError("two columns in one array")
        self._used.add(name)
        return self._decoder.plain(node)

    def _rows(self, node: Any) -> Any:
        block = self._read(node)
        if type(block) is np.ndarray and block.ndim > 1 and block.nbytes:
            return block
        if type(block) is torch.Tensor and block.layout is torch.strided and block.numel():
            return torch.unbind_copy(block)  # torch.save of a view would write its whole block
        raise ValueError("a block with no rows")

    def _array(self, node: Any, kinds: str) -> "np.ndarray[Any, Any]":
        array = self._read(node)
        if type(array) is not np.ndarray or array.ndim != 1 or array.dtype.kind not in kinds:
            raise ValueError("a column of the wrong type")
        return array

    def _counts(self, node: Any) -> list[int]:
        array = self._array(node, "i")
        if (array < 0).any():
            raise ValueError("a negative count")
        counts: list[int] = array.tolist()
        return counts

    def _keys(self, node: Any) -> list[Any]:
        with self._decoder.hashed():
            return self._column(node)

    def _column(self, node: Any) -> list[Any]:
        ((tag, content),) = node.items()
        self._decoder.descend()
        values = self._values(tag, content)
        self._decoder.depth -= 1
        return values if type(values) is list else list(values)

    def _values(self, tag: str, content: Any) -> Any:
        if tag == "trees":
            return self._decoder.items(content)
        if tag == "numbers":
            return self._array(content, "bif").tolist()
        if tag == "scalars":
            return self._array(content, "biufc")
        if tag == "none":
            return [None] * len(self._array(content, "b"))
        if tag == "rows":
            return map(self._pools[content["pool"]].__getitem__, self._counts(content["index"]))
        if tag in ("str", "bytes"):
            data = self._array(content["data"], "u").tobytes()
            return self._cut(
                data.decode("utf-8", "surrogatepass") if tag == "str" else data, content
            )
        if tag == "tuples":
            return zip(*map(self._column, content), strict=True)
        if tag == "lists":
            return self._cut(self._column(content["items"]), content)
        if tag == "long tuples":
            return self._cut(tuple(self._column(content["items"])), content)
        if tag == "dicts":
            pairs = zip(self._keys(content["keys"]), self._column(content["items"]), strict=True)
            return map(dict, self._cut(list(pairs), content))
        if tag == "records":
            return self._records(content)
        if tag == "instances":
            build = self._decoder.builder(content["class"], content["kind"])
            with self._decoder.inside():
                return list(map(build, self._records(content)))
        if tag == "mixed":
            return self._mixed(self._counts(content["which"]), content["columns"])
        raise ValueError(f"unknown column {tag!r}")

    def _cut(self, whole: Any, content: Any) -> list[Any]:
        ends = list(itertools.accumulate(self._counts(content["lengths"]), initial=0))
        if ends[-1] != len(whole):
            raise ValueError("lengths that do not add up")
        return [whole[start:end] for start, end in itertools.pairwise(ends)]

    def _records(self, content: Any) -> Iterator[dict[str, Any]]:
        names = self._decoder.plain(content["names"])
        if set(map(type, names)) != {str}:
            raise ValueError("fields with no names")
        rows = zip(*map(self._column, content["columns"]), strict=True)
        return (dict(zip(names, row, strict=True)) for row in rows)

    def _mixed(self, which: list[int], nodes: Any) -> list[Any]:
        columns = list(map(self._column, nodes))
        sources = list(map(iter, columns))
        values = list(map(next, map(sources.__getitem__, which)))
        if not len(values) == len(which) == sum(map(len, columns)):
            raise ValueError("columns that do not add up")
        return values
