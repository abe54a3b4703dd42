"""One instance of an fsspec file system, with what the well-known ones get wrong put right."""

import contextlib
import functools
import re
import threading
import weakref
from typing import Any

from fsspec.spec import AbstractFileSystem

from safeckpt.storage.base import join, split
from safeckpt.storage.cloud.failures import NoBucketError, UnconfirmedError, says_missing
from safeckpt.storage.retries import TransientError
from safeckpt.storage.staging import staged_path

_BUCKETS = ("s3fs", "gcsfs", "adlfs")
_SFTP_TIMEOUT = 60.0
_HADOOP_BUSY = re.compile(rb"(Standby|Retriable|SafeMode)Exception")


def derives_from(kind: type, *modules: str) -> bool:
    """Whether a class has a base in one of these modules or packages, which need no importing."""
    prefixes = tuple(f"{module}." for module in modules)
    return any(f"{base.__module__}.".startswith(prefixes) for base in kind.__mro__)


def is_remote(kind: type) -> bool:
    """Whether it is known to keep its files on a server, so that any instance will do."""
    own = (f"fsspec.implementations.{name}" for name in ("sftp", "ftp", "smb", "webhdfs", "http"))
    return derives_from(kind, *own, *_BUCKETS)


class Client:
    """A file system, and its names for our paths, learnt from its name for one of them."""

    def __init__(self, fs: Any, path: str, native: str, query: str) -> None:
        self.fs = fs
        #: On the instance, which several stores may share. Few are thread-safe.
        self.lock = vars(fs).setdefault("_safeckpt_lock", threading.RLock())
        #: Its ``makedirs`` would create a mistyped bucket.
        self.has_buckets = derives_from(type(fs), *_BUCKETS)
        self._query = query if native.endswith(query) else ""
        ours = path.rstrip("/").split("/")[1:]
        theirs = native.removesuffix(self._query).rstrip("/").split("/") if native else []
        while ours and theirs and ours[-1] == theirs[-1]:
            del ours[-1], theirs[-1]
        self._dropped, self._head = len(ours), theirs

        if self._is("sftp"):  # a connection that a NAT has dropped would never answer
            fs.ftp.get_channel().settimeout(_SFTP_TIMEOUT)
            weakref.finalize(self, fs.client.close).atexit = False
        if self._is("webhdfs"):
            fs.session.hooks["response"].append(_check_hadoop_reply)
        if self._is("ftp"):
            fs.dircache.use_listings_cache = True

    def _is(self, implementation: str) -> bool:
        return derives_from(type(self.fs), f"fsspec.implementations.{implementation}")

    def locate(self, path: str) -> str:
        tail = path.rstrip("/").split("/")[1 + self._dropped :]
        top = "/" if self._head else str(self.fs.root_marker)
        return ("/".join(self._head + tail) or top) + self._query

    def info(self, path: str) -> dict[str, Any] | None:
        """None if the file system says "not found", for whatever reason."""
        try:
            return dict(self.fs.info(self.locate(path)))
        except FileNotFoundError as error:
            if not says_missing(error):
                raise
        return None

    def entries(self, directory: str) -> dict[str, str]:
        """The names right inside, and the type of each."""
        native = self.locate(directory)
        try:
            entries = self.fs.ls(native, detail=True)
        except KeyError:  # memory://, when another thread removes a file meanwhile
            raise TransientError("the directory changed") from None
        # FTP gives an empty list for a listing that failed, and caches only the others.
        if not entries and self._is("ftp") and native not in self.fs.dircache:
            raise FileNotFoundError(native)
        paths = {entry["name"].strip("/"): entry["type"] for entry in entries}
        paths.pop(native.strip("/"), None)
        return {path.rpartition("/")[2]: kind for path, kind in paths.items()}

    def read(self, path: str, start: int, end: int) -> bytes:
        read = self.fs.cat_file
        if self._is("arrow"):  # its own reads the whole file, or fails, by version
            read = functools.partial(AbstractFileSystem.cat_file, self.fs)
        data: bytes = read(self.locate(path), start=start, end=end)
        return data

    def make_directory(self, path: str) -> None:
        if not self.has_buckets:
            with contextlib.suppress(NotImplementedError, FileExistsError):
                self.fs.makedirs(self.locate(path), exist_ok=True)

    def remove_directory(self, path: str) -> None:
        remove = self.fs.rm_file if self._is("webhdfs") else self.fs.rmdir  # which does nothing
        with contextlib.suppress(NotImplementedError, FileNotFoundError):
            if not self.has_buckets and self.info(path):
                remove(self.locate(path))

    def confirm_missing(self, path: str, error: FileNotFoundError) -> None:
        """Some say "not found" for any failure. Raises unless a listing bears this one out."""
        if not says_missing(error) or self._is("http"):  # a 404 is all that the web can say
            return
        missing = path
        while self.locate(parent := split(missing)[0]) != self.locate(missing):
            if self.has_buckets and parent == "/":
                raise NoBucketError
            try:
                entries = self.entries(parent)
            except FileNotFoundError:
                missing = parent
            except (PermissionError, NotADirectoryError):  # so it does tell failures apart
                return
            except (ValueError, NotImplementedError):  # above what it lists
                break
            else:
                _check_unlisted(entries, missing, is_above=missing != path)
                return
        if error.__cause__:
            raise UnconfirmedError from error
        # A store without directories may list nothing while it is empty.
        _check_unlisted(self._entries_with_probe(split(path)[0]), path, is_above=False)

    def _entries_with_probe(self, directory: str) -> dict[str, str]:
        probe = staged_path(join(directory, "probe"))
        with contextlib.suppress(FileNotFoundError):
            self.make_directory(directory)
            try:
                with self.fs.open(self.locate(probe), "wb") as file:
                    file.write(b"\n")
                self.forget()
                if split(probe)[1] in (entries := self.entries(directory)):
                    return entries
            finally:
                with contextlib.suppress(Exception):
                    self.fs.rm_file(self.locate(probe))
        raise TransientError('the store says "not found" to everything, so it may not be empty')

    def forget(self) -> None:
        self.fs.invalidate_cache()
        self.fs.dircache.clear()


def _check_unlisted(entries: dict[str, str], path: str, *, is_above: bool) -> None:
    name = split(path)[1]
    if name in entries and not (is_above and entries[name] == "file"):
        raise TransientError(f'the store lists {name}, and says "not found" when asked for it')


def _check_hadoop_reply(reply: Any, **options: Any) -> None:
    """fsspec would take a data node's error for the file's bytes, and drops a name node's kind."""
    if reply.status_code == 403 and (busy := _HADOOP_BUSY.search(reply.content)):
        raise TransientError(busy[0].decode())
    if reply.status_code >= 500:
        reply.raise_for_status()
