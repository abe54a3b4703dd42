"""One checkpoint's files from one store to another, verified as they are read."""

from collections.abc import Callable, Iterator

from safeckpt.errors import CorruptCheckpointError
from safeckpt.format.manifest import parse_body, parse_summary
from safeckpt.format.reader import (
    DataFile,
    Read,
    check_files,
    checked_start,
    present,
    read_all,
    verified_bytes,
)
from safeckpt.format.stored import Stored
from safeckpt.storage.base import Store, join, split
from safeckpt.storage.root import MANIFEST, in_pieces, rank_file
from safeckpt.threads import parallel_map

#: Where the target has the bytes of a file, by the checkpoint that first wrote them and its name.
Copies = dict[tuple[str, str], str]


def copy_files(
    stored: Stored,
    store: Store,
    directory: str,
    copies: Copies,
    fallback: str | None,
    advance: Callable[[int], object],
) -> bytes:
    """Make all but the manifest durable in ``directory``, and return the manifest.

    No bytes are shared with the checkpoint in ``fallback``. ``CorruptCheckpointError`` means that
    the source is damaged.
    """
    source, path = stored.source, join(stored.path, MANIFEST)
    with present(source, path):
        manifest = bytes(source.read(path, 0, source.size(path)))
    where = source.describe(path)
    parse_body(manifest, parse_summary(lambda n: manifest[:n], len(manifest), where), where)
    reads = stored.reads_by_file()
    damage: list[CorruptCheckpointError] = []

    def copy(file: DataFile) -> None:
        record, target = file.record, join(directory, file.record.name)
        key = record.origin or split(stored.path)[1], record.name

        def content() -> Iterator[memoryview]:
            try:
                yield from verified_bytes(file, reads[file], advance)
            except CorruptCheckpointError as error:  # a store may report it as its own failure
                damage.append(error)
                raise

        donor = copies.get(key) if record.origin else None
        is_apart = donor is not None and split(donor)[0] != fallback
        if (
            donor
            and is_apart
            and _is_sound(store, donor, reads[file])
            and store.duplicate(donor, target)
        ):
            advance(record.data_size)
        else:
            store.write(target, record.header.size + record.data_size, content)
        if "-frozen" in record.name:
            copies[key] = target

    def copy_table(rank: int) -> None:
        text = checked_start(source, join(stored.path, rank_file(rank)), stored.body.ranks[rank])
        store.write(join(directory, rank_file(rank)), len(text), lambda: in_pieces(text))

    def copy_all() -> None:
        parallel_map(copy, sorted(reads, key=lambda file: -file.record.data_size), store.threads)
        parallel_map(copy_table, range(len(stored.body.ranks)), store.threads)

    try:
        store.fill_directory(directory, copy_all)
    except OSError:
        if damage:
            raise damage[0] from None
        raise
    return manifest


def _is_sound(store: Store, path: str, reads: list[Read]) -> bool:
    """A link shares any damage. As for a root, what we sent to a server is not read back."""
    try:
        if reads:
            twin = DataFile(store, path, reads[0].file.record)
            check_files([twin])
            if store.reads_are_cheap:
                read_all([read._replace(file=twin) for read in reads], int)
    except CorruptCheckpointError:
        return False
    return bool(reads)
