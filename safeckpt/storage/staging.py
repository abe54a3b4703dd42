"""Files that are written under a temporary name, and those that killed jobs leave there."""

import contextlib
import re
import secrets
from collections.abc import Callable
from typing import TypeAlias

from safeckpt.storage.base import Store, join, split

#: The name of a file that ``publish`` has not moved into place yet.
STAGED = re.compile(r"\.(?P<name>.*)\.[0-9a-f]{8}\.tmp")

_Lister: TypeAlias = Callable[[str], list[str]]

_LONGEST_NAME = 48
#: A directory of n times as many names is listed at every nth look, or filling it with small
#: files would take quadratic time.
_NAMES_PER_LOOK = 100

#: By large directory: how many more looks its last listing serves, and the staged names in that.
_listed: dict[str, tuple[int, list[str]]] = {}


def staged_path(path: str) -> str:
    """A fresh path beside a file, with a name that ``STAGED`` matches."""
    directory, name = split(path)
    return join(directory, f".{name[:_LONGEST_NAME]}.{secrets.token_hex(4)}.tmp")


class Leftovers:
    """The staged copies that a file has before it is written.

    One may belong to a live job, on any machine. So only those go that have not grown meanwhile,
    and a job whose copy is taken all the same writes it again.
    """

    def __init__(self, store: Store, path: str, names: _Lister | None = None) -> None:
        self._store = store
        self._sizes: dict[str, int] = {}
        directory, name = split(path)
        with contextlib.suppress(OSError):  # the right to write does not bring that to list
            for staged in _staged_names(store.describe(directory), directory, names or store.names):
                if (found := STAGED.fullmatch(staged)) and found["name"] == name[:_LONGEST_NAME]:
                    with contextlib.suppress(FileNotFoundError):
                        self._sizes[join(directory, staged)] = store.size(join(directory, staged))

    def remove(self) -> bool:
        """Whether that freed any space. A store that refuses keeps them."""
        sizes, self._sizes, freed = self._sizes, {}, False
        for path, size in sizes.items():
            with contextlib.suppress(OSError):
                if self._store.size(path) == size:
                    self._store.remove(path)
                    freed = True
        return freed


def _staged_names(key: str, directory: str, list_names: _Lister) -> list[str]:
    looks, staged = _listed.pop(key, (0, []))
    if not looks:
        names = list_names(directory)
        looks, staged = len(names) // _NAMES_PER_LOOK + 1, list(filter(STAGED.fullmatch, names))
    if looks > 1:
        _listed[key] = looks - 1, staged
    return staged
