"""A checkpoint as it lies in storage: its manifest, and through that its ranks' tables."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from safeckpt.errors import CorruptCheckpointError
from safeckpt.format import shards
from safeckpt.format.manifest import (
    Body,
    Entry,
    StoredObject,
    Summary,
    Table,
    parse_body,
    parse_summary,
    parse_table,
)
from safeckpt.format.reader import DataFile, Read, check_files, present, read_all
from safeckpt.format.tree import BOX, SHAPE, TreeDecoder, references, whole_name
from safeckpt.format.unions import joined
from safeckpt.storage.base import Source, join
from safeckpt.storage.root import MANIFEST, rank_file
from safeckpt.threads import parallel_map


@dataclass
class Part:
    """A table, and the files that it lists."""

    table: Table
    files: list[DataFile]

    def reads(self) -> list[Read]:
        """What it takes to verify every byte."""
        return [
            Read(self.files[chunk.file], name, chunk, None)
            for name, entry in self.table.tensors.items()
            for chunk in entry.chunks
        ]


class Piece(NamedTuple):
    """A stored block of an array: all of it, or one shard."""

    part: Part
    entry: Entry
    box: shards.Box | None  # None for all of it


class Array(NamedTuple):
    """A stored array, described and not read."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Block(NamedTuple):
    """A tensor that can be read only as it was stored: a subclass, or a rank's shard of one."""

    name: str
    shape: tuple[int, ...]
    box: shards.Box  # the part of that shape which it holds


class Stored:
    """A checkpoint directory. Making one reads the summary; the rest is read when needed."""

    def __init__(self, source: Source, path: str, known: tuple[Summary, int] | None = None) -> None:
        """``known`` is the summary and the manifest's size, for whoever has just written it."""
        self.source, self.path = source, path
        self.location = source.describe(path)
        self._ranks: dict[int, Part] = {}
        #: Arrays that were read and verified ahead, by name and block. A read takes them out.
        self.read_ahead: dict[tuple[str, shards.Box | None], Any] = {}
        self.summary, self._size = known or self._read_summary()
        decoder = TreeDecoder(self.location)
        self.config = decoder.decode(self.summary.config)
        self.metrics = decoder.decode(self.summary.metrics) or {}
        if type(self.metrics) is not dict:
            raise CorruptCheckpointError(f"{self.location} has malformed metrics.")

    def _read_summary(self) -> tuple[Summary, int]:
        source, path = self.source, join(self.path, MANIFEST)
        with present(source, path):
            size = source.size(path)
            summary = parse_summary(
                lambda count: bytes(source.read(path, 0, count)), size, source.describe(path)
            )
        if summary.step is None:
            raise CorruptCheckpointError(f"{source.describe(path)} is malformed: it has no step.")
        return summary, size

    def _read_body(self) -> tuple[Body, list[DataFile]]:
        path = join(self.path, MANIFEST)
        with present(self.source, path):
            text = bytes(self.source.read(path, 0, self._size))
        body = parse_body(text, self.summary, self.source.describe(path))
        return body, self._files(body)

    def _files(self, table: Table) -> list[DataFile]:
        return [DataFile(self.source, join(self.path, file.name), file) for file in table.files]

    @functools.cached_property
    def shared(self) -> Part:
        """What all ranks have in common, and rank 0's version of what they do not."""
        body, files = self._read_body()
        if self.summary.world_size != max(len(body.ranks), 1):
            raise CorruptCheckpointError(f"{self.location} does not list a file for each rank.")
        return Part(body, files)

    @property
    def body(self) -> Body:
        assert isinstance(self.shared.table, Body)
        return self.shared.table

    def rank(self, rank: int) -> Part:
        """What one rank wrote for itself: its shards, and whatever differs from rank 0's."""
        if not self.body.ranks:
            return Part(Table(objects={}, files=[], tensors={}), [])
        if rank not in self._ranks:
            path, digest = join(self.path, rank_file(rank)), self.body.ranks[rank]
            where = self.source.describe(path)
            with present(self.source, path):
                if self.source.size(path) != digest.size:
                    raise CorruptCheckpointError(f"{where} is not the size it was written with.")
                table = parse_table(
                    Table, bytes(self.source.read(path, 0, digest.size)), digest, where
                )
            self._ranks[rank] = Part(table, self._files(table))
        return self._ranks[rank]

    def parts(self) -> list[Part]:
        ranks = range(len(self.body.ranks))
        return [self.shared, *parallel_map(self.rank, ranks, self.source.threads)]

    def reads_by_file(self) -> dict[DataFile, list[Read]]:
        reads: dict[DataFile, list[Read]] = {}
        for part in self.parts():
            reads |= {file: [] for file in part.files}
            for read in part.reads():
                reads[read.file].append(read)
        return reads

    def verify(self, advance: Callable[[int], object] = int) -> None:
        """Read and check every byte, in bounded memory."""
        parts = self.parts()
        check_files(file for part in parts for file in part.files)
        for part in parts:
            read_all(part.reads(), advance)
        for rank in range(self.summary.world_size):
            view = View(self, rank)
            own = view.objects if rank == 0 else self.rank(rank).table.objects
            for name in references([[item.state, item.notes] for item in own.values()]):
                view.array(name)
        for name in self.body.sharded:
            list(View(self).pieces(name))


class View:
    """A checkpoint as one of the ranks that saved it had it."""

    def __init__(self, stored: Stored, rank: int = 0) -> None:
        self.stored = stored
        self._shared = stored.shared
        self._own = stored.rank(rank) if rank or stored.body.unions else self._shared
        self._sharded = stored.body.sharded
        self.objects: dict[str, StoredObject] = {
            **self._shared.table.objects,
            **self._own.table.objects,
        }
        #: Of the objects that are unions, what this rank held.
        self.parts = {
            name: self.objects[name] for name in stored.body.unions if name in self.objects
        }
        try:
            for name, own in self.parts.items() if rank else ():
                self.objects[name] = joined(own, [stored.body.objects[name]])
        except (LookupError, TypeError, ValueError, AttributeError):
            raise CorruptCheckpointError(f"{stored.location} has malformed parts.") from None
        if not rank:
            self.objects |= stored.body.objects

    def array(self, name: str) -> Array:
        found = self._sharded.get(name) or self._unsharded(name).entry
        return Array(name, found.dtype, found.shape)

    def pieces(self, name: str, wanted: shards.Box | None = None) -> Iterator[Piece]:
        """The stored blocks of an array that overlap ``wanted``."""
        array = self._sharded.get(name)
        if array is None:
            yield self._unsharded(name)
            return
        mesh = self.stored.body.meshes[array.mesh]
        for rank, box in shards.pieces(array, mesh, wanted or shards.whole(array.shape)):
            part = self.stored.rank(rank)
            entry = part.table.tensors.get(name)
            if entry is None or entry[:2] != (array.dtype, shards.extent(box)):
                raise CorruptCheckpointError(
                    f"{self.stored.location} lacks rank {rank}'s shard of {name!r}."
                )
            yield Piece(part, entry, box)

    def _unsharded(self, name: str) -> Piece:
        for part in (self._own, self._shared):
            if entry := part.table.tensors.get(name):
                return Piece(part, entry, None)
        raise CorruptCheckpointError(f"{self.stored.location} does not list its tensor {name!r}.")

    def with_members(self, names: Iterable[str]) -> list[str]:
        """These objects, and those that are stored apart and belong inside them."""
        names = list(names)
        members = references([self.objects[name].state for name in names], "object")
        if any(member not in self.objects for member in members):
            raise CorruptCheckpointError(f"{self.stored.location} lacks an object that it names.")
        return list(dict.fromkeys(members + names))

    def outline(self, node: Any) -> Any:
        """A tree's value with nothing read: an ``Array`` stands for each tensor and array."""
        return _Outliner(self).decode(node)


class _Outliner(TreeDecoder):
    def __init__(self, view: View) -> None:
        super().__init__(view.stored.location)
        self.view = view

    def instance(self, content: Any) -> Any:
        parts = super().instance(content)
        if content["kind"] not in ("tensor", "shard"):
            return parts
        shape = tuple(parts[SHAPE])
        box = tuple(range(*span) for span in parts[BOX]) if BOX in parts else shards.whole(shape)
        return Block(whole_name(content), shape, box)

    def other(self, tag: str, content: Any) -> Any:
        is_dense = tag == "torch.Tensor" and "data" in content  # its attributes may be tensors too
        names = references(content["data"] if is_dense else {tag: content})
        if tag == "packed":
            return tag
        return self.view.array(names[0]) if names else f"{tag}({content})"
