"""One model's state dict, found in whatever holds it."""

import os
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

from safeckpt.catalog import read_from
from safeckpt.checkpoint import Checkpoint, parse_source
from safeckpt.errors import CorruptCheckpointError, MismatchError
from safeckpt.format import single
from safeckpt.format.folders import foreign_entry, read_folder
from safeckpt.format.foreign import Trust, read_foreign, warn_unverified
from safeckpt.format.left_out import left_out
from safeckpt.format.stored import Stored, View
from safeckpt.format.streams import NextSave
from safeckpt.format.tree import children
from safeckpt.state.renamed import moved, moved_notes, stored_keys
from safeckpt.state.selection import prefixes_of
from safeckpt.storage import Location, Options
from safeckpt.storage.base import Source, Store, split
from safeckpt.storage.root import MANIFEST
from safeckpt.torch_private.modules import METADATA
from safeckpt.weights.keys import find_weights, mappings
from safeckpt.weights.unread import Node, read, unread

T = TypeVar("T")
WeightsSource: TypeAlias = "Location | Checkpoint | IO[bytes] | Mapping[str, Any]"

#: Those of a module's notes that bear on its weights, and hold no tensors.
_NOTES = ("made", "devices", "transient", "uninitialized")


class Weights(NamedTuple):
    where: str
    #: Its values may be unread. A ``LeftOut`` stands for each frozen tensor that was not stored.
    state: Mapping[str, Any]
    #: The end of the name that was asked for, if it is still to be found in the keys.
    rest: str = ""
    #: What a manager's checkpoint says of it besides.
    notes: Mapping[str, Any] = {}
    stored: Stored | None = None


def is_stream(f: object, method: str) -> bool:
    return not isinstance(f, str | os.PathLike) and hasattr(f, method)


def open_source(f: Any, storage_options: Options) -> tuple[Source, str, str | int]:
    """A place, and which checkpoint is meant if that is a root."""
    if is_stream(f, "read"):
        return NextSave(f), "", "latest"
    store, path, which = parse_source(f, storage_options)
    return store, path, "latest" if which is None else which


def is_directory(store: Store, path: str) -> bool:
    """A manifest stands for its checkpoint."""
    return split(path)[1] == MANIFEST or not store.is_file(path)


def with_weights(
    source: WeightsSource, name: str, options: Options, use: Callable[[Weights], T]
) -> T:
    """If ``use`` finds a root's latest corrupt, it is called again with the one before."""
    if not isinstance(name, str):
        raise TypeError(f'name is {name!r:.80}. Pass a string, such as "ema" or "model.backbone".')
    if isinstance(source, Mapping):
        return use(_checked("The dict", *find_weights(source, name, mappings)))
    store, path, which = open_source(source, options)
    if isinstance(store, Store) and is_directory(store, path):
        if which != "latest" or not (entry := foreign_entry(store, path)):
            return read_from(store, path, which, lambda stored: use(in_checkpoint(stored, name)))
        state, rest = find_weights(read_folder(store, path, entry, Trust()), name, mappings)
        warn_unverified(store.describe(path))
    elif single.is_ours(store, path):
        view = View(single.StoredFile(store, path))
        tree, rest = find_weights(view.objects[single.VALUE].state, name, children)
        state = unread(view, tree)
    else:
        state, rest = find_weights(read_foreign(store, path, "cpu", Trust()), name, mappings)
        warn_unverified(store.describe(path))
    try:
        return use(_checked(store.describe(path), state, rest))
    finally:
        if isinstance(store, NextSave):
            store.pass_over()


def in_checkpoint(stored: Stored, name: str) -> Weights:
    view, where = View(stored), stored.location
    modules = [key for key, item in view.objects.items() if item.kind == "module"]
    owner = name if name in view.objects else None
    if owner is None:
        owner = max((each for each in prefixes_of(name) if each in modules), key=len, default=None)
    if owner is None:
        raise MismatchError(
            f"{where} has no object {name!r}. Pass name= one of its modules: "
            f"{', '.join(modules) or 'it has none'}. A name may go on into a submodule."
        )
    refuse_members(view, owner)
    item, prefix = view.objects[owner], f"{name}."[len(owner) + 1 :]
    if prefix and not any(key.startswith(prefix) for key in stored_keys(view, owner)):
        parts = dict.fromkeys(key.partition(".")[0] for key in stored_keys(view, owner))
        raise MismatchError(
            f"{where} has nothing under {name!r}. Its {owner} has: {', '.join(parts):.500}."
        )
    trees = children(item.notes)
    notes = read({key: Node(view, trees[key]) for key in _NOTES if key in trees})
    if not all(isinstance(each, list | dict) for each in notes.values()):
        raise CorruptCheckpointError(f"{where} has malformed notes of {owner}.")
    if "omitted" in trees:
        notes["omitted"] = unread(view, trees["omitted"])
    state = unread(view, item.state)
    if isinstance(state, dict):
        state.update(left_out(view, owner))
    state = _checked(where, state, "").state

    def inside(key: str) -> str | None:
        return key[len(prefix) :] if f"{key}.".startswith(prefix) else None

    local = [each[len(owner) + 1 :] for each in stored.body.local if each.startswith(f"{owner}.")]
    notes = moved_notes(notes, inside) | {"local": moved(local, inside)}
    return Weights(where, moved(state, inside), "", notes, stored)


def refuse_members(view: View, name: str) -> None:
    if members := [each for each in view.with_members([name]) if each != name]:
        raise MismatchError(
            f"{name} in {view.stored.location} is a container, and no one model. Name one of "
            f"its objects: {', '.join(members):.500}."
        )


def refuse_local(stored: Stored | None, name: str) -> None:
    """For a reader that has no model, and so no ``skip``."""
    if local := [k for k in stored.body.local if f"{k}.".startswith(f"{name}.")] if stored else []:
        raise MismatchError(
            f"The ranks differ in {local[0]}, by per_rank, so there is no one model to take. Name "
            "a submodule without it, or gather it in a job with as many ranks."
        )


def _checked(where: str, state: Any, rest: str) -> Weights:
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise MismatchError(f"{where} holds a {type(state).__name__}, not a state dict.")
    metadata = getattr(state, METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(
        type(key) is str and isinstance(entry, dict) and type(entry.get("version", 1)) is int
        for key, entry in metadata.items()
    ):
        raise MismatchError(f"{where} holds a state dict with malformed module versions.")
    return Weights(where, state, rest)
