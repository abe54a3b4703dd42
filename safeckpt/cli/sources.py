"""What a path on the command line names, and the arguments that several commands share."""

import argparse
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from safeckpt import catalog
from safeckpt.catalog import is_checkpoint, read_from
from safeckpt.errors import CheckpointNotFoundError
from safeckpt.format import single
from safeckpt.format.folders import HUB_WEIGHTS, foreign_entry
from safeckpt.format.lookalikes import mistaken
from safeckpt.format.stored import Stored
from safeckpt.storage import Options, resolve
from safeckpt.storage.base import Store, join, split
from safeckpt.storage.local import LocalStore
from safeckpt.storage.root import MANIFEST, Name

T = TypeVar("T")

SOURCE_HELP = "a file, a checkpoint, a root (its latest), ROOT@best or ROOT@STEP; path or URL"


class Place(NamedTuple):
    """A file, a checkpoint or a root."""

    store: Store
    path: str
    #: What followed an ``@``.
    which: str | int | None = None

    def __str__(self) -> str:
        return self.store.describe(self.path)

    def exists(self) -> bool:
        if isinstance(self.store, LocalStore):
            return os.path.exists(self.path)
        return self.store.is_file(self.path) or bool(self.store.names(self.path))

    def is_foreign(self) -> bool:
        """Whether it is a file that safeckpt did not write."""
        store, path, _ = self
        is_file = store.is_file(path) and split(path)[1] != MANIFEST
        return is_file and not single.is_ours(store, path)

    def foreign_entry(self) -> str | None:
        """If it is a Hugging Face or DCP folder, the file that shows it."""
        return foreign_entry(self.store, self.path) if self.which is None else None

    def is_in_checkpoint(self) -> bool:
        parent = split(self.path)[0]
        return self.store.is_file(join(parent, MANIFEST)) and is_checkpoint(self.store, parent)

    def refuse_foreign(self) -> None:
        if not self.is_foreign():
            return
        if self.is_in_checkpoint():
            raise CheckpointNotFoundError(
                f"{self} lies in a checkpoint, whose manifest has the checksums. Name the "
                "directory instead."
            )
        raise CheckpointNotFoundError(
            mistaken(self.store, self.path)
            or f"{self} has no manifest and no checksums: safeckpt did not write it, or its start "
            "is destroyed. `safeckpt import` makes a verified file of a torch.save or safetensors "
            "one."
        )

    def no_checkpoints(self) -> str:
        """Says so, and names the things inside that may have been meant."""
        names = sorted(self.store.names(self.path))
        inside = [name for name in names if not name.startswith(".") and not Name.parse(name)]
        hint = ", ".join(inside[:5]) + (", ..." if len(inside) > 5 else "")
        return f"{self} holds no checkpoint." + (f" It has: {hint}" if hint else "")

    def read(self, read: Callable[[Stored], T]) -> T:
        """Apply ``read`` to the one checkpoint that is meant."""
        self.refuse_foreign()
        return read_from(
            self.store, self.path, "latest" if self.which is None else self.which, read
        )


def locate(text: str, options: Options, *, pick: bool = True) -> Place:
    """A place that exists."""
    place = Place(*catalog.pick(text, options)) if pick else Place(*resolve(text, options))
    if not place.exists():
        raise CheckpointNotFoundError(f"{place} does not exist.")
    return place


def destination(text: str, source: Place, options: Options) -> Place:
    """A file to write that is neither the source nor a part of any checkpoint."""
    out = Place(*resolve(text, options, "write"))
    if isinstance(out.store, LocalStore) and isinstance(source.store, LocalStore):
        same = out.exists() and os.path.samefile(out.path, source.path)
    else:
        same = (type(out.store), out.path) == (type(source.store), source.path)
    if same:
        raise ValueError(f"{out} is the source itself. Name another file.")
    if text.endswith("/") or (out.exists() and not out.store.is_file(out.path)):
        raise ValueError(f"{out} is a directory, or no regular file. Name the file to write.")
    if out.is_in_checkpoint():
        raise ValueError(f"{out} is inside a checkpoint, which never changes. Write elsewhere.")
    return out


def folder_destination(text: str, options: Options) -> Place | None:
    """None unless the text names a folder: one that exists, or any with a slash at its end."""
    out = Place(*resolve(text, options, "write"))
    is_local = isinstance(out.store, LocalStore)
    is_folder = (
        os.path.isdir(out.path) if is_local else out.exists() and not out.store.is_file(out.path)
    )
    if not (is_folder or text.endswith(("/", os.sep))):
        return None
    if out.store.is_file(out.path):
        raise ValueError(f"{out} is a file. Name a folder, or leave out the slash.")
    if out.is_in_checkpoint() or is_checkpoint(out.store, out.path):
        raise ValueError(f"{out} is inside a checkpoint, which never changes. Write elsewhere.")
    if held := [name for name in HUB_WEIGHTS if name in out.store.names(out.path)]:
        raise ValueError(
            f"{out} already holds a model, {held[0]}, and several files cannot be replaced at "
            "once. Name another folder, or delete that model first."
        )
    return out


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print strict JSON")
    parser.add_argument(
        "--storage-options",
        type=_json_object,
        metavar="JSON",
        help='fsspec options for URLs, such as \'{"profile": "lab"}\'',
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):  # the text is not repeated: it may hold a secret
        raise argparse.ArgumentTypeError('expected a JSON object, such as \'{"profile": "lab"}\'')
    return options
