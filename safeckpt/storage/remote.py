"""Chooses the store for an fsspec URL. The stores themselves are in ``cloud/``."""

# Event loops resolve host names in a thread pool, whose module sets an exit hook when it is first
# imported. Hooks run last to first, so this one must come before any that waits for a save.
import concurrent.futures.thread  # noqa: F401
import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import fsspec

from safeckpt.storage.base import Store
from safeckpt.storage.cloud.address import Address
from safeckpt.storage.cloud.azure import AzureStore
from safeckpt.storage.cloud.client import derives_from
from safeckpt.storage.cloud.gcs import GcsStore
from safeckpt.storage.cloud.generic import GenericStore
from safeckpt.storage.cloud.s3 import S3Store
from safeckpt.storage.local import LocalStore, local_path
from safeckpt.storage.paths import unescape


def open_remote(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Store, str]:
    """The store that a URL lies on, and its path there. Its client is made at first use."""
    address = Address.parse(url, storage_options)
    if address.chained:
        return GenericStore(address), address.path
    if address.protocol in ("file", "local"):  # it was behind a cache
        path = address.show(address.path).partition("://")[2]
        return LocalStore(), local_path(unescape(path) if address.protocol == "file" else path)
    served_by = _file_system(address.protocol)
    for kind in (S3Store, GcsStore, AzureStore):
        if address.protocol in kind.protocols:
            fits = served_by is None or derives_from(served_by, kind.package)
        else:  # a second endpoint under a name of its own, such as r2://
            fits = served_by is not None and _only_presets_options(served_by, kind.package)
        if fits:
            return kind(address), address.path
    return GenericStore(address), address.path


def _file_system(protocol: str) -> type | None:
    """The class that serves a protocol, unless that takes importing a cloud's slow package."""
    if protocol not in (*S3Store.protocols, *GcsStore.protocols, *AzureStore.protocols):
        with contextlib.suppress(ImportError, ValueError):  # the first request will say so
            fsspec.get_filesystem_class(protocol)
    found: type | None = fsspec.registry.get(protocol)
    return found


def _only_presets_options(kind: type, package: str) -> bool:
    """Our requests pass by the file system's methods, so it must not have changed any."""
    own = itertools.takewhile(lambda base: base.__module__.split(".")[0] != package, kind.__mro__)
    return derives_from(kind, package) and not any(
        hasattr(value, "__get__") and not name.startswith("__")
        for base in own
        for name, value in vars(base).items()
    )
