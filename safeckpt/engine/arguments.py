"""Arguments as people pass them, checked and made plain."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import ByteSize, TypeAdapter, ValidationError

from safeckpt import hooks
from safeckpt.storage import Location, Options, same_place
from safeckpt.storage.root import Root


def roots(root: Location, mirror: "Location | None", options: Options) -> tuple[Root, Root | None]:
    """The root and its mirror."""
    near = Root.at(root, options if mirror is None else None)
    if mirror is None or hooks.observer:  # a root that is stood in for has none
        return near, None
    far = Root.at(mirror, options)
    if not near.store.os_path(near.path):
        raise ValueError(
            f"With a mirror the root must be a local path, and it is {near}. Make the fast disk "
            "the root, and the durable store the mirror."
        )
    if same_place((near.store, near.path), (far.store, far.path)):
        raise ValueError(f"The mirror is the root itself, {near}. Name a place on another store.")
    return near, far


def named_objects(slots: Mapping[str, Any], objects: Mapping[str, Any] | None) -> dict[str, Any]:
    named = {name: value for name, value in slots.items() if value is not None}
    if objects is not None and not isinstance(objects, Mapping):
        raise TypeError(
            f'objects is a {type(objects).__name__}. Pass a dict by name, such as {{"ema": ema}}.'
        )
    for name, value in (objects or {}).items():
        if name in named:
            raise ValueError(f"{name!r} is both an argument and a key of objects. Rename the key.")
        named[name] = value
    return named


def step_number(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        hint = " Metrics go in metrics=." if isinstance(step, Mapping) else ""
        raise TypeError(f"The step is {step!r:.80}, and must be a whole number.{hint}") from None
    if not 0 <= number < 2**53:
        raise ValueError(f"The step is {number}, and must be from 0 to 2**53.")
    return number


def skipped_names(skip: str | Iterable[str] | None, argument: str = "skip") -> list[str]:
    if skip is not None and not isinstance(skip, Iterable):
        raise TypeError(f'{argument} is {skip!r}. Pass names, such as ["model.head"].')
    return [skip] if isinstance(skip, str) else list(skip or ())


def byte_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    try:
        count = 0 if isinstance(value, bool) else int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        count = 0
    if count < 1 << 20:
        raise ValueError(
            f'{name} is {value!r}. Pass bytes or a size such as "2GB", of 1MiB or more.'
        )
    return count


def background_mode(background: object) -> bool | Literal["overlap"]:
    if not isinstance(background, str):
        return bool(background)
    if background != "overlap":
        raise TypeError(f'background is the string {background!r}. Pass True, False or "overlap".')
    return "overlap"


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if isinstance(value, str):  # "false" is true
            raise TypeError(f"{name} is the string {value!r}. Pass True or False.")
