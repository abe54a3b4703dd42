"""Local and mounted file systems: files are fsynced, and so are the directories that name them."""

import contextlib
import errno
import functools
import io
import os
import re
import secrets
import stat
from collections.abc import Hashable, Iterator, Sequence

from safeckpt.storage.base import Content, ReadInto, Store, join, split

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

#: How a mount says that it lacks an operation, as opposed to having failed at it.
_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}
NO_RENAME = _UNSUPPORTED | {errno.EPERM, errno.EXDEV}
_WRITEBACK_BYTES = 8 << 20
_MOST_BUFFERS = 1024  # IOV_MAX on Linux and macOS

#: The name of a file that ``publish`` has not moved into place yet.
STAGED = re.compile(r"\.(?P<name>.*)\.[0-9a-f]{8}\.tmp")


def staged_path(path: str) -> str:
    """A fresh path beside a file, with a name that ``STAGED`` matches."""
    directory, name = split(path)
    return join(directory, f".{name[:48]}.{secrets.token_hex(4)}.tmp")


def local_path(text: str) -> str:
    """An absolute path, so that a later ``chdir`` changes nothing."""
    return os.path.realpath(os.path.expanduser(text)).replace(os.sep, "/")


class LocalStore(Store):
    threads = min(max(os.cpu_count() or 1, 2), 8)
    read_size = 1 << 20  # small enough to be hashed while it is still in the processor's cache
    removal_threads = 1
    writes_may_land_late = False
    reads_are_cheap = True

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
            status = os.stat(path)
        except NotADirectoryError:
            status = None
        if status is None or not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(errno.ENOENT, "Not a file", path)
        return status.st_size

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[ReadInto]:
        with io.FileIO(path) as file:
            yield functools.partial(_read_into, file)

    def names(self, directory: str) -> list[str]:
        try:
            return os.listdir(directory)
        except FileNotFoundError:
            return []

    def make_directory(self, path: str) -> None:
        if os.path.isdir(path):
            return
        parent = os.path.dirname(path)
        if parent != path:
            self.make_directory(parent)
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise
        self.sync_directory(parent)

    def write(self, path: str, size: int, content: Content) -> None:
        with io.FileIO(path, "w") as file, _naming(path):
            written = flushed = 0
            for piece in content():
                rest = memoryview(piece)
                while rest:
                    rest = rest[os.write(file.fileno(), rest) :]
                written += len(piece)
                if written - flushed >= _WRITEBACK_BYTES:
                    _start_writeback(file.fileno(), flushed, written - flushed)
                    flushed = written
            fsync(file.fileno())

    def publish(self, path: str, size: int, content: Content) -> None:
        directory, staged = split(path)[0], staged_path(path)
        try:
            self.write(staged, size, content)
            with contextlib.suppress(OSError):  # a replaced file keeps its permissions
                os.chmod(staged, stat.S_IMODE(os.stat(path).st_mode))
            try:
                os.replace(staged, path)
            except OSError as error:
                if error.errno not in NO_RENAME or os.path.exists(path):
                    raise
                self._write_in_place(path, size, content)
        finally:
            self.remove(staged)
        self.sync_directory(directory)

    def _write_in_place(self, path: str, size: int, content: Content) -> None:
        """For mounts with no rename. The staged file marks this one as unfinished meanwhile."""
        self.sync_directory(split(path)[0])
        try:
            self.write(path, size, content)
        except BaseException:
            self.remove(path)
            raise

    def duplicate(self, source: str, path: str) -> bool:
        try:
            os.link(source, path)
        except OSError:
            return False
        return True

    def sync_directory(self, path: str) -> None:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except PermissionError:  # Windows cannot open a directory, and journals its entries
            return
        try:
            with _naming(path):
                fsync(descriptor)
        finally:
            os.close(descriptor)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def remove_directory(self, path: str) -> None:
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Errors from a descriptor do not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = path
        raise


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
