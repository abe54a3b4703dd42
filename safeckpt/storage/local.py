"""Local and mounted file systems: files are fsynced, and so are the directories that name them.

After a failed fsync the kernel may drop the data and let the next one succeed. So an fsync is
never tried again by itself: the file, or the directory's entry, is made anew.
"""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from safeckpt.storage.base import FULL, OUTAGES, Content, ReadInto, Store, split
from safeckpt.storage.retries import Retrier, TransientError
from safeckpt.storage.staging import Leftovers, staged_path

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

T = TypeVar("T")

#: How a mount says that it lacks an operation, as opposed to having failed at it.
_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}
NO_RENAME = _UNSUPPORTED | {errno.EPERM, errno.EXDEV}
_WRITEBACK_BYTES = 8 << 20
_MOST_BUFFERS = 1024  # IOV_MAX on Linux and macOS


def local_path(text: str) -> str:
    """An absolute path, so that a later ``chdir`` changes nothing."""
    return os.path.realpath(os.path.expanduser(text)).replace(os.sep, "/")


class LocalStore(Store):
    threads = min(max(os.cpu_count() or 1, 2), 8)
    read_size = 1 << 20  # small enough to be hashed while it is still in the processor's cache
    removal_threads = 1
    writes_may_land_late = False
    reads_are_cheap = True

    def __init__(self) -> None:
        self._retry = Retrier().run

    def describe(self, path: str) -> str:
        return os.path.normpath(path)

    def os_path(self, path: str) -> str:
        return path

    def identity(self, path: str) -> Hashable:
        try:
            status = os.stat(path)
        except OSError:
            return local_path(path)
        # This sees through bind mounts and ignored case. Some FUSE mounts number no inodes.
        return (status.st_dev, status.st_ino) if status.st_ino else local_path(path)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def size(self, path: str) -> int:
        try:
            status = self._call("read", path, lambda: os.stat(path))
        except NotADirectoryError:
            status = None
        if status is None or not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(errno.ENOENT, "Not a file", path)
        return status.st_size

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[ReadInto]:
        file = self._call("read", path, lambda: io.FileIO(path))

        def read(offset: int, buffers: Sequence[memoryview]) -> None:
            nonlocal file
            if file.closed:  # on NFS, this tells a deleted file from a stale handle
                file = io.FileIO(path)
            try:
                _read_into(file, offset, buffers)
            except OSError:
                _close(file)
                raise

        try:
            yield lambda offset, buffers: self._call("read", path, lambda: read(offset, buffers))
        finally:
            _close(file)

    def names(self, directory: str) -> list[str]:
        try:
            return self._call("list", directory, lambda: os.listdir(directory))
        except FileNotFoundError:
            return []

    def make_directory(self, path: str) -> None:
        if os.path.isdir(path):
            return
        parent, is_ours = os.path.dirname(path), False
        if parent != path:
            self.make_directory(parent)

        def make() -> None:
            nonlocal is_ours
            if is_ours:
                self.remove_directory(path)
            try:
                os.mkdir(path)
                is_ours = True
            except FileExistsError:
                if not stat.S_ISDIR(os.stat(path).st_mode):
                    raise
            self.sync_directory(parent)

        try:
            self._call("create", path, make)
        except OSError:
            if is_ours:  # or the next call would take it for durable
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            raise

    def write(self, path: str, size: int, content: Content) -> None:
        self._retry(lambda: _write(path, content))

    def publish(self, path: str, size: int, content: Content) -> None:
        leftovers = Leftovers(self, path)
        try:
            self._publish(path, content)
        except OSError as error:
            if error.errno not in FULL or not leftovers.remove():
                raise
            self._publish(path, content)
        leftovers.remove()

    def _publish(self, path: str, content: Content) -> None:
        directory, staged, is_new = split(path)[0], staged_path(path), not self.is_file(path)

        def sync() -> None:
            with _attempt("write", path):
                self.sync_directory(directory)

        def publish() -> None:
            _write(staged, content)
            if not _rename(staged, path, is_new):
                # Meanwhile the staged file marks this one as unfinished.
                sync()
                try:
                    _write(path, content)
                except BaseException:
                    self._discard(path)
                    raise
                self._discard(staged)
            sync()

        try:
            self._retry(publish)
        except BaseException:
            self._discard(staged)
            raise

    def duplicate(self, source: str, path: str) -> bool:
        try:
            os.link(source, path)
            os.utime(path)  # or a purge by age would take it from the newest checkpoint
        except OSError:
            self._discard(path)
            return False
        return True

    def sync_directory(self, path: str) -> None:
        try:
            descriptor = self._call("open", path, lambda: os.open(path, os.O_RDONLY))
        except PermissionError:  # Windows cannot open a directory, and journals its entries
            return
        try:
            fsync(descriptor)
        except OSError as error:
            error.filename = path
            raise
        finally:
            os.close(descriptor)

    def fill_directory(self, path: str, write: Callable[[], T]) -> T:
        def fill() -> T:
            result = write()
            with _attempt("write", path):
                self.sync_directory(path)
            return result

        return self._retry(fill)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("remove", path, lambda: os.unlink(path))

    def remove_directory(self, path: str) -> None:
        try:
            self._call("remove", path, lambda: os.rmdir(path))
        except OSError as error:
            # A mounted bucket may refuse: its directories go with their last file.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.EPERM):
                raise

    def _discard(self, path: str) -> None:
        """Remove a file that nothing needs. Some mounts cannot."""
        with contextlib.suppress(OSError):
            self.remove(path)

    def _call(self, action: str, path: str, call: Callable[[], T]) -> T:
        def attempt() -> T:
            with _attempt(action, path):
                return call()

        return self._retry(attempt)


@contextlib.contextmanager
def _attempt(action: str, path: str) -> Iterator[None]:
    """Marks the errors that are worth another try, and names the file in the others."""
    try:
        yield
    except OSError as error:
        if error.errno in OUTAGES:
            reason = os.strerror(error.errno)
            raise TransientError(error.errno, f"Could not {action} {path}: {reason}.") from None
        if error.errno is not None and error.filename is None:
            error.filename = path
        raise


def _write(path: str, content: Content) -> None:
    """One attempt. The content's own errors pass unchanged."""
    with _attempt("write", path):
        try:
            file = io.FileIO(path, "x")
        except FileExistsError:  # an earlier attempt's, which may be a link to another's file
            os.unlink(path)
            file = io.FileIO(path, "x")
    try:
        written = flushed = 0
        for piece in content():
            rest = memoryview(piece)
            try:
                while rest:
                    rest = rest[os.write(file.fileno(), rest) :]
            except OSError:
                with _attempt("write", path):  # entered only now, as pieces can be tiny
                    raise
            written += len(piece)
            if written - flushed >= _WRITEBACK_BYTES:
                _start_writeback(file.fileno(), flushed, written - flushed)
                flushed = written
        with _attempt("write", path):
            fsync(file.fileno())
            file.close()  # where NFS and FUSE mounts may first tell of a failure
    finally:
        _close(file)


def _rename(staged: str, path: str, is_new: bool) -> bool:
    """False if the mount has no rename, and the file can do without."""
    with contextlib.suppress(OSError):  # a replaced file keeps its permissions
        os.chmod(staged, stat.S_IMODE(os.stat(path).st_mode))
    try:
        with _attempt("write", path):
            os.replace(staged, path)
    except FileNotFoundError:
        reason = "another save removed its temporary file"
        raise TransientError(f"Could not write {path}: {reason}.") from None
    except OSError as error:
        if error.errno not in NO_RENAME:
            raise
        if is_new:
            return False
        raise OSError(
            error.errno,
            f"Could not replace {path}: its file system refuses to rename ({error.strerror}), and "
            "a crash in overwriting it would lose it. Delete it first, or save under another name.",
        ) from None
    return True


def _close(file: io.FileIO) -> None:
    with contextlib.suppress(OSError):
        file.close()


def fsync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Get the disk going while we hash on. Linux keeps the pages, as they are still dirty."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def _read_into(file: io.FileIO, offset: int, buffers: Sequence[memoryview]) -> None:
    # Never mmap: a mapped file that is cut short kills the process.
    for start in range(0, len(buffers), _MOST_BUFFERS):
        batch = buffers[start : start + _MOST_BUFFERS]
        wanted = sum(map(len, batch))
        if not hasattr(os, "preadv") or os.preadv(file.fileno(), batch, offset) < wanted:
            file.seek(offset)
            fill(file, batch)
        offset += wanted


def fill(file: io.RawIOBase | io.BufferedIOBase, buffers: Sequence[memoryview]) -> None:
    """Fill each buffer from the file's position on."""
    for rest in buffers:
        while rest:
            count = file.readinto(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
