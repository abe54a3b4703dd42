"""Python values to strict JSON and back, with their exact types.

A JSON object is always ``{tag: content}``. This module knows the standard library's types;
``encode.py`` and ``decode.py`` add torch's and numpy's, and other classes. Here an instance of
one of those is read as plain values.
"""

import base64
import contextlib
import datetime as dt
import functools
import inspect
import json
import math
import os
import pathlib
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn
from zoneinfo import ZoneInfo

from safeckpt.errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError
from safeckpt.format.collector import collector_paused

MAX_DEPTH = 100
SURROGATES = re.compile("[\ud800-\udfff]")

#: What an instance of a class is stored as. Names that start with ``~`` are not the class's own.
Parts = dict[str, Any]
UNSET, ATTRIBUTES, SHAPE, BOX = "~unset", "~attributes", "~shape", "~box"
KINDS = ("enum", "namedtuple", "dataclass", "attributes", "reduced", "encoded", "tensor", "shard")

_FACTORIES: dict[str | None, Any] = {None: None}
_FACTORIES |= {kind.__name__: kind for kind in (int, float, str, list, set, dict)}
_PATHS = {
    kind.__name__: kind
    for kind in (
        pathlib.PosixPath,
        pathlib.WindowsPath,
        pathlib.PurePosixPath,
        pathlib.PureWindowsPath,
    )
}
_FOREIGN_PATH = "PosixPath" if os.name == "nt" else "WindowsPath"


@dataclass(frozen=True)
class Member:
    """Stands, inside a dict or list, for an object that is stored under a name of its own."""

    name: str


class TreeEncoder:
    def __init__(self) -> None:
        self.root = ""
        self.path: list[Any] = []
        self.deepest = 0
        self.encoders = _ENCODERS

    def encode(self, value: Any, root: str) -> Any:
        """The tree of ``value``, which errors call ``root``."""
        self.root, self.path = root, []
        with collector_paused():
            return self.node(value)

    def node(self, value: Any) -> Any:
        encode = self.encoders.get(type(value))
        return self.other(value) if encode is None else encode(self, value)

    def other(self, value: Any) -> Any:
        """Encode a value that is not of the standard library's types."""
        self.refuse(value, remedy_for(value))

    def refuse(self, value: Any, remedy: str) -> NoReturn:
        place = self.root + "".join(f"[{key!r:.80}]" for key in self.path[:12])
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise UnsupportedTypeError(
            f"{place} is a {kind}, which cannot be stored without pickle. {remedy} "
            "Nothing was saved."
        )

    def items(self, values: Iterable[Any]) -> list[Any]:
        path, nodes = self.descend(values), []
        for path[-1], value in enumerate(values):
            nodes.append(self.node(value))
        path.pop()
        return nodes

    def pairs(self, mapping: Mapping[Any, Any]) -> list[Any]:
        path, nodes = self.descend(mapping), []
        for key, value in mapping.items():
            path[-1] = key
            nodes.append([self.node(key), self.node(value)])
        path.pop()
        return nodes

    def descend(self, value: Any) -> list[Any]:
        if len(self.path) >= self.deepest:
            if len(self.path) >= MAX_DEPTH:
                self.refuse(value, f"It contains itself or is over {MAX_DEPTH} deep: flatten it.")
            self.deepest = len(self.path) + 1
        self.path.append(None)
        return self.path


class TreeDecoder:
    def __init__(self, where: str) -> None:
        self.where = where
        self.depth = 0
        self.is_plain = self._is_hashed = False

    def decode(self, node: Any) -> Any:
        try:
            with collector_paused():
                return self.value(node)
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            raise CorruptCheckpointError(
                f"{self.where} holds a malformed value: {type(error).__name__}: {error!s:.300}"
            ) from None

    def value(self, node: Any) -> Any:
        if type(node) is list:
            return self.items(node)
        if type(node) is not dict:
            return node
        ((tag, content),) = node.items()
        decode = _DECODERS.get(tag)
        return self.other(tag, content) if decode is None else decode(self, content)

    def other(self, tag: str, content: Any) -> Any:
        """Decode a tag that is not for one of the standard library's types."""
        raise ValueError(f"unknown tag {tag!r}")

    def member(self, name: str) -> Any:
        return Member(name)

    def plain(self, node: Any) -> Any:
        """A value that will be converted or called on, so no instance of a class may be in it."""
        before, self.is_plain = self.is_plain, True
        try:
            return self.value(node)
        finally:
            self.is_plain = before

    @contextlib.contextmanager
    def hashed(self) -> Iterator[None]:
        """Around what becomes a key or a set's item."""
        before, self._is_hashed = self._is_hashed, True
        try:
            yield
        finally:
            self._is_hashed = before

    def instance(self, content: Any) -> Any:
        return self.builder(content["class"], content["kind"])(self.parts(content))

    def parts(self, content: Any) -> Parts:
        parts = self.pairs(content["parts"])
        if any(type(name) is not str for name in parts):
            raise ValueError("a part with no name")
        return parts

    def builder(self, name: str, kind: str) -> Callable[[Parts], Any]:
        """What makes a value of an instance's parts."""
        if type(name) is not str or kind not in KINDS:
            raise ValueError("an instance of no known kind")
        if self._is_hashed and kind not in ("enum", "namedtuple"):
            return lambda parts: f"{name}({parts})"
        return lambda parts: plain_form(kind, parts)

    def items(self, nodes: Iterable[Any]) -> list[Any]:
        self.descend()
        values = [self.value(node) for node in nodes]
        self.depth -= 1
        return values

    def pairs(self, nodes: Iterable[Any]) -> dict[Any, Any]:
        self.descend()
        values = {k if type(k) is str else self._key(k): self.value(node) for k, node in nodes}
        self.depth -= 1
        return values

    def dict_attributes(self, nodes: Any) -> dict[Any, Any]:
        return self.pairs(nodes)

    def _key(self, node: Any) -> Any:
        if type(node) is not dict:
            return node
        with self.hashed():
            return self.value(node)

    def keys(self, nodes: Iterable[Any]) -> list[Any]:
        with self.hashed():
            return self.items(nodes)

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")


def plain_form(kind: str, parts: Parts) -> Any:
    """An instance for whoever lacks its class."""
    if kind in ("enum", "encoded"):
        return parts["value"]
    if kind == "namedtuple":
        return tuple(parts.values())
    return {name: part for name, part in parts.items() if name != UNSET}


def references(node: Any, tag: str = "tensor") -> list[str]:
    """The names that a tree refers to with ``tag``, in order, each once."""
    names: dict[str, None] = {}
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if type(node) is list:
            waiting += node[::-1]
        elif type(node) is dict:
            if type(name := node.get(tag)) is str:
                names[name] = None
            else:
                waiting += node.values()
    return list(names)


def tensor_nodes(node: Any) -> dict[str, list[dict[str, Any]]]:
    """By array, each use of it: the content of its ``torch.Tensor``, or a dict with its tag."""
    found: dict[str, list[dict[str, Any]]] = {}
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if type(node) is list:
            waiting += node
        elif type(node) is dict:
            content = node.get("torch.Tensor", {"data": node})
            data = content.get("data") if type(content) is dict else None
            if type(data) is dict and type(name := data.get("tensor")) is str:
                found.setdefault(name, []).append(content)
                waiting += (value for key, value in content.items() if key != "data")
            else:
                waiting += node.values()
    return found


def whole_name(instance: Any) -> str:
    """What a tensor that is stored as an instance goes by, as a plain one by its array's name."""
    return f"{instance['kind']} of {references(instance['parts'])[:1]}"


def children(node: Any) -> dict[str, Any]:
    """The subtrees of a dict or of an object's fields, by name; none for any other tree."""
    try:
        if "instance" in node:
            is_tensor = node["instance"]["kind"] in ("tensor", "shard")
            pairs = [] if is_tensor else node["instance"]["parts"]
        else:
            pairs = node["dict"] if "dict" in node else node["OrderedDict"]["items"]
        return {key: child for key, child in pairs if type(key) is str}
    except (TypeError, KeyError, ValueError):
        return {}


def to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def remedy_for(value: Any) -> str:
    if hasattr(value, "state_dict"):
        return "Pass its state_dict() instead."
    if type(value).__module__.startswith("omegaconf"):
        return "Pass OmegaConf.to_container(value, resolve=True) instead."
    if inspect.isroutine(value) or isinstance(value, type | functools.partial):
        return "It is code: store its name, and leave the rest to the script."
    register = f"Call safeckpt.register_type({type(value).__name__}), or convert it to"
    for base in (Mapping, tuple, list, str, int, float):
        if isinstance(value, base):
            return f"{register} a plain {'dict' if base is Mapping else base.__name__}."
    return f"{register} tensors, arrays, numbers, strings or containers of them."


def _text(_: TreeEncoder, value: str) -> Any:
    if value.isascii() or not SURROGATES.search(value):
        return value
    return {"str": to_base64(value.encode("utf-8", "surrogatepass"))}


def _ordered(encoder: TreeEncoder, value: "OrderedDict[Any, Any]") -> Any:
    content = {"items": encoder.pairs(value)}
    if vars(value):  # a state dict's `_metadata`
        content["attributes"] = encoder.pairs(vars(value))
    return {"OrderedDict": content}


def _unordered(decoder: TreeDecoder, content: Any) -> Any:
    value = OrderedDict(decoder.pairs(content["items"]))
    for name, item in decoder.dict_attributes(content.get("attributes", ())).items():
        if callable(item) and hasattr(OrderedDict, name):
            raise ValueError("an attribute in place of a method")
        vars(value)[name] = item
    return value


def _defaults(encoder: TreeEncoder, value: "defaultdict[Any, Any]") -> Any:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return {"defaultdict": {"factory": name, "items": encoder.pairs(value)}}
    return encoder.refuse(value, "Its default_factory is code: convert it to a plain dict.")


def _clock(encoder: TreeEncoder, value: dt.datetime | dt.time) -> Any:
    naive = value.replace(tzinfo=None).isoformat()
    return {type(value).__name__: [naive, encoder.node(value.tzinfo), value.fold]}


def _unclock(kind: type[dt.datetime] | type[dt.time]) -> Callable[[TreeDecoder, Any], Any]:
    return lambda d, c: kind.fromisoformat(c[0]).replace(tzinfo=d.plain(c[1]), fold=c[2])


def _unzone(decoder: TreeDecoder, key: str) -> ZoneInfo:
    try:
        return ZoneInfo(key)
    except KeyError:
        raise UnsupportedTypeError(
            f"{decoder.where} uses the time zone {key!r}, unknown here. Install tzdata."
        ) from None


def _unpath(decoder: TreeDecoder, content: Any) -> Any:
    kind, text = content
    return _PATHS["Pure" + kind if kind == _FOREIGN_PATH else kind](decoder.plain(text))


def _filled(namespace: Any, attributes: dict[Any, Any]) -> Any:
    vars(namespace).update(attributes)
    return namespace


_ENCODERS: dict[type, Callable[[TreeEncoder, Any], Any]] = {
    type(None): lambda e, v: v,
    bool: lambda e, v: v,
    int: lambda e, v: v if abs(v) < 2**53 else {"int": hex(v)},
    float: lambda e, v: v if math.isfinite(v) else {"float": repr(v)},
    complex: lambda e, v: {"complex": [e.node(v.real), e.node(v.imag)]},
    str: _text,
    list: TreeEncoder.items,
    tuple: lambda e, v: {"tuple": e.items(v)},
    set: lambda e, v: {"set": sorted(e.items(v), key=json.dumps)},
    frozenset: lambda e, v: {"frozenset": sorted(e.items(v), key=json.dumps)},
    deque: lambda e, v: {"deque": {"maxlen": v.maxlen, "items": e.items(v)}},
    range: lambda e, v: {"range": e.items((v.start, v.stop, v.step))},
    slice: lambda e, v: {"slice": e.items((v.start, v.stop, v.step))},
    dict: lambda e, v: {"dict": e.pairs(v)},
    OrderedDict: _ordered,
    defaultdict: _defaults,
    Counter: lambda e, v: {"Counter": e.pairs(v)},
    Namespace: lambda e, v: {"Namespace": e.pairs(vars(v))},
    SimpleNamespace: lambda e, v: {"SimpleNamespace": e.pairs(vars(v))},
    dt.date: lambda e, v: {"date": v.isoformat()},
    dt.time: _clock,
    dt.datetime: _clock,
    dt.timedelta: lambda e, v: {"timedelta": [v.days, v.seconds, v.microseconds]},
    dt.timezone: lambda e, v: {"timezone": e.node(v.utcoffset(None))},
    ZoneInfo: lambda e, v: {"ZoneInfo": v.key or e.refuse(v, "Use a zone that has a key.")},
    Member: lambda e, v: {"object": v.name},
    **dict.fromkeys(_PATHS.values(), lambda e, v: {"path": [type(v).__name__, e.node(str(v))]}),
}

STANDARD_TYPES = frozenset(_ENCODERS)

_DECODERS: dict[str, Callable[[TreeDecoder, Any], Any]] = {
    "int": lambda d, c: int(c, 16),
    "float": lambda d, c: {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}[c],
    "complex": lambda d, c: complex(*map(d.plain, c)),
    "str": lambda d, c: from_base64(c).decode("utf-8", "surrogatepass"),
    "tuple": lambda d, c: tuple(d.items(c)),
    "set": lambda d, c: set(d.keys(c)),
    "frozenset": lambda d, c: frozenset(d.keys(c)),
    "deque": lambda d, c: deque(d.items(c["items"]), c["maxlen"]),
    "range": lambda d, c: range(*d.plain([*c])),
    "slice": lambda d, c: slice(*d.items(c)),
    "dict": TreeDecoder.pairs,
    "OrderedDict": _unordered,
    "defaultdict": lambda d, c: defaultdict(_FACTORIES[c["factory"]], d.pairs(c["items"])),
    "Counter": lambda d, c: Counter(d.pairs(c)),
    "Namespace": lambda d, c: _filled(Namespace(), d.pairs(c)),
    "SimpleNamespace": lambda d, c: _filled(SimpleNamespace(), d.pairs(c)),
    "date": lambda d, c: dt.date.fromisoformat(c),
    "time": _unclock(dt.time),
    "datetime": _unclock(dt.datetime),
    "timedelta": lambda d, c: dt.timedelta(*c),
    "timezone": lambda d, c: dt.timezone(d.plain(c)),
    "ZoneInfo": _unzone,
    "path": _unpath,
    "instance": lambda d, c: d.instance(c),
    "object": lambda d, c: d.member(str(c)),
}
