"""Small files that are added to a committed checkpoint: later metrics, and pins.

None is ever changed, and each takes a turn above those that it saw, so no clock orders them.
Whoever adds one writes it and then looks for a mark. Whoever deletes a checkpoint marks it and
then reads its notes. So one of the two always sees the other.
"""

import contextlib
import json
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from safeckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from safeckpt.format.manifest import checksum
from safeckpt.format.tree import TreeDecoder, TreeEncoder
from safeckpt.storage.base import FULL, Store, join
from safeckpt.storage.root import MANIFEST, MARKS, NOTE, in_pieces

MOST_BYTES = 16 << 20
PATIENCE = 20.0  # seconds, for a mark to go

_TEXT = re.compile(rb'\{"xxh3":"([0-9a-f]{32})","note":(.*)\}\n', re.DOTALL)
_KINDS = ("metrics", "pin", "unpin")


@dataclass(frozen=True)
class Notes:
    #: What each file says, or None if it is damaged.
    files: Mapping[str, dict[str, Any] | None] = field(default_factory=dict)
    marks: frozenset[str] = field(default=frozenset(), compare=False)

    def __or__(self, other: "Notes") -> "Notes":
        sound = {name: value for name, value in self.files.items() if value is not None}
        return Notes({**self.files, **other.files, **sound})

    @property
    def metrics(self) -> dict[str, Any]:
        values = (self.files[name] or {} for name in in_turn(self.files, "metrics"))
        return {key: value for each in values for key, value in each.items()}

    @property
    def damaged(self) -> list[str]:
        """The files whose metrics are lost."""
        return [name for name in in_turn(self.files, "metrics") if self.files[name] is None]

    @property
    def pinned(self) -> bool:
        """A pin counts even if it is damaged, and wins a tie."""
        pins = map(_turn, in_turn(self.files, "pin"))
        unpins = (_turn(n) for n in in_turn(self.files, "unpin") if self.files[n] is not None)
        return max(pins, default=-1) >= max(unpins, default=0)

    def protect(self, by_score: bool) -> bool:
        """Whether retention must leave it alone. A score that is lost may have been the best."""
        return self.pinned or (by_score and bool(self.damaged))


def in_turn(names: Iterable[str], *kinds: str) -> list[str]:
    """The notes among some files, oldest first: all, or those of these kinds."""
    found = filter(None, map(NOTE.fullmatch, names))
    chosen = [match[0] for match in found if not kinds or match[1] in kinds]
    return sorted(chosen, key=lambda name: (_turn(name), name))


def _turn(name: str) -> int:
    return int(name.split("-")[2])


def read_notes(store: Store, directory: str, known: Notes | None = None) -> Notes | None:
    """None if the checkpoint is gone. Sound files that are ``known`` are not read again."""
    names, files = store.names(directory), {}
    is_whole = MANIFEST in names
    for name in in_turn(names, *_KINDS):
        try:
            value = known.files.get(name) if known else None
            files[name] = read_note(store, join(directory, name)) if value is None else value
        except FileNotFoundError:
            is_whole = False
    if not is_whole and not store.is_file(join(directory, MANIFEST)):
        return None
    return Notes(files, frozenset(MARKS).intersection(names))


def read_note(store: Store, path: str) -> dict[str, Any] | None:
    """None if it is damaged."""
    with contextlib.suppress(EOFError, ValueError, RecursionError, CorruptCheckpointError):
        match = _TEXT.fullmatch(store.read(path, 0, min(store.size(path), MOST_BYTES)))
        if match and checksum(match[2]) == match[1].decode():
            value = TreeDecoder(store.describe(path)).decode(json.loads(match[2]))
            return value if type(value) is dict else None
    return None


def write_note(store: Store, directory: str, kind: str, value: dict[str, Any]) -> str | None:
    """The name of the new file. None if the checkpoint is gone, and then nothing is left."""
    body = json.dumps(TreeEncoder().encode(value, kind), separators=(",", ":")).encode()
    text = b'{"xxh3":"%s","note":%s}\n' % (checksum(body).encode(), body)
    if len(text) > MOST_BYTES:
        raise ValueError(f"These {kind} take {len(text):,} bytes, and the limit is {MOST_BYTES:,}.")
    turn = max(map(_turn, in_turn(store.names(directory))), default=0) + 1
    name = f"note-{kind}-{turn}-{secrets.token_hex(4)}.json"
    try:
        store.publish(join(directory, name), len(text), lambda: in_pieces(text))
    except OSError:
        if _is_there(store, directory, name):
            raise
        return None
    return name if _is_there(store, directory, name) else None


def add_note(store: Store, directory: str, kind: str, value: dict[str, Any]) -> bool:
    """True once no retention can act without having seen it. False if the checkpoint is gone."""
    if (name := write_note(store, directory, kind, value)) is None:
        return False
    pause, deadline = 0.01, time.monotonic() + PATIENCE
    while True:
        marks = [join(directory, each) for each in MARKS if store.is_file(join(directory, each))]
        if not _is_there(store, directory, name):  # asked last, since a mark outlives the manifest
            return False
        if not marks:
            return True
        if time.monotonic() > deadline:
            raise CheckpointNotFoundError(
                f"Retention has begun to delete or slim {store.describe(directory)}, and may not "
                "see this change. If the job that did so has died, delete "
                f"{store.describe(marks[0])} and try again."
            )
        time.sleep(pause := min(2 * pause, 1))


def _is_there(store: Store, directory: str, note: str) -> bool:
    if store.is_file(join(directory, MANIFEST)):
        return True
    with contextlib.suppress(OSError):
        store.remove(join(directory, note))
        store.remove_directory(directory)
    return False


def mark(store: Store, directory: str, name: str, known: Notes | None) -> Notes | None:
    """Before a checkpoint goes. Notes that are not in the result will be refused."""
    if not (store.is_link(directory) or (known and name in known.marks)):
        try:
            store.write(join(directory, name), 1, lambda: [b"\n"])
        except OSError as error:
            # Deleting is the only way out of a full disk.
            if error.errno not in FULL and store.is_file(join(directory, MANIFEST)):
                raise
    return read_notes(store, directory, known)


def unmark(store: Store, directory: str, name: str) -> None:
    if not store.is_link(directory):
        store.remove(join(directory, name))


def copy_notes(
    names: Iterable[str], source: tuple[Store, str], target: tuple[Store, str]
) -> set[str]:
    """As they are, damaged or not, unless the target has them. Returns those that it has now."""
    names, gone = list(names), set()
    held = target[0].names(target[1]) if names else []
    for name in (each for each in names if each not in held):
        path = join(source[1], name)
        try:
            text = bytes(source[0].read(path, 0, min(source[0].size(path), MOST_BYTES)))
        except FileNotFoundError:  # its checkpoint has expired, or has been slimmed
            gone.add(name)
            continue
        target[0].publish(join(target[1], name), len(text), lambda: in_pieces(text))  # noqa: B023
    return set(names) - gone
