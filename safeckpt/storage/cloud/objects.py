"""Object stores: no directories, and a file appears whole or not at all.

Requests go to the client underneath the fsspec file system, which supplies its options and
credentials. The file system's own methods expand wildcards, upload parts one after another, and
report some failures as missing files.
"""

import asyncio
import contextlib
import errno
import functools
import math
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import Any, ClassVar, TypeVar

from safeckpt.storage import retries
from safeckpt.storage.base import Content, join, may_pass, split
from safeckpt.storage.cloud.address import Address
from safeckpt.storage.cloud.base import RemoteStore, connecting
from safeckpt.storage.cloud.failures import rejects_credentials
from safeckpt.storage.cloud.streams import Body, cut
from safeckpt.threads import parallel_map

T = TypeVar("T")

PART_SIZE = 8 << 20
#: How many parts of that size all the uploads of a store hold between them.
PARTS_IN_FLIGHT = 8
#: An attempt may take this many seconds, and one more for each ``_SLOWEST`` bytes.
TIMEOUT = 60.0
_SLOWEST = 100_000
_MOST_PARTS = 10_000
#: An upload of a single file that began this many seconds ago was that of a killed job.
ABANDONED_AFTER = 24 * 3600.0
#: The pause before each new client for refused credentials, in first pauses of a retry.
_RENEWALS = (0, 4, 20)

#: An object that exists only while a file is being uploaded in parts.
_SCAFFOLD = re.compile(r"\.(?P<name>.+)\.safeckpt-upload(?P<part>-[0-9a-f-]+)?")


def scaffold(path: str, part: str = "") -> str:
    directory, name = split(path)
    return join(directory, f".{name}.safeckpt-upload{part and '-'}{part}")


class ObjectStore(RemoteStore):
    stages = False

    protocols: ClassVar[tuple[str, ...]]
    #: The fsspec package that serves them, and our extra that installs it.
    package: ClassVar[str]
    extra: ClassVar[str]

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        if address.path == "/":
            raise ValueError(f"{address.prefix} names no bucket. Write {address.prefix}bucket/run.")
        self._options = {**self._options_in_url(), **address.options}

    def identity(self, path: str) -> Hashable:
        return self.package, self._server(), path

    def size(self, path: str) -> int:
        try:
            return super().size(path)
        except PermissionError:
            if not self._is_unlisted(path):
                raise
        raise FileNotFoundError(errno.ENOENT, "No such file", self.describe(path))

    def names(self, directory: str) -> list[str]:
        return [name for name in self._all_names(directory) if name and not _is_scaffold(name)]

    def make_directory(self, path: str) -> None:
        """There are none to make, and a bucket is the user's to create."""

    def write(self, path: str, size: int, content: Content) -> None:
        if size <= PART_SIZE:
            self._upload(path, size, content)
            return
        # Unfinished uploads show in no listing, and not every server finds them by prefix. After
        # a crash, this marker makes the directory visible and names the upload.
        marker = scaffold(path)
        self._request("write", path, lambda: self._put(marker, Body([memoryview(b"\n")])))
        try:
            self._upload(path, size, content)
        finally:
            with contextlib.suppress(OSError):  # then it goes with its directory
                self._remove_scaffold(marker)

    def publish(self, path: str, size: int, content: Content) -> None:
        self._upload(path, size, content)
        if size > PART_SIZE:
            before = time.time() - ABANDONED_AFTER
            with contextlib.suppress(OSError):
                self._attempt("clean up", path, lambda: self._abort_older(path, before))

    def _upload(self, path: str, size: int, content: Content) -> None:
        part_size = max(PART_SIZE, math.ceil(size / _MOST_PARTS))
        parts = cut(content(), size, part_size)
        if size <= part_size:
            with self._slots, next(parts) as body:
                self._request("write", path, lambda: self._put(path, body))
            return
        upload = self._request("write", path, lambda: self._begin(path))
        try:
            tags = self._send_parts(path, upload, parts, math.ceil(size / part_size), part_size)
            self._request("write", path, lambda: self._complete(path, upload, tags))
        except BaseException:
            with contextlib.suppress(OSError):
                self._request("write", path, lambda: self._abort(path, upload))
            raise

    def duplicate(self, source: str, path: str) -> bool:
        try:
            size = self.size(source)
            self._attempt("write", path, lambda: self._copy(source, path, size))
        except OSError:  # too large, not allowed or not offered: sending the bytes will do
            return False
        return True

    def remove_directory(self, path: str) -> None:
        names = self._all_names(path)
        scaffolds = [join(path, name) for name in names if _is_scaffold(name)]
        parallel_map(self._remove_scaffold, scaffolds, self.threads)
        if "" in names and len(names) == len(scaffolds) + 1:
            self.remove(path + "/")  # the empty object that consoles make for a folder

    def _send_parts(
        self, path: str, upload: Any, parts: Iterator[Body], count: int, part_size: int
    ) -> list[Any]:
        numbered, turn = enumerate(parts, 1), threading.Lock()
        tags: dict[int, Any] = {}

        def send_next(_: int) -> None:
            with self._slots:
                with turn:
                    number, body = next(numbered, (0, None))
                if body is None:  # the content failed in another thread
                    return
                with body:
                    tags[number] = self._request(
                        "write", path, lambda: self._put_part(path, upload, number, body)
                    )

        parallel_map(send_next, range(count), PARTS_IN_FLIGHT * PART_SIZE // part_size)
        return [tags[number + 1] for number in range(count)]

    def _remove_scaffold(self, path: str) -> None:
        directory, name = split(path)
        if (found := _SCAFFOLD.fullmatch(name)) and not found["part"]:
            file = join(directory, found["name"])
            # Without the right to do so, the bucket's lifecycle rules are all that is left.
            with contextlib.suppress(PermissionError, FileNotFoundError):
                self._request("clean up", file, lambda: self._abort_all(file))
        self.remove(path)

    def _is_unlisted(self, path: str) -> bool:
        """To credentials that are limited to a prefix, a missing file is a forbidden one."""

        def is_absent(suffix: str) -> bool:
            bucket, key = self._locate(path)
            return key not in self._list(bucket, key + suffix, None)[0]

        for suffix in ("", "/"):  # the second is for the very directory that they are limited to
            try:
                return self._request("list", path, functools.partial(is_absent, suffix))
            except OSError as error:  # S3 Express takes only the second
                if may_pass(error):
                    raise
        return False

    def _all_names(self, directory: str) -> list[str]:
        names: set[str] = set()
        token: str | None = None

        def next_page() -> tuple[list[str], str | None]:
            bucket, key = self._locate(directory)
            prefix = key and key + "/"
            keys, following = self._list(bucket, prefix, token)
            return [key.removeprefix(prefix).rstrip("/") for key in keys], following

        while True:
            page, token = self._request("list", directory, next_page)
            names.update(page)
            if not token:
                return sorted(names)

    def _attempt(self, action: str, path: str, request: Callable[[], T]) -> T:
        def renewing() -> T:
            """A client reads its credentials once, and a login tool may have replaced them."""
            made: list[Any] = self._per_process("client", list)
            for pause in _RENEWALS:
                used = made[:1]
                try:
                    return request()
                except Exception as error:
                    if not rejects_credentials(error):
                        raise
                time.sleep(pause * retries.FIRST_PAUSE)
                with self._per_process("connecting", threading.Lock):
                    if not used or (made and made[0] is used[0]):
                        made.clear()
            return request()

        return super()._attempt(action, path, renewing)

    @property
    def _slots(self) -> threading.Semaphore:
        return self._per_process("slots", lambda: threading.Semaphore(PARTS_IN_FLIGHT))

    @property
    def _fs(self) -> Any:
        made: list[Any] = self._per_process("client", list)
        with self._per_process("connecting", threading.Lock):
            if not made:
                with connecting(self._address, self.extra) as kind:
                    fresh = {"skip_instance_cache": True, "use_listings_cache": False}
                    made.append(self._connect(kind, {**self._options, **fresh}))
            return made[0]

    def _wait(self, request: Callable[[Any], Awaitable[T]], size: int = 0) -> T:
        """Run a request on the client's event loop. Clients put no limit on a stalled upload."""
        fs = self._fs

        async def limited() -> T:
            return await asyncio.wait_for(request(fs), TIMEOUT + size / _SLOWEST)

        future = asyncio.run_coroutine_threadsafe(limited(), fs.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C
            del future  # its exception refers to this frame

    def _locate(self, path: str) -> tuple[str, str]:
        """The bucket and the key."""
        bucket, _, key = path[1:].partition("/")
        return bucket, key

    def _options_in_url(self) -> dict[str, Any]:
        if self._address.userinfo or self._address.query:
            raise ValueError(
                f"{self.describe(self._address.path)} has credentials in its URL, in a form that "
                "this store does not take. Pass them in storage_options."
            )
        return {}

    @abstractmethod
    def _server(self) -> str:
        """What tells it from another server with such a bucket. Nothing is contacted."""

    @abstractmethod
    def _connect(self, kind: Any, options: dict[str, Any]) -> Any:
        """Make the fsspec file system."""

    @abstractmethod
    def _list(self, bucket: str, prefix: str, token: str | None) -> tuple[list[str], str | None]:
        """One page of keys and common prefixes, and the token of the next."""

    @abstractmethod
    def _put(self, path: str, body: Body) -> None: ...

    @abstractmethod
    def _copy(self, source: str, path: str, size: int) -> None: ...

    @abstractmethod
    def _begin(self, path: str) -> Any:
        """Start an upload in parts, and return what the calls below know it by."""

    @abstractmethod
    def _put_part(self, path: str, upload: Any, number: int, body: Body) -> Any:
        """Send one part, and return its tag."""

    @abstractmethod
    def _complete(self, path: str, upload: Any, tags: list[Any]) -> None:
        """Make the file appear. It is called again if its reply is lost."""

    @abstractmethod
    def _abort(self, path: str, upload: Any) -> None:
        """Drop the parts of one upload, and leave any file at ``path`` as it is."""

    @abstractmethod
    def _abort_all(self, path: str) -> None:
        """Drop the parts of every unfinished upload to a path that nobody writes any more."""

    @abstractmethod
    def _abort_older(self, path: str, before: float) -> None:
        """Drop the parts of the unfinished uploads to a path that began before that time."""


def host_of(endpoint: str | None, cloud: str) -> str:
    """One spelling for each endpoint, and none for those of the cloud itself."""
    host = (endpoint or cloud).lower().rpartition("://")[2].partition("/")[0]
    return "" if host.endswith(cloud) else host.replace("localhost", "127.0.0.1")


def _is_scaffold(name: str) -> bool:
    return _SCAFFOLD.fullmatch(name) is not None
