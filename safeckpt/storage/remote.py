"""Chooses the store for an fsspec URL. The stores themselves are in ``cloud/``."""

# Event loops resolve host names in a thread pool, whose module sets an exit hook when it is first
# imported. Hooks run last to first, so this one must come before any that waits for a save.
import concurrent.futures.thread  # noqa: F401
from collections.abc import Mapping
from typing import Any

import fsspec

from safeckpt.storage.base import Store
from safeckpt.storage.cloud.address import Address
from safeckpt.storage.cloud.azure import AzureStore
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
    for kind in (S3Store, GcsStore, AzureStore):
        if address.protocol in kind.protocols and _is_served_by(address.protocol, kind.package):
            return kind(address), address.path
    return GenericStore(address), address.path


def _is_served_by(protocol: str, package: str) -> bool:
    """False if the user has registered a file system of another make under this name."""
    registered = fsspec.registry.get(protocol)
    return registered is None or any(
        base.__module__.partition(".")[0] == package for base in registered.__mro__
    )
