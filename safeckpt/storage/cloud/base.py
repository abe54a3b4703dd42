"""What all stores behind a URL share: clients made late, clean errors, retries, checked reads."""

import contextlib
import functools
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import fsspec
import fsspec.asyn

from safeckpt.storage.base import ReadInto, Store
from safeckpt.storage.cloud.address import Address
from safeckpt.storage.cloud.failures import answer, diagnose
from safeckpt.storage.cloud.redaction import redact
from safeckpt.storage.cloud.streams import Filler
from safeckpt.storage.retries import Retrier, TransientError

T = TypeVar("T")

_RANGE_NOT_SATISFIABLE = 416

if hasattr(os, "register_at_fork"):  # or, with fsspec 2025.3.0, a child waits on its parent's loop
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class RemoteStore(Store):
    """Subclasses supply single requests, which may raise anything."""

    threads = removal_threads = 8
    read_size = 16 << 20

    def __init__(self, address: Address) -> None:
        self._address = address
        self._retry = Retrier().run
        self._by_process: dict[int, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._address,)

    def describe(self, path: str) -> str:
        return self._address.show(path)

    def size(self, path: str) -> int:
        return self._request("read", path, lambda: self._size(path))

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[ReadInto]:
        yield functools.partial(self._read_into, path)

    def sync_directory(self, path: str) -> None:
        """What a server has acknowledged is as durable as it gets."""

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request("remove", path, lambda: self._delete(path))

    @abstractmethod
    def _size(self, path: str) -> int: ...

    @abstractmethod
    def _get(self, path: str, offset: int, filler: Filler) -> None:
        """Feed ``filler.size`` bytes from ``offset`` on, or as many of them as arrive."""

    @abstractmethod
    def _delete(self, path: str) -> None: ...

    def _read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        def read() -> bool:
            filler = Filler(buffers)
            try:
                self._get(path, offset, filler)
            except Exception as error:
                if answer(error)[0] != _RANGE_NOT_SATISFIABLE:
                    raise
            if filler.received == filler.size:
                return True
            # Short reads are silent. Only the file's size says whether it or the network is short.
            if self._size(path) < offset + filler.size:
                return False
            raise TransientError(f"{filler.received} bytes came where {filler.size} were asked for")

        if any(buffers) and not self._request("read", path, read):
            raise EOFError

    def _request(self, action: str, path: str, request: Callable[[], T]) -> T:
        return self._retry(lambda: self._attempt(action, path, request))

    def _attempt(self, action: str, path: str, request: Callable[[], T]) -> T:
        try:
            return request()
        except _UnusableError as error:
            failure = OSError(f"Could not {action} {self.describe(path)}: {error}")
        except Exception as error:
            failure = diagnose(error, action, self.describe(path), self._redact)
        # Raised out here, so that the client's exception and its credentials are not chained.
        try:
            raise failure
        finally:
            del failure  # or a reference cycle keeps the request's buffers alive

    def _redact(self, text: str) -> str:
        return redact(text, self._address.url, self._address.options)

    def _per_process(self, name: str, make: Callable[[], T]) -> T:
        """One value for each process, as neither clients nor locks survive a fork.

        A child keeps its parent's too: finalising them would disturb the parent's connections.
        """
        values = self._by_process.setdefault(os.getpid(), {})
        value: T = values[name] if name in values else values.setdefault(name, make())
        return value


@contextlib.contextmanager
def connecting(address: Address, extra: str = "") -> Iterator[Any]:
    """Gives the file system's class. A failure in here is never a missing checkpoint."""
    protocol = address.protocol
    if protocol not in fsspec.registry and protocol not in fsspec.available_protocols():
        raise _UnusableError(f"fsspec knows no {protocol}://. Check the URL's spelling.")
    try:
        yield fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = f" Install safeckpt with its extra, safeckpt[{extra}]." if extra else ""
        reason = redact(str(error), address.url, address.options).rstrip(".")
        raise _UnusableError(f"a package is missing ({reason}).{remedy}") from None
    except (FileNotFoundError, TypeError, ValueError) as error:
        reason = redact(f"{type(error).__name__}: {error}", address.url, address.options)
        raise _UnusableError(
            f"no client could be made ({reason.rstrip('.')}). Check the credentials and the other "
            "storage_options."
        ) from None


class _UnusableError(Exception):
    """No request can be sent. The message is ours, and holds no credentials."""
