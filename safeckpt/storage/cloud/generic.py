"""Any other fsspec file system. It may have real directories, and writes that are not atomic.

Only methods that take a path literally are used: ``rm``, ``cat``, ``copy`` and the default
``mv`` expand wildcards. No call is believed because it raised nothing: its effect is looked up.
"""

import contextlib
import errno
import glob
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from safeckpt.storage.base import Content
from safeckpt.storage.cloud.base import RemoteStore
from safeckpt.storage.cloud.client import Client
from safeckpt.storage.cloud.clients import Clients
from safeckpt.storage.cloud.streams import Filler, cut
from safeckpt.storage.local import NO_RENAME
from safeckpt.storage.retries import TransientError
from safeckpt.storage.staging import Leftovers, staged_path

T = TypeVar("T")

_WRITE_SIZE = 4 << 20
#: How much of a replaced file is read back. It starts with a header that no other has.
_HEAD_SIZE = 64 << 10


class GenericStore(RemoteStore):
    threads = removal_threads = 4  # each has a client, and each open file a buffer

    def identity(self, path: str) -> Hashable:
        address = self._address
        known: object = address.protocol
        with contextlib.suppress(ImportError, ValueError):
            known = fsspec.get_filesystem_class(address.protocol)  # ssh:// is sftp://
        server = [str(address.options.get(name)) for name in ("host", "port", "endpoint")]
        return self.describe(path) if address.chained else (known, *server, path)

    def names(self, directory: str) -> list[str]:
        try:
            return sorted(
                self._request(
                    "list", directory, lambda: self._find(directory, lambda c: c.entries(directory))
                )
            )
        except FileNotFoundError:
            return []

    def make_directory(self, path: str) -> None:
        self._request("create", path, lambda: self._use(lambda c: c.make_directory(path)))

    def write(self, path: str, size: int, content: Content) -> None:
        try:
            self._retry(lambda: self._stream(path, size, content))
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(path)
            raise

    def publish(self, path: str, size: int, content: Content) -> None:
        staged, old = staged_path(path), self._request("write", path, lambda: self._info(path))
        if old and old["type"] == "directory":  # a rename would move the file into it
            raise IsADirectoryError(f"{self.describe(path)} is a directory. Name a file.")
        leftovers = Leftovers(self, path, self._glance)

        def stage_and_rename() -> bool | None:
            self._stream(staged, size, content)  # again, as a rename without a reply may be done
            return self._rename(staged, path)

        try:
            renamed = self._retry(stage_and_rename)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(staged)
            raise
        # From here on the staged file marks a new file as unfinished, and outlives a crash in the
        # replacement of an old one.
        try:
            if renamed is False:  # HDFS renames onto no other file
                self.remove(path)
                renamed = self._retry(lambda: self._rename(staged, path, again=True))
            if not renamed:
                self._overwrite(staged, path, size, content)
        except BaseException:
            if not old:
                with contextlib.suppress(OSError):
                    self.remove(path)
                    self.remove(staged)
            raise
        if not renamed:
            with contextlib.suppress(PermissionError):
                self.remove(staged)
        leftovers.remove()

    def duplicate(self, source: str, path: str) -> bool:
        try:
            return self._transfer("cp_file", source, path) and self.size(path) == self.size(source)
        except OSError:
            return False

    def remove_directory(self, path: str) -> None:
        if not self.names(path):  # on some file systems, rmdir takes the files along
            self._request("remove", path, lambda: self._use(lambda c: c.remove_directory(path)))

    def _size(self, path: str) -> int:
        info = self._find(path, lambda client: client.fs.info(client.locate(path)))
        if info["type"] == "directory":
            raise FileNotFoundError(path)
        if info.get("size") is None:
            raise OSError("the server does not tell the file's size")
        self._clients.saw_file(path)
        return int(info["size"])

    def _get(self, path: str, offset: int, filler: Filler) -> None:
        def get(client: Client) -> None:
            for start in range(offset, offset + filler.size, self.read_size):
                end = min(start + self.read_size, offset + filler.size)
                data = client.read(path, start, end)
                if len(data) > end - start:  # a web server that ignores ranges sends everything
                    filler.feed(data[start : offset + filler.size])
                    return
                filler.feed(data)
                if len(data) < end - start:
                    return

        self._find(path, get)

    def _delete(self, path: str) -> None:
        def delete(client: Client) -> None:
            try:
                client.fs.rm_file(client.locate(path))
            except NotImplementedError:
                if set("*?[") & set(path):  # all that is left would take it for a pattern
                    raise
                client.fs.rm(client.locate(path))
            except Exception:  # FTP refuses to delete a missing file as it does a forbidden one
                client.fs.info(client.locate(path))
                raise

        self._find(path, delete)

    def _stream(self, path: str, size: int, content: Content) -> None:
        """One attempt to write a file. The content's own errors pass unchanged."""
        client = self._attempt("write", path, lambda: self._clients.borrow())

        def step(call: Callable[..., T], *arguments: Any) -> T:
            try:
                with client.lock:
                    return self._attempt("write", path, lambda: call(*arguments))
            except OSError:
                self._clients.drop_idle()
                raise

        file = step(client.fs.open, client.locate(path), "wb")
        try:
            for part in cut(content(), size, _WRITE_SIZE):
                step(file.write, part.read())
            step(file.close)
        except BaseException:
            with client.lock:
                _abandon(file)
            raise
        self._clients.give_back(client)
        info = self._attempt("write", path, lambda: self._info(path))  # SFTP's close hides errors
        if not info or info.get("size") not in (size, None):
            raise self._unstored(path)
        self._clients.saw_file(path)

    def _rename(self, staged: str, path: str, *, again: bool = False) -> bool | None:
        """None if there is no rename, and False if it did nothing in silence."""

        def exists(file: str) -> bool:
            return self._attempt("write", path, lambda: self._info(file)) is not None

        try:
            if (not again or exists(staged)) and not self._transfer("mv", staged, path):
                return None
        except FileNotFoundError:  # another save took it for a leftover
            raise self._unstored(path) from None
        if exists(staged):
            return False
        if not exists(path):
            raise self._unstored(path)
        return True

    def _overwrite(self, staged: str, path: str, size: int, content: Content) -> None:
        def is_done() -> bool:
            if not self.is_file(path) or self.size(path) != size:
                return False
            return self.read(path, 0, len(head)) == head

        def stream() -> None:
            self._stream(path, size, content)
            if not is_done():
                raise self._unstored(path)

        head = self.read(staged, 0, min(size, _HEAD_SIZE))
        if not (self._retry(lambda: self._transfer("cp_file", staged, path)) and is_done()):
            self._retry(stream)

    def _transfer(self, method: str, source: str, path: str) -> bool:
        """One attempt to rename or copy a file, if the file system has a way of its own."""

        def transfer(client: Client) -> bool:
            if method == "mv" and type(client.fs).mv is AbstractFileSystem.mv:
                return False
            try:
                getattr(client.fs, method)(client.locate(source), client.locate(path))
            except NotImplementedError:
                return False
            except OSError as error:
                # fsspec's own mv, which others may call, takes a name like run[1] for a pattern.
                is_pattern = isinstance(error, FileNotFoundError) and glob.has_magic(source)
                is_lacking = error.errno is None and "unsupported" in str(error).lower()  # SFTP
                if error.errno not in {*NO_RENAME, errno.EEXIST} and not (is_pattern or is_lacking):
                    raise
                return False
            return True

        return self._attempt("write", path, lambda: self._use(transfer))

    def _unstored(self, path: str) -> TransientError:
        reason = "the store reported no error, but does not hold the file as it was sent"
        return TransientError(f"Could not write {self.describe(path)}: {reason}.")

    def _glance(self, directory: str) -> list[str]:
        """A listing that nothing rests on, so it is neither repeated nor confirmed."""
        return list(
            self._attempt("list", directory, lambda: self._use(lambda c: c.entries(directory)))
        )

    def _info(self, path: str) -> dict[str, Any] | None:
        return self._use(lambda client: client.info(path))

    def _find(self, path: str, request: Callable[[Client], T]) -> T:
        """A request whose ``FileNotFoundError`` will be acted on."""
        with self._clients.use() as client:
            try:
                return request(client)
            except FileNotFoundError as error:
                client.confirm_missing(path, error)
                raise

    def _use(self, request: Callable[[Client], T]) -> T:
        with self._clients.use() as client:
            return request(client)

    @property
    def _clients(self) -> Clients:
        return self._per_process("clients", lambda: Clients(self._address))


def _abandon(file: Any) -> None:
    """Closing a buffered file, or collecting it, would publish what it has got so far."""
    with contextlib.suppress(Exception):
        if isinstance(file, AbstractBufferedFile):
            try:
                file.discard()
            finally:
                file.closed = True
        else:
            file.close()
