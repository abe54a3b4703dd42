"""An instance of a class as named parts, and back: the one mechanism for every class.

Putting together an instance of a class that is not registered runs none of its code, so a class
is looked at only through ``static`` until it is known to be registered.
"""

import contextlib
import copyreg
import dataclasses
import enum
import functools
import pickle
import types
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch.torch_version import TorchVersion

from safeckpt.errors import UnsupportedTypeError
from safeckpt.format import subclasses
from safeckpt.format.classes import (
    Registration,
    default_name,
    find,
    of_type,
    registration_of,
    static,
)
from safeckpt.format.stored import Array, Block
from safeckpt.format.tree import STANDARD_TYPES, UNSET, Parts, plain_form

_PICKLING = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
#: What a flag calls to make a combination.
_COMBINING: tuple[str, ...] = (
    "_missing_",
    "_create_pseudo_member_",
    "_numeric_repr_",
    "__setattr__",
    "__getattr__",
)
_COMBINING += ("_iter_member_", "_iter_member_by_value_", "_iter_member_by_def_")
_STANDARD = ("builtins", "collections", "dataclasses", "enum")
_IN_C = (types.WrapperDescriptorType, types.MethodDescriptorType)
_DESCRIPTOR = ("__get__", "__set__", "__delete__")
_NO_CODE = (types.MemberDescriptorType, types.FunctionType)  # a slot, and a default
# Of a type's flags: that it cannot be instantiated, that it is immutable, that it is on the heap.
_HOW_MADE, _BY_PYTHON = 0b111 << 7, 0b100 << 7
_ATOMS = (type(None), bool, int, float, str, bytes)
#: What the format stores by itself, whether or not a script gave it to ``add_safe_globals``.
_KNOWN = {bytes, bytearray, np.ndarray, TorchVersion, torch.Tensor, torch.nn.Parameter}
_KNOWN |= {torch.Size, torch.device, torch.dtype, torch.layout, torch.memory_format, torch.qscheme}
_KNOWN |= {Array, Block}  # they stand for tensors in an outline
_NEW = getattr(copyreg, "__newobj__")  # noqa: B009  (the stubs lack it)


class Unfit(UnsupportedTypeError):
    """Why a value cannot be taken apart or put together, and the remedy."""


class Form:
    """How the instances of one class are stored."""

    def __init__(self, cls: type, registration: Registration | None) -> None:
        self.cls, self.registration = cls, registration
        self.name = registration.name if registration else default_name(cls)
        #: What it is with no registration, if anything, and the fields that it declares.
        self.kind, self.fields = _declared(cls)

    @classmethod
    def of(cls, kind: type) -> "Form | None":
        """None for a class that is neither registered nor of a kind that needs no registering."""
        if kind in STANDARD_TYPES or kind in _KNOWN or issubclass(kind, np.generic | np.dtype):
            return None
        form = _form(kind, registration_of(kind))
        return form if form.kind or form.registration else None

    @classmethod
    def named(cls, name: str) -> "Form":
        found, registration = find(name)
        if found is None:
            raise Unfit(
                "no such class is imported or registered. Import it first, or if it has moved, "
                f"call safeckpt.register_type(cls, name={name!r:.200})"
            )
        return cls(found, registration)

    @property
    def remedy(self) -> str:
        return f"safeckpt.register_type({default_name(self.cls).rpartition('.')[2]})"

    @property
    def is_customised(self) -> bool:
        """Whether the script has said how, or under what name, it is stored."""
        found = self.registration
        return bool(found and (found.encode or found.name != default_name(self.cls)))

    def check_named(self) -> None:
        """Refuse at the save what this same script could not load."""
        if not self.registration and find(self.name)[0] is not self.cls:
            raise Unfit(f"A load could not find its class by that name: call {self.remedy}.")
        if reason := self.hazard():
            raise Unfit(f"Its class has {reason}: call {self.remedy}.")

    def hazard(self, *, hashed: bool = True) -> str | None:
        """What makes a load run this class's code, or lose something, unless it is registered."""
        return None if self.registration else self._oddity or (self._hashing if hashed else None)

    @functools.cached_property
    def _oddity(self) -> str | None:
        """Why its fields may not be all there is to an instance."""
        if self.kind == "enum":  # its members exist already
            return _own(self.cls, "__getattribute__")
        if self.kind == "dataclass":
            if not self._is_pure:
                return "a built-in base class"
            for field in self.fields:
                found = type(static(self.cls, field))
                if found not in _NO_CODE and any(static(found, name) for name in _DESCRIPTOR):
                    return f"a descriptor for {field}"
        return _own(self.cls, "__del__", "__getattribute__") or self._pickling

    @functools.cached_property
    def _pickling(self) -> str | None:
        return _own(self.cls, *_PICKLING)

    @functools.cached_property
    def _hashing(self) -> str | None:
        if static(self.cls, "__hash__") is None:
            return None
        # The __hash__ that a dataclass is given reads its fields, and a file may leave one unset.
        return _own(self.cls, "__hash__", "__eq__", *["__getattr__"] * (self.kind == "dataclass"))

    @functools.cached_property
    def _is_pure(self) -> bool:
        """Whether an instance is nothing but its attributes."""
        return all(
            of_type(base, "__flags__") & _HOW_MADE == _BY_PYTHON
            and type(of_type(base, "__dict__").get("__new__")) is not types.BuiltinFunctionType
            for base in _bases(self.cls)[:-1]
        )

    @functools.cached_property
    def _slots(self) -> dict[str, Any]:
        return {
            name: slot
            for base in reversed(_bases(self.cls))
            for name, slot in of_type(base, "__dict__").items()
            if type(slot) is types.MemberDescriptorType and static(base, "__slots__")
        }

    def is_mutable(self) -> bool:
        """Whether an instance can take another's state by ``set_attributes``."""
        frozen = getattr(static(self.cls, "__dataclass_params__"), "frozen", False)
        return self._is_pure and self.kind != "enum" and not frozen

    def attributes(self, value: Any) -> Parts:
        """Its ``__dict__`` and those of its slots that are set."""
        found = dict(_dict_of(value))
        for name, slot in self._slots.items():
            try:
                found[name] = slot.__get__(value)
            except AttributeError:
                continue
        return found

    def set_attributes(self, value: Any, attributes: Parts) -> Any:
        """Give it just these, past any ``__setattr__`` and any property."""
        for name in self.attributes(value).keys() - attributes.keys():
            self._slots[name].__delete__(value) if name in self._slots else _dict_of(value).pop(
                name
            )
        for name, item in attributes.items():
            if name in self._slots:
                self._slots[name].__set__(value, item)
            else:
                object.__getattribute__(value, "__dict__")[name] = item
        return value

    def take_apart(self, value: Any) -> tuple[str, Parts]:
        """The kind of parts, which says how they go together again, and the parts."""
        registration = self.registration
        if registration and registration.encode:
            return "encoded", {"value": registration.encode(value)}
        if issubclass(self.cls, torch.Tensor):
            if reason := subclasses.refusal(value, has_slots=bool(self._slots)):
                raise Unfit(reason)
            try:
                return "tensor", subclasses.take_apart(value)
            except (NotImplementedError, TypeError, AttributeError, AssertionError) as error:
                raise Unfit(
                    f"Its __tensor_flatten__ and __tensor_unflatten__ do not rebuild it ({error}). "
                    "Pass encode= and decode= to safeckpt.register_type."
                ) from error
        if self.kind == "enum":
            return "enum", self._member(value)
        if self.kind and not (registration and self._oddity):
            parts, extra = self._declared_parts(value)
            if not extra:
                return self.kind, parts
            if not registration:
                raise Unfit(f"Its attribute {extra[0]!r} is no field: call {self.remedy}.")
        if self._is_pure and not self._pickling:
            return "attributes", self.attributes(value)
        return "reduced", self._reduced(value)

    def _member(self, value: Any) -> Parts:
        name, content = _dict_of(value)["_name_"], _dict_of(value)["_value_"]
        if self._members.get(name) is value:
            return {"member": name, "value": content if _is_atomic(content) else name}
        if not self._combines:
            raise Unfit(f"It is no member of its class: call {self.remedy}.")
        return {"value": content}

    @property
    def _members(self) -> dict[str, Any]:
        return cast(dict[str, Any], static(self.cls, "_member_map_"))

    @functools.cached_property
    def _combines(self) -> bool:
        """Whether it may make values that are not its members: a flag, by standard code alone."""
        if self.registration:
            return True
        mixed_in = static(self.cls, "_member_type_")
        return (
            issubclass(self.cls, enum.Flag)
            and type(self.cls) is enum.EnumMeta
            and (mixed_in is object or mixed_in is int)
            and not _own(self.cls, *_COMBINING)
        )

    def _declared_parts(self, value: Any) -> tuple[Parts, list[str]]:
        """Its fields, and the names of any attributes besides."""
        if self.kind == "namedtuple":
            parts, rest = (
                dict(zip(self.fields, tuple.__iter__(value), strict=True)),
                _dict_of(value),
            )
        else:
            rest, parts = self.attributes(value), {}
            for field in self.fields:
                if field in rest:
                    parts[field] = rest.pop(field)
                else:
                    parts.setdefault(UNSET, []).append(field)
            parts |= {name: rest.pop(name) for name in list(rest) if self._is_cached(name)}
        return parts, [name for name in rest if name != "__orig_class__"]

    def _is_cached(self, name: str) -> bool:
        """Its value is state like any other: it may be random, or have been changed since."""
        return name not in self.fields and type(static(self.cls, name)) is functools.cached_property

    def _reduced(self, value: Any) -> Parts:
        """As ``copy`` and ``pickle`` see it, if that calls on nothing but the class itself."""
        remedy = "Pass encode= and decode= to safeckpt.register_type."
        try:
            reduction: tuple[Any, ...] = (*value.__reduce_ex__(2), None, None, None)
        except (TypeError, pickle.PicklingError) as error:
            raise Unfit(f"It holds more than attributes ({error}). {remedy}") from None
        maker, arguments, state, items, pairs = reduction[:5]
        if maker is _NEW and arguments[0] is self.cls:
            parts = {"new": arguments[1:]}
        elif maker is self.cls:
            parts = {"call": arguments}
        else:
            raise Unfit(f"It is made by a function, not by its class. {remedy}")
        rest = {"state": state, "items": items and list(items), "pairs": pairs and dict(pairs)}
        if type(state) not in (dict, tuple, type(None)) and not hasattr(self.cls, "__setstate__"):
            raise Unfit(f"Its state is no dict, and it has no __setstate__. {remedy}")
        return parts | {key: part for key, part in rest.items() if part is not None}

    def check_kind(self, kind: str, *, hashed: bool = True) -> None:
        """Refuse to build as an enum, a named tuple or a dataclass what is not a harmless one."""
        if kind != self.kind:
            raise Unfit(f"that name is no {kind:.20} now. Define it as it was")
        if reason := self.hazard(hashed=hashed):
            raise Unfit(f"its class has {reason}, which a load would run. Call {self.remedy}")

    def builder(self, kind: str) -> Callable[[Parts], Any]:
        """What puts parts of this kind together. Both may raise ``Unfit``."""
        registration = self.registration
        if kind in ("enum", "namedtuple", "dataclass"):
            self.check_kind(kind)
            return {"enum": self.member, "namedtuple": self.named_tuple, "dataclass": self._record}[
                kind
            ]
        if registration is None:
            raise Unfit(f"its class is not registered. Call {self.remedy} as the saving run did")
        if kind == "encoded":
            if (decode := registration.decode) is None:
                raise Unfit("it was saved by an encode function. Register it with its decode")
            return _blaming(lambda parts: decode(parts["value"]))
        if kind == "tensor" and issubclass(self.cls, torch.Tensor):
            return _blaming(functools.partial(subclasses.put_together, self.cls))
        if kind == "attributes" and self._is_pure:
            return _blaming(self.with_attributes)
        if kind == "reduced" and (self._pickling or not self._is_pure):
            return _blaming(self._revived)
        raise Unfit("its class is of another kind now. Define it as it was")

    def with_attributes(self, attributes: Parts) -> Any:
        return self.set_attributes(object.__new__(self.cls), attributes)

    def member(self, parts: Parts) -> Any:
        """By its name if the parts have one, or else by its value."""
        name, content = parts.get("member"), parts["value"]
        if type(name) not in (str, type(None)):
            raise ValueError("a member with no name")
        if name in self._members:
            return self._members[name]
        if name is None:
            for member in self._members.values():
                found = _dict_of(member)["_value_"]
                if _is_atomic(found) and _is_atomic(content) and found == content:
                    return member
            if self._combines and (self.registration or type(content) is int):
                with contextlib.suppress(ValueError):
                    return enum.Enum.__new__(cast(Any, self.cls), content)
        raise Unfit(f"it has no member {name or 'of that value'!s:.200} now. Add it again")

    def _match(self, names: list[str], *, ordered: bool) -> None:
        if names != list(self.fields) and (ordered or sorted(names) != sorted(self.fields)):
            raise Unfit(
                f"its fields were {', '.join(names):.300} and are {', '.join(self.fields)} now. "
                "Define it as it was, or register such a class with "
                f"safeckpt.register_type(cls, name={self.name!r})"
            )

    def named_tuple(self, parts: Parts) -> Any:
        self._match(list(parts), ordered=True)
        if static(self.cls, "_fields") is None:  # one of torch's, which only C code can make
            return static(self.cls, "__new__")(self.cls, tuple(parts.values()))
        return tuple.__new__(self.cls, parts.values())

    def _record(self, parts: Parts) -> Any:
        parts = dict(parts)
        unset = parts.pop(UNSET, [])
        if type(unset) is not list or any(type(name) is not str for name in unset):
            raise ValueError("the unset fields are no list of names")
        self._match([name for name in (*parts, *unset) if not self._is_cached(name)], ordered=False)
        return self.with_attributes(parts)

    def _revived(self, parts: Parts) -> Any:
        cls: Any = self.cls
        for name, kind in (("call", tuple), ("new", tuple), ("items", list), ("pairs", dict)):
            if type(parts.get(name, kind())) is not kind:
                raise TypeError(f"its {name} is no {kind.__name__}")
        value = cls(*parts["call"]) if "call" in parts else cls.__new__(cls, *parts["new"])
        if "state" in parts and hasattr(cls, "__setstate__"):
            value.__setstate__(parts["state"])
        elif "state" in parts:  # its __dict__, or that and its slots
            state = parts["state"]
            for attributes in state if type(state) is tuple else [state]:
                if type(attributes) not in (dict, type(None)):
                    raise TypeError("its state is no dict, and it has no __setstate__")
                self.set_attributes(value, self.attributes(value) | (attributes or {}))
        for item in parts.get("items", ()):
            value.append(item)
        for key, item in parts.get("pairs", {}).items():
            value[key] = item
        return value


_form: Callable[[type, Registration | None], Form] = functools.lru_cache(256)(Form)


def taken_apart(value: Any) -> tuple[Form, str, Parts] | None:
    """An instance's form, kind and parts. None for any value that is not stored as an instance."""
    if (form := Form.of(type(value))) is None or subclasses.is_built_in(value):
        return None
    try:
        return form, *form.take_apart(value)
    except Unfit:
        return None


def as_plain(value: Any) -> Any:
    """An instance as the commands show it, one level deep. Any other value stays."""
    found = None if isinstance(value, torch.Tensor) else taken_apart(value)
    return plain_form(*found[1:]) if found else value


def _blaming(build: Callable[[Parts], Any]) -> Callable[[Parts], Any]:
    """An error in a registered class's own code is no sign of a damaged checkpoint."""

    def built(parts: Parts) -> Any:
        try:
            return build(parts)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.300}"
            raise Unfit(f"building it raised {cause}. Define and register it as it was") from error

    return built


def _declared(cls: type) -> tuple[str | None, tuple[str, ...]]:
    if issubclass(cls, enum.Enum):
        return "enum", ()
    if issubclass(cls, tuple):
        fields, count = static(cls, "_fields"), static(cls, "n_fields")
        is_builtin = type(static(cls, "__new__")) is types.BuiltinFunctionType
        if fields is None and type(count) is int and is_builtin:
            fields = static(cls, "__match_args__")
            fields = fields if type(fields) is tuple and len(fields) == count else None
        return ("namedtuple", fields) if type(fields) is tuple else (None, ())
    declared = static(cls, "__dataclass_fields__")
    if type(declared) is dict and not issubclass(cls, torch.Tensor):
        holder: Any = types.SimpleNamespace(__dataclass_fields__=declared)
        return "dataclass", tuple(field.name for field in dataclasses.fields(holder))
    return None, ()


def _own(cls: type, *names: str) -> str | None:
    """The first of these methods that neither is the standard library's nor was made by it."""
    for name in names:
        owner = next((b for b in _bases(cls) if name in of_type(b, "__dict__")), object)
        method = static(owner, name)
        if default_name(owner).partition(".")[0] in _STANDARD:
            continue
        if type(method) is types.MethodType:  # enum binds one of its own to each flag
            method = method.__func__
        if method is hex or method is repr:  # how a flag shows its unknown bits
            continue
        if type(method) is types.FunctionType:
            # `python -c` has the file name of the functions that dataclasses makes.
            code = method.__code__
            is_made = "__create_fn__" in getattr(code, "co_qualname", "__create_fn__")
            if method.__module__ in _STANDARD or (code.co_filename == "<string>" and is_made):
                continue
        elif type(method) in _IN_C and (name == "__hash__" or issubclass(cls, tuple)):
            continue  # a built-in's, or that of one of torch's named tuples
        return f"a {name} of its own"
    return None


def _bases(cls: type) -> tuple[type, ...]:
    return cast(tuple[type, ...], of_type(cls, "__mro__"))


def _dict_of(value: Any) -> Parts:
    try:
        return cast(Parts, object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _is_atomic(value: Any) -> bool:
    return type(value) in _ATOMS or (type(value) is tuple and all(map(_is_atomic, value)))
