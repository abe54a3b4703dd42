"""A checkpoint's description without its optimizers' state and its gradients."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from safeckpt.format.manifest import Digest, StoredObject, Table, dump_manifest, dump_table
from safeckpt.format.reader import DataFile
from safeckpt.format.stored import Stored
from safeckpt.format.tree import references
from safeckpt.storage.base import split

T = TypeVar("T", bound=Table)

_GRADIENTS = ("gradients", "unreduced")


class Slim(NamedTuple):
    manifest: bytes
    rank_tables: list[bytes]
    #: The original's files that it needs. One that also holds what is dropped stays whole.
    files: list[DataFile]


def dispensable(objects: Mapping[str, StoredObject]) -> set[str]:
    """The arrays that slimming drops."""
    return _arrays(objects.values()) - _arrays(map(_slimmed, objects.values()))


def slim_form(stored: Stored) -> Slim | None:
    """None if there is nothing to gain."""
    optimizers = [name for name, item in stored.body.objects.items() if item.kind == "optimizer"]
    parts, origin = stored.parts(), split(stored.path)[1]
    needed = _arrays(_slimmed(item) for part in parts for item in part.table.objects.values())
    tables = [_with_only(part.table, needed, origin) for part in parts[1:]]
    body = _with_only(stored.body, needed, origin)
    names = {file.name for table in (body, *tables) for file in table.files}
    files = [file for part in parts for file in part.files]
    if not optimizers or len(names) == len(files):
        return None
    texts, files = list(map(dump_table, tables)), [f for f in files if f.record.name in names]
    body.ranks = list(map(Digest.of, texts))
    body.sharded = {name: array for name, array in body.sharded.items() if name in needed}
    size = sum(file.record.data_size for file in files)
    changes = {"format_version": 2, "slimmed": optimizers, "size": size}
    return Slim(dump_manifest(stored.summary.model_copy(update=changes), body), texts, files)


def _arrays(objects: Iterable[StoredObject]) -> set[str]:
    return set(references([[item.state, item.notes] for item in objects]))


def _slimmed(item: StoredObject) -> StoredObject:
    if item.kind not in ("module", "optimizer", "tensor"):
        return item
    state = _emptied(item.state, ["state"]) if item.kind == "optimizer" else item.state
    return StoredObject(kind=item.kind, state=state, notes=_emptied(item.notes, _GRADIENTS))


def _emptied(node: Any, keys: Iterable[str]) -> Any:
    if not (isinstance(node, dict) and "dict" in node):
        return node
    return {"dict": [[key, {"dict": []} if key in keys else value] for key, value in node["dict"]]}


def _with_only(table: T, needed: set[str], origin: str) -> T:
    held = {name: {chunk.file for chunk in entry.chunks} for name, entry in table.tensors.items()}
    used = sorted({file for name in needed & held.keys() for file in held[name]})
    index = {old: new for new, old in enumerate(used)}
    tensors = {
        name: entry._replace(chunks=tuple(c._replace(file=index[c.file]) for c in entry.chunks))
        for name, entry in table.tensors.items()
        if held[name] <= index.keys() and (held[name] or name in needed)
    }
    files = [table.files[old] for old in used]
    files = [file.model_copy(update={"origin": file.origin or origin}) for file in files]
    objects = {name: _slimmed(item) for name, item in table.objects.items()}
    return table.model_copy(update={"objects": objects, "files": files, "tensors": tensors})
