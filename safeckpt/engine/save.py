"""One save, from a snapshot to the commit. Every rank runs it; rank 0 also decides and commits."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from safeckpt.distributed.divide import Share, divide
from safeckpt.distributed.group import Group
from safeckpt.engine.layout import FROZEN, lay_out
from safeckpt.engine.reuse import Donors, Trusted
from safeckpt.engine.writer import Attempt, Writer
from safeckpt.errors import MismatchError
from safeckpt.format.courier import reading_devices_here
from safeckpt.format.manifest import (
    Body,
    Digest,
    Entry,
    File,
    Summary,
    Table,
    dump_manifest,
    dump_table,
)
from safeckpt.format.slim import dispensable
from safeckpt.format.stored import Stored
from safeckpt.format.writer import TensorFile
from safeckpt.progress import progress_bar
from safeckpt.state.snapshot import Snapshot
from safeckpt.storage.base import join, may_pass
from safeckpt.storage.root import in_pieces, rank_file
from safeckpt.threads import parallel_map

T = TypeVar("T")


class _Written(NamedTuple):
    """One rank's report."""

    files: list[File]  # for the manifest's own table
    tensors: dict[str, Entry]
    own_table: Digest | None
    size: int
    format_version: int = 1


class UnsharedRootError(MismatchError):
    """Nothing was committed, and each rank has to remove its own files."""


def unshared_root(root: object, rank: int) -> MismatchError:
    return UnsharedRootError(
        f"Ranks 0 and {rank} do not see the same files at {root}. The root must be one that all "
        "ranks share: a network file system or an object store."
    )


@dataclass
class Saver:
    writer: Writer
    group: Group
    incremental: bool
    allow_nonfinite: bool
    progress: bool | None
    trusted: Trusted = field(default_factory=set)

    def save(
        self, snapshot: Snapshot, step: int, facts: dict[str, Any], share: Share | None = None
    ) -> Stored:
        """Returns once the checkpoint is durable. ``facts`` are fields of its summary.

        Given a ``share``, no other tensor is read.
        """
        group, readable = self.group, share.payloads if share else snapshot.payloads.values()
        if not self.allow_nonfinite:
            group.everywhere("a save's checks", lambda: snapshot.check_finite(readable))
        share = share or divide(group, snapshot)
        return self.making_room(partial(self._attempt, snapshot, share, step, facts))

    def making_room(self, work: Callable[[], T]) -> T:
        """Run collective work, and once more if a full disk could be cleared."""
        try:
            return work()
        except OSError as error:
            if not self.group.from_first("a failed save", partial(self._make_room, error)):
                raise
        return work()

    def _make_room(self, error: OSError) -> bool:
        self.writer.keeper.check_not_replaced()  # a later writer's sweep looks like an OSError
        with contextlib.suppress(OSError):
            return self.writer.keeper.make_room(error)
        return False

    def _attempt(
        self, snapshot: Snapshot, share: Share, step: int, facts: dict[str, Any]
    ) -> Stored:
        group, writer = self.group, self.writer
        attempt = group.from_first("the start of a save", lambda: writer.begin(step))
        directory = writer.root.directory(attempt.name)
        committing = False

        def commit(reports: list[_Written]) -> tuple[Summary, int]:
            nonlocal committing
            self._check_shared(directory, reports)
            size = sum(report.size for report in reports)
            summary = Summary.now(
                step=step, size=size, world_size=group.size, **facts, **writer.facts
            )
            summary.format_version = max(report.format_version for report in reports)
            if share.body.get("unions") or share.body.get("local"):
                summary.format_version = max(summary.format_version, 2)
            manifest = dump_manifest(summary, _body(snapshot, share, reports))
            known, committing = (summary, len(manifest)), True
            writer.keeper.commit(
                attempt.name, manifest, Stored(writer.root.store, directory, known)
            )
            return known

        try:
            known = group.agree("a save", lambda: self._write(snapshot, share, attempt), commit)
        except BaseException as error:
            if (group.rank == 0 and not committing) or isinstance(error, UnsharedRootError):
                writer.root.abandon(attempt.name)
            raise
        return Stored(writer.root.store, directory, known)

    def _write(self, snapshot: Snapshot, share: Share, attempt: Attempt) -> _Written:
        root, rank, alone = self.writer.root, self.group.rank, self.group.size == 1
        store, directory = root.store, root.directory(attempt.name)
        apart = dispensable(snapshot.objects) if self.writer.retention.keep_full else None
        common = lay_out(
            snapshot, share.common, f"-s{rank}" if rank else "", self.incremental, apart
        )
        own = lay_out(snapshot, share.own, f"-r{rank}", self.incremental, apart)
        files = sorted(common + own, key=lambda file: -file.data_size)
        size = sum(file.data_size for file in files)
        reusing = any(FROZEN in file.name for file in files)
        donors = Donors(root, attempt.earlier, rank, self.trusted) if reusing else None

        def write(file: TensorFile, advance: Callable[[int], object]) -> File:
            header, path = file.header(), join(directory, file.name)
            record = file.record(header)
            if donors and FROZEN in file.name:
                record.origin = donors.reuse(file, record, path)
            if record.origin:
                advance(file.data_size)
                return record
            store.write(path, len(header) + file.data_size, lambda: file.content(header, advance))
            if FROZEN in file.name:
                self.trusted.add((str(attempt.name), file.name))
            return record

        def write_all() -> tuple[dict[str, File], Digest | None]:
            with progress_bar("Saving", size, self.progress if rank == 0 else False) as advance:
                work = partial(parallel_map, partial(write, advance=advance), files, store.threads)
                done = reading_devices_here(share.payloads, work)
            records = {record.name: record for record in done}
            if alone:
                return records, None
            table = Table.model_construct(objects=share.own_objects, **_table(own, records))
            text = dump_table(table)
            store.write(join(directory, rank_file(rank)), len(text), lambda: in_pieces(text))
            return records, Digest.of(text)

        if rank and store.os_path(directory):  # a mount may not show another node's new directory
            try:
                store.make_directory(directory)
            except OSError as error:
                if may_pass(error) or store.names(root.path):
                    raise
                return _Written([], {}, None, 0)  # rank 0 will miss this rank's file, and say why
        records, digest = store.fill_directory(directory, write_all)
        version = snapshot.format_version
        return _Written(
            **_table(common, records), own_table=digest, size=size, format_version=version
        )

    def _check_shared(self, directory: str, reports: list[_Written]) -> None:
        if len(reports) > 1:
            store = self.writer.root.store
            paths = [join(directory, rank_file(rank)) for rank in range(len(reports))]
            seen = parallel_map(store.is_file, paths, store.threads)
            if not all(seen):
                self.writer.keeper.check_not_replaced()
                raise unshared_root(self.writer.root, seen.index(False))


def _table(files: Sequence[TensorFile], records: dict[str, File]) -> dict[str, Any]:
    tensors: dict[str, Entry] = {}
    for index, file in enumerate(files):
        tensors |= file.entries(index)
    return {"files": [records[file.name] for file in files], "tensors": tensors}


def _body(snapshot: Snapshot, share: Share, reports: list[_Written]) -> Body:
    files, tensors = list(reports[0].files), dict(reports[0].tensors)
    for report in reports[1:]:
        for name, entry in report.tensors.items():
            chunks = tuple(chunk._replace(file=chunk.file + len(files)) for chunk in entry.chunks)
            tensors[name] = entry._replace(chunks=chunks)
        files += report.files
    ranks = [report.own_table for report in reports if report.own_table]
    fields = {"objects": snapshot.objects, "files": files, "tensors": tensors, "ranks": ranks}
    return Body.model_construct(None, **fields | share.body)
