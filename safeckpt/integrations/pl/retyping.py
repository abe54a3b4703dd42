"""The plugin's files hold plain hyperparameters, and beside them a note of their types.

So they load whether or not a class is there. A note is a dict with any of ``type`` (a kind, a
module and a class), ``items`` and ``keys`` (the notes of what is inside). It is untrusted input:
classes are found and built by the format's own rules, in ``format/forms.py``.
"""

import copy
from collections import Counter, OrderedDict, defaultdict
from typing import Any

from safeckpt.errors import CheckpointError, CorruptCheckpointError, warn
from safeckpt.format.forms import Form, Unfit
from safeckpt.format.tree import MAX_DEPTH
from safeckpt.imported import imported_types
from safeckpt.state.omega import config_classes, literal_config, one_level

Note = dict[str, Any]

_STORED_DICTS = (dict, OrderedDict, Counter, defaultdict)


def strip_types(value: Any, depth: int = 0) -> tuple[Any, Note]:
    """A copy in plain types, and its note. Other types stay, to be stored as anywhere else."""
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
    if isinstance(value, type):  # Lightning stores the class of OmegaConf hyperparameters
        return ("config class", value.__name__) if value in config_classes() else (None, value)
    if isinstance(value, config_classes()):
        return "config", one_level(value, strict=False)
    if type(value) in _attribute_dicts():
        return "attributes", dict(value)
    form = Form.of(type(value))
    if form is None or form.is_customised or hasattr(value, "state_dict"):
        return None, value
    if form.kind == "dataclass":
        names = [name for name in form.fields if hasattr(value, name)]
        return form.kind, {name: getattr(value, name) for name in names} | form.attributes(value)
    if form.kind == "namedtuple":
        return form.kind, tuple(value)
    return (form.kind, value.value) if form.kind else (None, value)


def _attribute_dicts() -> list[type]:
    homes = ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data")
    return [each for home in homes for each in imported_types(home, "AttributeDict")]


def _refilled(mapping: Any, items: dict[Any, Any]) -> Any:
    result = copy.copy(mapping)  # with a state dict's `_metadata`
    result.clear()
    for key, item in items.items():
        result[key] = item
    return result


def restore_types(value: Any, note: Note | None, where: str) -> Any:
    try:
        return _restored(value, note, where, False)
    except (CheckpointError, Warning):
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CorruptCheckpointError(f"{where} has a malformed note of types: {error}") from None


def _restored(value: Any, note: Note | None, where: str, hashed: bool) -> Any:
    if note is None:
        return value
    items, keys = _dict(note).get("items", {}), note.get("keys", {})
    if type(value) in _STORED_DICTS:
        pairs = {
            _restored(key, _dict(keys).get(key), where, True): _restored(
                item, _dict(items).get(key), where, hashed
            )
            for key, item in value.items()
        }
        value = _refilled(value, pairs)
    elif type(value) in (list, tuple):
        notes = [_dict(items).get(at) for at in range(len(value))]
        value = type(value)(
            _restored(*pair, where, hashed) for pair in zip(value, notes, strict=True)
        )
    if "type" not in note:
        return value
    if type(note["type"]) is not list or set(map(type, note["type"])) != {str}:
        raise ValueError("a type that is not three names")
    kind, module, name = note["type"]
    try:
        return _typed(value, kind, module, name, hashed)
    except (ImportError, LookupError, ValueError, Unfit) as error:
        reason = (
            error if isinstance(error, Unfit) else "that class is not installed, or has changed"
        )
        warn(
            f"{where} holds a {module}.{name}, which comes back as a plain {type(value).__name__}: "
            f"{reason}."
        )
        return value


def _dict(value: Any) -> dict[Any, Any]:
    if type(value) is not dict:
        raise TypeError(f"a {type(value).__name__} in place of a dict")
    return value


def _typed(value: Any, kind: str, module: str, name: str, hashed: bool) -> Any:
    if kind == "attributes":
        kinds = _attribute_dicts()
        return next((each for each in kinds if each.__module__ == module), kinds[0])(_dict(value))
    if kind == "config" and type(value) in (dict, list, tuple):
        return literal_config(value)
    if kind == "config class":
        import omegaconf

        return {"DictConfig": omegaconf.DictConfig, "ListConfig": omegaconf.ListConfig}[name]
    form = Form.named(f"{module}.{name}")
    form.check_kind(kind, hashed=hashed)
    if kind == "enum":
        return form.member({"value": value})
    if kind == "namedtuple" and type(value) is tuple:
        return form.named_tuple(dict(zip(form.fields, value, strict=True)))
    if kind == "dataclass" and type(value) is dict:  # with what __post_init__ has added
        return form.with_attributes(value)
    raise LookupError(name)
