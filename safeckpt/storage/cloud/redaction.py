"""Keeps credentials out of the text that clients and servers put in their errors."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

#: How the name of a parameter or a variable ends when its value is a secret.
SECRET_NAME = r"(?:sig|signature|token|secret|password|passwd|pwd|key|key_?id|credentials?|auth)"

_HIDDEN = "***"
#: Any other option may be a secret: each file system has names of its own for them.
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "account_name", "project", "profile", "host"}
_SECRET_VARIABLE = re.compile(rf"(AWS|AZURE|GOOGLE|FSSPEC|HF)_\w*({SECRET_NAME}|STRING)", re.I)
_USERINFO = re.compile(r"(?<=://)(?:[^/\s]*|[^/:@\s]*:(?!\d+/)[^@\s]*)@")
_ASSIGNMENT = re.compile(rf"(?<=[?&;])([\w.-]*{SECRET_NAME}=)([^&;\s'\"]+)", re.I)


def hide_in_urls(text: str) -> str:
    return _ASSIGNMENT.sub(rf"\1{_HIDDEN}", _USERINFO.sub("", text))


def redact(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Hide whatever the URL, the options and the environment hold as credentials."""
    secrets = {*_inside(url), *_in_options(options)}
    for name, value in os.environ.copy().items():
        if _SECRET_VARIABLE.fullmatch(name):
            secrets.update([value, *_inside(value)])
    spellings = {
        spelling
        for secret in filter(None, secrets)
        for spelling in (secret, quote(secret, safe=""), unquote(secret), repr(secret)[1:-1])
    }
    for secret in sorted(spellings, key=len, reverse=True):
        edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""  # or it shreds other words
        text = re.sub(edge + re.escape(secret) + edge, _HIDDEN, text)
    return hide_in_urls(text)


def _in_options(value: object, public: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _in_options(item, name in _PUBLIC_OPTIONS)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _in_options(item)
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, str):
        yield from _inside(value)
        if not public:
            yield value


def _inside(text: str) -> Iterator[str]:
    """The secrets within a URL, a signature's parameters, a connection string or a header."""
    for userinfo in _USERINFO.findall(text):
        yield from userinfo.removesuffix("@").split(":", 1)
    for _, value in _ASSIGNMENT.findall("?" + text):
        yield value
    if text.startswith(("Bearer ", "Basic ")):
        yield text.partition(" ")[2]
