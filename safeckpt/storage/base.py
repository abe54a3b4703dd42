"""What the commit protocol needs from a file system."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias, TypeVar

T = TypeVar("T")

#: The bytes of one file. Each call starts over, so that a failed transfer can be tried again.
#: A piece is flat, is at most a few MiB long, and stays valid for as long as it is referenced.
Content: TypeAlias = Callable[[], Iterable[bytes | memoryview]]

#: Fills the buffers, in order, with the bytes from an offset on. Raises ``EOFError`` if the
#: stored file really ends sooner, and ``OSError`` if only the transfer did.
ReadInto: TypeAlias = Callable[[int, Sequence[memoryview]], None]


#: How a store says that it is out of reach for now.
OUTAGES = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    errno.ENOTCONN,  # a FUSE mount whose daemon is restarting
    errno.ESHUTDOWN,  # a Lustre client that was evicted
}
FULL = {errno.ENOSPC, errno.EDQUOT}


def may_pass(error: BaseException) -> bool:
    """Whether a storage error may go away by itself: an outage, throttling or a full disk.

    A missing bucket or permission will not. A request that a store has given up is an ``EIO``.
    """
    return isinstance(error, ConnectionError | TimeoutError) or (
        isinstance(error, OSError) and error.errno in {*OUTAGES, *FULL, errno.EBUSY}
    )


class Source(ABC):
    """Somewhere to read files from. Paths are literal, absolute and joined with ``/``.

    Methods may be called from several threads. ``FileNotFoundError`` means that the store
    answered and has no such file. Any other failure is another ``OSError``.
    """

    #: How many transfers are worth running at once.
    threads: int
    #: How many bytes are worth asking for in one read.
    read_size: int

    @abstractmethod
    def describe(self, path: str) -> str:
        """The path or URL as users see it, with no credentials."""

    @abstractmethod
    def size(self, path: str) -> int:
        """The length of a file. A directory is a ``FileNotFoundError`` too."""

    @abstractmethod
    def open(self, path: str) -> AbstractContextManager[ReadInto]:
        """Get ready for ranged reads of a file."""

    def read(self, path: str, offset: int, size: int) -> bytearray:
        """Exactly ``size`` bytes from ``offset`` on."""
        data = bytearray(size)
        with self.open(path) as read_into:
            read_into(offset, [memoryview(data)])
        return data

    def os_path(self, path: str) -> str | None:
        """The path for the operating system's own calls, if they reach this store."""
        return None

    def is_file(self, path: str) -> bool:
        try:
            self.size(path)
        except FileNotFoundError:
            return False
        return True


class Store(Source):
    """A file system that checkpoints are written to."""

    #: Whether ``publish`` goes through a staged file. If it cannot rename that, it writes in place,
    #: and a crash can leave the file torn, with the staged one beside it.
    stages = True
    #: Whether a write that raised may have happened all the same, or may yet.
    writes_may_land_late = True
    #: Whether reading a file back costs much less than writing it again.
    reads_are_cheap = False
    #: How many removals are worth running at once.
    removal_threads: int

    def identity(self, path: str) -> Hashable:
        """Equal for all spellings of one place, on any store."""
        return self.describe(path)

    def is_link(self, path: str) -> bool:
        """Whether it is a symbolic link, which ``remove`` takes without its target."""
        return False

    @abstractmethod
    def names(self, directory: str) -> list[str]:
        """The names of the files and directories right inside; none if it does not exist.

        A store that cannot be used at all (no such bucket, bad credentials), or cannot say, must
        not look empty: it raises an ``OSError`` that is not a ``FileNotFoundError``.
        """

    @abstractmethod
    def make_directory(self, path: str) -> None:
        """Durably create a directory and its parents, where the store has directories."""

    @abstractmethod
    def write(self, path: str, size: int, content: Content) -> None:
        """Write a new file of ``size`` bytes. Its name is durable after ``sync_directory``."""

    @abstractmethod
    def publish(self, path: str, size: int, content: Content) -> None:
        """Create or replace a file atomically and durably.

        After an error the file is as it was before, or whole: a write whose reply was lost may
        have happened.
        """

    @abstractmethod
    def duplicate(self, source: str, path: str) -> bool:
        """Make a new file like ``source`` without sending its bytes; False if that cannot be."""

    @abstractmethod
    def sync_directory(self, path: str) -> None:
        """Make the creations and removals in a directory durable.

        After an error, a second call proves nothing: the changes have to be made anew.
        """

    def fill_directory(self, path: str, write: Callable[[], T]) -> T:
        """Make durable the files that ``write`` puts in a directory. It may be called again."""
        result = write()
        self.sync_directory(path)
        return result

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove one file, if it is there."""

    @abstractmethod
    def remove_directory(self, path: str) -> None:
        """Remove a directory if it is there and empty, with any unfinished uploads into it."""


def same_place(first: tuple[Store, str], second: tuple[Store, str]) -> bool:
    """Whether two pairs of a store and a path name one file or directory."""
    return first[0].identity(first[1]) == second[0].identity(second[1])


def split(path: str) -> tuple[str, str]:
    """The directory that holds ``path``, and the name in it."""
    directory, slash, name = path.rpartition("/")
    return directory or slash, name


def join(directory: str, name: str) -> str:
    return f"{directory.removesuffix('/')}/{name}"
