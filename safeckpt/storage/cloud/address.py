"""Takes a URL apart, so that its credentials are never part of a path."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from safeckpt.storage.cloud.redaction import SECRET_NAME, hide_in_urls

_SCHEME = r"[A-Za-z][\w+.-]+"
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_CACHE = re.compile(rf"(?:{'|'.join(_CACHES)})(?:://)?::")
_URL = re.compile(
    rf"(?P<prefix>(?:{_SCHEME}::)*(?P<protocol>{_SCHEME})://)"
    rf"(?P<rest>.*?)(?P<inner>::(?:{_SCHEME}::)*{_SCHEME}://.*)?",
    re.DOTALL,
)
# A password may hold a slash, as S3's secrets do; a port or an ARN does not start one.
_USERINFO = re.compile(r"(?:[^/]*|(?!arn:)[^/:@]*:(?!\d+/)[^@]*)@")
# These are followed by "container@account", which is no secret.
_CONTAINER_AT = re.compile(r"(az|abfss?)://[^/:@]*@")
_QUERY = re.compile(rf"\?(?:[^?&]*&)*[\w.-]*{SECRET_NAME}=.*", re.IGNORECASE | re.DOTALL)


@dataclasses.dataclass(frozen=True, repr=False)
class Address:
    """The URL is ``prefix + userinfo + path[1:] + query + inner``."""

    protocol: str
    prefix: str
    #: With its "@".
    userinfo: str
    #: Starts with a slash, and then the bucket or the host.
    path: str
    #: With its "?". Anywhere but on the web, a "?" that brings no credential is part of the path.
    query: str
    #: In a chain such as ``zip://a::s3://b/c.zip``, the part from "::" on.
    inner: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, url: str, storage_options: Mapping[str, Any] | None) -> "Address":
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise TypeError(f"storage_options must be a mapping, not a {kind}.")
        # A cache would serve a checkpoint that is gone, or an old version of a file.
        url = _CACHE.sub("", url)
        options = {k: v for k, v in (storage_options or {}).items() if k not in _CACHES}
        parts = _URL.fullmatch(url)
        if parts is None:
            raise ValueError(f"{hide_in_urls(url)} is not a URL like s3://bucket/run.")
        prefix, protocol, rest = parts["prefix"], parts["protocol"], parts["rest"]
        if protocol in ("http", "https"):
            query = "".join(rest.partition("?")[1:])
        else:
            query = found[0] if (found := _QUERY.search(rest)) else ""
        rest = rest.removesuffix(query)
        found = None if _CONTAINER_AT.match(url) else _USERINFO.match(rest)
        userinfo = found[0] if found else ""
        rest = rest.removeprefix(userinfo)
        if rest.startswith("/") and not userinfo:
            prefix += "/"
        inner = parts["inner"] or ""
        if not inner and "::" not in prefix and isinstance(options.get(protocol), Mapping):
            options = {**options.pop(protocol), **options}  # as they are given for a chain
        return cls(protocol, prefix, userinfo, "/" + rest.strip("/"), query, inner, options)

    @property
    def chained(self) -> bool:
        return bool(self.inner) or "::" in self.prefix

    @property
    def url(self) -> str:
        """With credentials: for the client alone."""
        return f"{self.prefix}{self.userinfo}{self.path[1:]}{self.query}{self.inner}"

    def show(self, path: str) -> str:
        """The URL of a path, without credentials."""
        return f"{self.prefix}{path[1:]}{hide_in_urls(self.inner)}"
