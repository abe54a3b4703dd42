"""The clients of one store in one process."""

import contextlib
from collections.abc import Iterator

import fsspec

from safeckpt.storage.cloud.address import Address
from safeckpt.storage.cloud.base import connecting
from safeckpt.storage.cloud.client import Client, is_remote


class Clients:
    """Each request has a client of its own, so that they run at once and a broken one is dropped.

    But a file system may keep its files on its instance. So an unknown one is used as fsspec
    hands it out, by one request at a time, until a new instance is seen to have the same files.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._idle: list[Client] = []
        self._only: Client | None = None
        with connecting(address) as kind:
            self._is_settled = address.chained or is_remote(kind)
        if not self._is_settled:
            self._only = self._connect(fresh=False)

    def borrow(self) -> Client:
        try:
            return self._only or self._idle.pop()
        except IndexError:
            return self._connect(fresh=True)

    def give_back(self, client: Client) -> None:
        if client is not self._only:
            self._idle.append(client)

    def drop_idle(self) -> None:
        """What broke one connection has likely broken those that were waiting."""
        self._idle.clear()

    @contextlib.contextmanager
    def use(self) -> Iterator[Client]:
        client = self.borrow()
        try:
            with client.lock:
                client.forget()
                yield client
        except (FileNotFoundError, NotADirectoryError):
            self.give_back(client)
            raise
        except Exception:
            self.drop_idle()
            raise
        self.give_back(client)

    def saw_file(self, path: str) -> None:
        if not self._is_settled:
            with contextlib.suppress(Exception):
                client = self._connect(fresh=True)
                if client.info(path):
                    self._idle.append(client)
                    self._only = None
                self._is_settled = True

    def _connect(self, *, fresh: bool) -> Client:
        address = self._address
        options = {**address.options, "skip_instance_cache": True} if fresh else address.options
        with connecting(address) as kind:
            if address.chained:
                fs, native = fsspec.url_to_fs(address.url, **options)
            else:  # url_to_fs would take a "::" in the path for a chain
                fs = kind(**{**kind._get_kwargs_from_urls(address.url), **options})
                native = fs._strip_protocol(address.url)
        return Client(fs, address.path, native, address.query)
