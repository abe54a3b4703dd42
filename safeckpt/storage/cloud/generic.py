"""Any other fsspec file system. It may have real directories, and writes that are not atomic.

Only methods that take a path literally are used: ``rm``, ``cat``, ``copy`` and the default
``mv`` expand wildcards.
"""

import contextlib
import errno
import glob
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from safeckpt.storage.base import Content
from safeckpt.storage.cloud.base import RemoteStore
from safeckpt.storage.cloud.streams import Filler, cut
from safeckpt.storage.local import NO_RENAME
from safeckpt.storage.retries import TransientError
from safeckpt.storage.staging import staged_path

T = TypeVar("T")

_WRITE_SIZE = 4 << 20


class GenericStore(RemoteStore):
    threads = removal_threads = 4  # each has a client, and each open file a buffer

    def names(self, directory: str) -> list[str]:
        def names(client: _Client) -> list[str]:
            try:
                entries = client.fs.ls(client.locate(directory), detail=True)
            except KeyError:  # memory://, when another thread removes a file meanwhile
                raise TransientError("the directory changed") from None
            itself = client.locate(directory).strip("/")
            paths = {entry["name"].strip("/") for entry in entries} - {itself}
            return sorted(path.rpartition("/")[2] for path in paths)

        try:
            return self._request("list", directory, lambda: self._use(names))
        except FileNotFoundError:
            return []

    def make_directory(self, path: str) -> None:
        def make(client: _Client) -> None:
            with contextlib.suppress(NotImplementedError, FileExistsError):
                client.fs.makedirs(client.locate(path), exist_ok=True)

        self._request("create", path, lambda: self._use(make))

    def write(self, path: str, size: int, content: Content) -> None:
        try:
            self._retry(lambda: self._stream(path, size, content))
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(path)
            raise

    def publish(self, path: str, size: int, content: Content) -> None:
        staged = staged_path(path)
        is_new = not self.is_file(path)
        if is_new and self.names(path):  # a rename would move the file into it
            raise IsADirectoryError(f"{self.describe(path)} is a directory. Name a file.")

        def stage_and_rename() -> bool:
            self._stream(staged, size, content)  # again, as a rename without a reply may be done
            return self._attempt("write", path, lambda: self._transfer("mv", staged, path))

        try:
            if self._retry(stage_and_rename):
                return
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(staged)
            raise
        # With no rename, the staged file marks a new file as unfinished, and outlives a crash in
        # the replacement of an old one.
        try:
            if not self._request("write", path, lambda: self._transfer("cp_file", staged, path)):
                self._retry(lambda: self._stream(path, size, content))
        except BaseException:
            if is_new:
                with contextlib.suppress(OSError):
                    self.remove(path)
                    self.remove(staged)
            raise
        self.remove(staged)

    def duplicate(self, source: str, path: str) -> bool:
        try:
            return self._attempt("write", path, lambda: self._transfer("cp_file", source, path))
        except OSError:
            return False

    def remove_directory(self, path: str) -> None:
        def remove(client: _Client) -> None:
            with contextlib.suppress(NotImplementedError, FileNotFoundError):
                client.fs.rmdir(client.locate(path))

        if not self.names(path):  # on some file systems, rmdir takes the files along
            self._request("remove", path, lambda: self._use(remove))

    def _size(self, path: str) -> int:
        info = self._use(lambda client: client.fs.info(client.locate(path)))
        if info["type"] == "directory":
            raise FileNotFoundError(path)
        if info.get("size") is None:
            raise OSError("the server does not tell the file's size")
        return int(info["size"])

    def _get(self, path: str, offset: int, filler: Filler) -> None:
        def get(client: _Client) -> None:
            for start in range(offset, offset + filler.size, self.read_size):
                end = min(start + self.read_size, offset + filler.size)
                data = client.fs.cat_file(client.locate(path), start=start, end=end)
                if len(data) > end - start:  # a web server that ignores ranges sends everything
                    filler.feed(data[start : offset + filler.size])
                    return
                filler.feed(data)

        self._use(get)

    def _delete(self, path: str) -> None:
        def delete(client: _Client) -> None:
            try:
                client.fs.rm_file(client.locate(path))
            except NotImplementedError:
                if set("*?[") & set(path):  # all that is left would take it for a pattern
                    raise
                client.fs.rm(client.locate(path))

        self._use(delete)

    def _stream(self, path: str, size: int, content: Content) -> None:
        """One attempt to write a file. The content's own errors pass unchanged."""
        client = self._attempt("write", path, self._borrow)
        file = self._attempt("write", path, lambda: client.fs.open(client.locate(path), "wb"))
        try:
            for part in cut(content(), size, _WRITE_SIZE):
                self._attempt("write", path, lambda: file.write(part.read()))  # noqa: B023
            self._attempt("write", path, file.close)
        except BaseException:
            _abandon(file)
            raise
        self._idle.append(client)

    def _transfer(self, method: str, source: str, path: str) -> bool:
        """Rename or copy a file, if the file system has a way of its own to do so."""

        def transfer(client: _Client) -> bool:
            if method == "mv" and type(client.fs).mv is AbstractFileSystem.mv:
                return False
            try:
                getattr(client.fs, method)(client.locate(source), client.locate(path))
            except NotImplementedError:
                return False
            except OSError as error:
                # fsspec's own mv, which others may call, takes a name like run[1] for a pattern.
                is_pattern = isinstance(error, FileNotFoundError) and glob.has_magic(source)
                if error.errno not in {*NO_RENAME, errno.EEXIST} and not is_pattern:
                    raise
                return False
            return True

        return self._use(transfer)

    @property
    def _idle(self) -> "list[_Client]":
        return self._per_process("idle", list)

    def _use(self, request: "Callable[[_Client], T]") -> T:
        """Few clients are thread-safe, so each request has its own. One that fails is dropped."""
        client = self._borrow()
        try:
            result = request(client)
        except (FileNotFoundError, NotADirectoryError):
            self._idle.append(client)
            raise
        self._idle.append(client)
        return result

    def _borrow(self) -> "_Client":
        try:
            client = self._idle.pop()
        except IndexError:
            return self._connect()
        client.fs.invalidate_cache()
        client.fs.dircache.clear()
        return client

    def _connect(self) -> "_Client":
        address = self._address
        options = {**address.options, "skip_instance_cache": True}
        with self._connecting() as kind:
            if address.chained:
                fs, native = fsspec.url_to_fs(address.url, **options)
            else:  # url_to_fs would take a "::" in the path for a chain
                fs = kind(**{**kind._get_kwargs_from_urls(address.url), **options})
                native = fs._strip_protocol(address.url)
        return _Client(fs, address.path, native, address.query)


class _Client:
    """A file system, and its names for our paths, learnt from its name for one of them."""

    def __init__(self, fs: Any, path: str, native: str, query: str) -> None:
        self.fs = fs
        self._query = query if native.endswith(query) else ""
        ours = path.rstrip("/").split("/")[1:]
        theirs = native.removesuffix(self._query).rstrip("/").split("/") if native else []
        while ours and theirs and ours[-1] == theirs[-1]:
            del ours[-1], theirs[-1]
        self._dropped, self._head = len(ours), theirs

    def locate(self, path: str) -> str:
        tail = path.rstrip("/").split("/")[1 + self._dropped :]
        return ("/".join(self._head + tail) or str(self.fs.root_marker)) + self._query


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
