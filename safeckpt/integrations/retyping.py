"""Hyperparameters' types that the format lacks, as plain values and a note of what they were.

A note is a dict with any of ``type`` (a kind, a module and a class), ``items`` and ``keys`` (the
notes of what is inside). It is untrusted input: a class is looked for only among the modules that
are imported already, and must be of the kind that the note says.
"""

import contextlib
import copy
import dataclasses
import re
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from enum import Enum
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from safeckpt.errors import CheckpointError, CorruptCheckpointError, warn
from safeckpt.format.tree import MAX_DEPTH
from safeckpt.imported import imported_types

Note = dict[str, Any]

_STORED_DICTS = (dict, OrderedDict, Counter, defaultdict)
_INTERPOLATION = re.compile(r"(\\*)\$\{")


def strip_types(value: Any, depth: int = 0) -> tuple[Any, Note]:
    """A copy in types that can be stored, and its note. Other types stay, to be refused."""
    if depth > MAX_DEPTH:
        return value, {}
    kind, plain = _plain(value)
    note: Note = {}
    if kind:
        cls = value if isinstance(value, type) else type(value)
        note["type"] = [kind, cls.__module__, cls.__qualname__]
    if type(plain) in _STORED_DICTS:
        parts = [(strip_types(k, depth + 1), strip_types(v, depth + 1)) for k, v in plain.items()]
        plain = _refilled(plain, {key: item for (key, _), (item, _) in parts})
        note["keys"] = {key: inner for (key, inner), _ in parts if inner}
        note["items"] = {key: inner for (key, _), (_, inner) in parts if inner}
    elif type(plain) in (list, tuple):
        items = [strip_types(item, depth + 1) for item in plain]
        plain = type(plain)(item for item, _ in items)
        note["items"] = {at: inner for at, (_, inner) in enumerate(items) if inner}
    return plain, {key: part for key, part in note.items() if part}


def _plain(value: Any) -> tuple[str | None, Any]:
    configs = imported_types("omegaconf", "DictConfig", "ListConfig", "TupleConfig")
    if isinstance(value, Enum):
        return "enum", value.value
    if isinstance(value, type):  # Lightning stores the class of OmegaConf hyperparameters
        return ("config class", value.__name__) if value in configs else (None, value)
    if isinstance(value, configs):
        return "config", _resolved(value)
    if type(value) is AttributeDict:
        return "attributes", dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", tuple(value)
    if dataclasses.is_dataclass(value) and not hasattr(value, "state_dict"):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return "dataclass", {
            n: getattr(value, n) for n in [*names, *getattr(value, "__dict__", ())]
        }
    return None, value


def _resolved(config: Any) -> Any:
    """One level of an OmegaConf container. An interpolation that fails stays as its text."""
    omegaconf = sys.modules["omegaconf"]
    raw = omegaconf.OmegaConf.to_container(config)
    values = dict(raw if isinstance(raw, Mapping) else enumerate(raw))
    for key in values:
        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            values[key] = config[key]
    return values if isinstance(raw, Mapping) else type(raw)(values.values())


def _refilled(mapping: Any, items: dict[Any, Any]) -> Any:
    result = copy.copy(mapping)  # with a state dict's `_metadata`
    result.clear()
    for key, item in items.items():
        result[key] = item
    return result


def restore_types(value: Any, note: Note | None, where: str) -> Any:
    try:
        return _restored(value, note, where)
    except (CheckpointError, Warning):
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CorruptCheckpointError(f"{where} has a malformed note of types: {error}") from None


def _restored(value: Any, note: Note | None, where: str) -> Any:
    if not note:
        return value
    items, keys = note.get("items", {}), note.get("keys", {})
    if isinstance(value, dict):
        pairs = {
            _restored(key, keys.get(key), where): _restored(item, items.get(key), where)
            for key, item in value.items()
        }
        value = _refilled(value, pairs)
    elif isinstance(value, list | tuple):
        value = type(value)(_restored(item, items.get(at), where) for at, item in enumerate(value))
    if "type" not in note:
        return value
    kind, module, name = note["type"]
    try:
        return _typed(value, kind, module, name)
    except (ImportError, LookupError, ValueError):
        warn(
            f"{where} holds a {module}.{name}, which comes back as a plain {type(value).__name__}: "
            "that class is not imported, or has changed. Import it before loading."
        )
        return value


def _typed(value: Any, kind: str, module: str, name: str) -> Any:
    if kind == "attributes":
        return AttributeDict(value)
    if kind == "config":
        return literal_config(value)
    if kind == "config class":
        import omegaconf

        return {"DictConfig": omegaconf.DictConfig, "ListConfig": omegaconf.ListConfig}[name]
    cls: Any = sys.modules[module]
    for part in name.split("."):
        cls = getattr(cls, "__dict__", {})[part]  # getattr itself could import, in a lazy module
    if not isinstance(cls, type):
        raise LookupError(name)
    if kind == "enum" and issubclass(cls, Enum):
        return cls(value)
    if kind == "namedtuple" and issubclass(cls, tuple) and len(value) == len(_fields(cls)):
        return tuple.__new__(cls, value)
    if kind == "dataclass" and dataclasses.is_dataclass(cls):
        instance: Any = object.__new__(cls)  # as pickle does: __post_init__ has run once already
        for key, item in value.items():
            object.__setattr__(instance, key, item)
        return instance
    raise LookupError(name)


def _fields(cls: type) -> tuple[str, ...]:
    return getattr(cls, "_fields", ())


def literal_config(values: Any) -> Any:
    """An OmegaConf container with no interpolations, which would let a file call resolvers."""
    import omegaconf

    return omegaconf.OmegaConf.create(_literal(values))


def _literal(values: Any) -> Any:
    def escaped(item: Any) -> Any:
        if isinstance(item, dict | list | tuple):
            return _literal(item)
        return _INTERPOLATION.sub(r"\1\1\\${", item) if isinstance(item, str) else item

    if isinstance(values, dict):
        return {key: escaped(item) for key, item in values.items()}
    return type(values)(map(escaped, values))
