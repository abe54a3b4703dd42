"""Files on local disks and object stores, and the commit protocol over them. No torch here."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from safeckpt import hooks
from safeckpt.storage.base import Store, may_pass, same_place
from safeckpt.storage.local import LocalStore, local_path
from safeckpt.storage.paths import unescape

__all__ = ["Location", "Options", "describe", "may_pass", "resolve", "same_place"]

Location: TypeAlias = "str | os.PathLike[str]"
Options: TypeAlias = "Mapping[str, Any] | None"

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
_MANGLED_URL = re.compile(r"\s*([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+:[/\\]")
_LOCAL_URL = re.compile(r"(file|local)://(localhost(?=/))?")


def resolve(
    location: Location, storage_options: Options = None, use: hooks.Use = "read"
) -> tuple[Store, str]:
    """The store that a path or URL lies on, and its path there. Nothing is contacted yet."""
    store, path = _parse(location, storage_options)
    if hooks.observer and (stand_in := hooks.observer.stand_in(store.describe(path), use)):
        return LocalStore(), local_path(stand_in)
    return store, path


def describe(location: Location) -> str:
    """A location as an observer is told of it: one spelling for each place, with no secrets."""
    store, path = _parse(location, None)
    return store.describe(path)


def _parse(location: Location, storage_options: Options) -> tuple[Store, str]:
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL, not a {type(location).__name__}.")
    is_url_object = "://" in str(location)  # some path classes stand for URLs
    text = str(location) if is_url_object else os.fsdecode(location)
    if not text:
        raise ValueError('The path is empty. Name a location, or "." for the current directory.')
    if local := _LOCAL_URL.match(text):
        path = text[local.end() :]
        return LocalStore(), local_path(unescape(path) if local[1] == "file" else path)
    if not _URL.match(text):
        if _MANGLED_URL.match(text):
            raise ValueError(
                f"The path that starts with {text.partition(':')[0] + ':'!r} looks like a URL that "
                "has lost a slash, as pathlib makes it, or gained a space. Pass a URL as a string. "
                'For a local path of this name, put "./" before it.'
            )
        return LocalStore(), local_path(text)
    from safeckpt.storage.remote import open_remote  # fsspec is slow to import

    return open_remote(text, storage_options)
