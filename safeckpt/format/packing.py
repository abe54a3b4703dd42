"""Long containers as columns in arrays, so that the manifest does not grow with them.

Values of one type make a column. A tuple, a dict or an instance makes one for each of its parts.
Whatever fits no column is stored as the tree that it would be anyway. ``unpacking.py`` reads them.
"""

import itertools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from safeckpt.format.memory import DTYPE_CODES

if TYPE_CHECKING:
    from safeckpt.format.encode import StateEncoder

MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
CONTAINERS = (list, tuple, deque, set, frozenset, *MAPPINGS)
#: A container is packed if it has this many items, and as much in them as this many numbers.
LEAST_ITEMS, _LEAST_NUMBERS = 64, 16_384

_LEAST_GROUP = 16  # fewer values of one type are not worth their arrays
_MOST_GROUPS = 256
_MOST_FIELDS = 64
_MOST_DEPTH = 12
_ROW_BYTES = 64 << 10  # a larger array is written from where it lies, with no copy
_BLOCK_BYTES = 4 << 20  # a loaded array keeps its block alive, so blocks are small

Column = dict[str, Any]


def is_long(value: Any) -> bool:
    if type(value) is OrderedDict and vars(value):  # a state dict
        return False
    if isinstance(value, set | frozenset) and set(map(type, value)) not in ({int}, {str}):
        return False  # it could not be sorted, and equal sets must give equal bytes
    return _weight(value, isinstance(value, dict), 4) >= _LEAST_NUMBERS


def _weight(value: Any, in_dict: bool, depth: int) -> float:
    """Roughly how many numbers take as much of a manifest, going by a few of its items."""
    if isinstance(value, torch.Tensor):  # in a dict they have names, which readers go by
        return -np.inf if in_dict else 8 * (type(value) is torch.Tensor)
    if isinstance(value, CONTAINERS) and value and depth:
        sample = list(itertools.islice(value.values() if isinstance(value, dict) else value, 8))
        return len(value) * sum(_weight(item, in_dict, depth - 1) for item in sample) / len(sample)
    if type(value) is str:  # a large model's lists of names stay as they are
        return (8 + len(value)) / 256
    return 8 if type(value) is np.ndarray or hasattr(type(value), "__dataclass_fields__") else 1


class Packer:
    """Packs one container."""

    def __init__(self, encoder: "StateEncoder") -> None:
        self._encoder, self._depth = encoder, len(encoder.path)
        #: For each dtype and shape: its number, where each array is in it, and the arrays.
        self._pools: dict[Hashable, tuple[int, dict[int, int], list[Any]]] = {}
        self._around: list[set[int]] = []

    def pack(self, value: Any) -> dict[str, Any]:
        kind = type(value)
        empty = kind(value.default_factory) if kind is defaultdict else kind()
        empty = deque(maxlen=value.maxlen) if kind is deque else empty
        content = {"into": self._encoder.node(empty), "length": len(value)}
        self._around.append({id(value)})
        if isinstance(value, dict):
            content["keys"] = self._below("keys", list(value))
            content["items"] = self._below("items", list(value.values()))
        else:
            items = sorted(value) if kind in (set, frozenset) else value
            content["items"] = self._below("items", items)
        content["pools"] = [self._blocks(number, rows) for number, _, rows in self._pools.values()]
        return content

    def _below(self, step: Any, values: Collection[Any], make: Any = None) -> Column:
        path = self._encoder.descend(values)
        path[-1] = step
        is_deep = len(path) - self._depth > _MOST_DEPTH
        column: Column = (self._trees if is_deep else make or self._column)(values)
        path.pop()
        return column

    def _column(self, values: Collection[Any]) -> Column:
        return self._grouped(values, type, self._of_type) if values else self._trees(values)

    def _grouped(
        self, values: Collection[Any], key: Callable[[Any], Any], make: Callable[[Any, Any], Column]
    ) -> Column:
        """A column for each key that many values have. One of None fits no column."""
        if len(keys := set(map(key, values))) == 1:
            return self._trees(values) if None in keys else make(keys.pop(), values)
        each = list(map(key, values))
        counts = Counter(each).most_common(_MOST_GROUPS)
        common = [k for k, count in counts if count >= _LEAST_GROUP and k is not None]
        if not common:
            return self._trees(values)
        numbers = {k: number for number, k in enumerate(common)}
        which = list(map(numbers.get, each, itertools.repeat(len(common))))
        groups: list[list[Any]] = [[] for _ in range(len(common) + 1)]
        for number, value in zip(which, values, strict=True):
            groups[number].append(value)
        columns = [
            self._below(f"~{at}", groups[at], lambda group, k=k: make(k, group))
            for k, at in numbers.items()
        ]
        columns.append(self._below(f"~{len(common)}", groups[-1], self._trees))
        return {"mixed": {"which": self._integers(which), "columns": columns}}

    def _trees(self, values: Iterable[Any]) -> Column:
        return {"trees": self._encoder.items(values)}

    def _of_type(self, kind: type, values: Collection[Any]) -> Column:
        if kind is float or kind is bool:
            return {"numbers": self._encoder.column(np.fromiter(values, kind, len(values)))}
        if kind is int:
            try:
                return {"numbers": self._integers(values)}
            except OverflowError:
                return self._grouped(
                    values, lambda n: int if abs(n) < 2**63 else None, self._of_type
                )
        if kind is type(None):
            return {"none": self._encoder.column(np.zeros(len(values), bool))}
        if kind is str or kind is bytes:
            data = (
                "".join(values).encode("utf-8", "surrogatepass")
                if kind is str
                else b"".join(values)
            )
            text = self._encoder.column(np.frombuffer(data, np.uint8).copy())
            return {kind.__name__: {"data": text, "lengths": self._lengths(values)}}
        if issubclass(kind, np.number | np.bool_) and not issubclass(kind, np.timedelta64):
            return {"scalars": self._encoder.column(np.fromiter(values, kind, len(values)))}
        if kind is np.ndarray:
            return self._grouped(values, attrgetter("dtype", "shape", "flags.fnc"), self._arrays)
        if kind is torch.Tensor:
            return self._grouped(values, self._tensor_key, self._tensors)
        if kind is tuple:
            return self._grouped(values, lambda row: _width(len(row)), self._tuples)
        identities = set(map(id, values))
        if not all(map(identities.isdisjoint, self._around)):  # it may contain itself
            return self._trees(values)
        self._around.append(identities)
        try:
            return self._of_containers(kind, values)
        finally:
            self._around.pop()

    def _of_containers(self, kind: type, values: Collection[Any]) -> Column:
        if kind is list:
            return self._ragged("lists", values)
        if kind is dict:
            return self._grouped(values, _names, self._dicts)
        if (
            issubclass(kind, torch.Tensor)
            or (form := self._encoder.form(next(iter(values)))) is None
        ):
            return self._trees(values)
        apart = [self._encoder.take_apart(form, value) for value in values]
        keys = {(kind, _names(parts)) for kind, parts in apart}
        if len(keys) > 1 or not (key := keys.pop())[1]:
            return self._trees(values)
        fields = self._fields(key[1], [parts for _, parts in apart])
        return {"instances": {"class": form.name, "kind": key[0], **fields}}

    def _tuples(self, width: int, rows: Collection[Any]) -> Column:
        if not width:
            return self._ragged("long tuples", rows)
        return {"tuples": [self._below(at, list(map(itemgetter(at), rows))) for at in range(width)]}

    def _dicts(self, names: Sequence[str], rows: Collection[Any]) -> Column:
        if names:
            return {"records": self._fields(names, rows)}
        column = self._ragged("dicts", list(map(dict.values, rows)))
        column["dicts"]["keys"] = self._below("keys", list(itertools.chain.from_iterable(rows)))
        return column

    def _fields(self, names: Sequence[str], rows: Collection[Any]) -> dict[str, Any]:
        columns = [self._below(name, list(map(itemgetter(name), rows))) for name in names]
        return {"names": [self._encoder.node(name) for name in names], "columns": columns}

    def _ragged(self, tag: str, rows: Collection[Any]) -> Column:
        items = self._below("items", list(itertools.chain.from_iterable(rows)))
        return {tag: {"lengths": self._lengths(rows), "items": items}}

    def _lengths(self, rows: Collection[Any]) -> Any:
        return self._integers(list(map(len, rows)))

    def _integers(self, values: Collection[int]) -> Any:
        array = np.fromiter(values, np.int64, len(values))
        size = max(-int(array.min()), int(array.max()))
        narrow = next((t for t in (np.int8, np.int16, np.int32) if size <= np.iinfo(t).max), None)
        return self._encoder.column(array.astype(narrow) if narrow else array)

    def _arrays(self, key: Any, values: Collection[Any]) -> Column:
        dtype, shape, is_fortran = key
        size = next(iter(values)).nbytes
        if is_fortran or dtype.kind not in "biufcSU" or not shape or not 0 < size <= _ROW_BYTES:
            return self._trees(values)
        return self._pooled(key, list(map(id, values)), values)

    def _tensor_key(self, tensor: torch.Tensor) -> Hashable:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        if tensor.dtype not in DTYPE_CODES:
            return None
        if tensor.requires_grad or vars(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
        if not 0 < tensor.nbytes <= _ROW_BYTES or not tensor.is_contiguous():
            return None
        address = tensor.data_ptr()
        is_free = address and not self._encoder.has_tensor_at(address)  # else it stays tied
        return (tensor.dtype, tensor.shape, tensor.device, "tensor") if is_free else None

    def _tensors(self, key: Any, values: Collection[Any]) -> Column:
        return self._pooled(key, list(map(torch.Tensor.data_ptr, values)), values)

    def _pooled(self, key: Hashable, identities: list[int], values: Collection[Any]) -> Column:
        """One transition's next state is another's state: it is stored once, and stays shared."""
        number, places, rows = self._pools.setdefault(key, (len(self._pools), {}, []))
        fresh = dict(zip(identities, values, strict=True))
        for known in fresh.keys() & places.keys():
            del fresh[known]
        places.update(zip(fresh, itertools.count(len(rows))))
        rows += fresh.values()
        index = self._integers(list(map(places.__getitem__, identities)))
        return {"rows": {"pool": number, "index": index}}

    def _blocks(self, number: int, rows: list[Any]) -> list[Any]:
        count, path, nodes = _BLOCK_BYTES // rows[0].nbytes, self._encoder.descend(rows), []
        for start in range(0, len(rows), count):
            path[-1], some = f"pool{number}.{start // count}", rows[start : start + count]
            if isinstance(some[0], np.ndarray):
                nodes.append(self._encoder.node(np.array(some, some[0].dtype)))
            else:
                with torch.autocast("cpu", enabled=False):  # it refuses to stack some dtypes
                    block = torch.stack(some)
                nodes.append(self._encoder.moved(block))
        path.pop()
        return nodes


def _width(length: int) -> int:
    return length if length <= _MOST_FIELDS else 0


def _names(row: dict[Any, Any]) -> tuple[str, ...]:
    """The keys of a dict that is a record, or none."""
    return tuple(row) if len(row) <= _MOST_FIELDS and set(map(type, row)) == {str} else ()
