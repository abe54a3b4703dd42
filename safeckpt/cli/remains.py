"""What a root holds besides checkpoints, as ``list`` and ``prune`` tell of it."""

import contextlib
from typing import NamedTuple

from safeckpt.catalog import Catalog
from safeckpt.cli.output import complain
from safeckpt.progress import human_size
from safeckpt.storage.base import join
from safeckpt.storage.root import Name, is_data_file
from safeckpt.storage.strays import signs_of_a_run, unusable


class Remains(NamedTuple):
    """A save that has no manifest."""

    name: Name
    size: int
    is_dead: bool  # a later one has been committed, so nobody will finish it

    def __str__(self) -> str:
        what = "the remains of a save" if self.is_dead else "a save that is running or was killed"
        return f"{self.name} is {what} ({human_size(self.size)})."


def survey(catalog: Catalog) -> list[Remains]:
    """Also says what looks like a checkpoint and is none."""
    root, (committed, others), found = catalog.root, catalog.survey(), []
    for name in others:
        if doubt := unusable(root, name):
            complain(doubt)
            continue
        directory, sizes = root.directory(name), []
        for file in filter(is_data_file, root.store.names(directory)):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(root.store.size(join(directory, file)))
        if sizes:
            is_passed = bool(committed) and name < committed[-1]
            found.append(Remains(name, sum(sizes), is_passed and not root.may_yet_commit(name)))
    for sign in () if committed else signs_of_a_run(root):
        complain(sign)
    return found
