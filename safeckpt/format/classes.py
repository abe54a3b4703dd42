"""Which classes a checkpoint may name, and finding one by its name.

A name is untrusted input. Finding a class imports nothing and runs no code: not a lazy module's,
not a metaclass's, not a descriptor's.
"""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")

_LONGEST_NAME = 1000


class Registration(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None


_BY_NAME: dict[str, Registration] = {}
_BY_ID: dict[int, Registration] = {}


def register_type(
    cls: type[T],
    *,
    name: str | None = None,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Let instances of ``cls`` be saved and loaded. Returns ``cls``, so it works as a decorator.

    By default an instance is stored as its ``__dict__`` and slots. Otherwise ``encode`` turns it
    into any value that can be stored, and ``decode`` turns that back. A checkpoint knows the class
    by ``name``, which is its module and its own name unless given.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not a {type(cls).__name__}.")
    if (encode or decode) and not (callable(encode) and callable(decode)):
        raise TypeError(f"Pass two functions for {cls.__name__}, encode and decode, or neither.")
    if name is None:
        name = default_name(cls)
    elif not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise ValueError(f"{name!r:.80} cannot name {cls.__name__}. Use a short line of text.")
    # A notebook's cell that runs again defines the same class anew.
    if (taken := _BY_NAME.get(name)) and default_name(taken.cls) != default_name(cls):
        raise ValueError(
            f"The name {name!r} is taken by {default_name(taken.cls)}. Give {cls.__name__} another."
        )
    _BY_NAME[name] = _BY_ID[id(cls)] = Registration(cls, name, encode, decode)
    return cls


def default_name(cls: type) -> str:
    module, name = of_type(cls, "__module__"), of_type(cls, "__qualname__")
    # A process that was spawned knows the script under another name.
    return f"{'__main__' if module == '__mp_main__' else module}.{name}"


def registration_of(cls: type) -> Registration | None:
    return _BY_ID.get(id(cls)) or next(_safe_globals(cls), None)


def find(name: str) -> tuple[type | None, Registration | None]:
    """The class that is registered under a name, or else lies there in an imported module."""
    if found := _BY_NAME.get(name) or next((r for r in _safe_globals() if r.name == name), None):
        return found.cls, found
    steps = name.split(".") if len(name) <= _LONGEST_NAME else []
    for cut in range(len(steps) - 1, 0, -1):
        if (holder := sys.modules.get(".".join(steps[:cut]))) is not None:
            for step in steps[cut:]:
                holder = static(holder, step)
            if issubclass(type(holder), type):  # isinstance would ask a proxy for its class
                cls: Any = holder
                return cls, registration_of(cls)
    return None, None


def static(holder: object, name: str) -> Any:
    """An attribute of a module or a class as it is stored, or None.

    ``inspect.getattr_static`` would ask a metaclass for a class's ``__dict__``.
    """
    if issubclass(type(holder), types.ModuleType):
        return vars(types.ModuleType)["__dict__"].__get__(holder).get(name)
    bases = of_type(holder, "__mro__") if issubclass(type(holder), type) else ()
    spaces = (of_type(base, "__dict__") for base in bases)
    return next((space[name] for space in spaces if name in space), None)


def of_type(cls: Any, name: str) -> Any:
    """What ``type`` itself keeps for a class, such as its ``__mro__``."""
    return vars(type)[name].__get__(cls)


def _safe_globals(only: type | None = None) -> Iterator[Registration]:
    """The classes that were given to ``torch.serialization.add_safe_globals``."""
    entries: list[Any] = torch.serialization.get_safe_globals()
    for entry in entries:
        cls, name = entry if isinstance(entry, tuple) else (entry, None)
        is_wanted = isinstance(cls, type) if only is None else cls is only
        if is_wanted and not default_name(cls).startswith("omegaconf."):  # it would call resolvers
            yield Registration(cls, name or default_name(cls))
