"""Replacing a checkpoint by its slim copy. At every moment one of the two is committed."""

import secrets

from safeckpt.format.notes import copy_notes, mark, unmark
from safeckpt.format.reader import DataFile, check_files, verified_bytes
from safeckpt.format.slim import Slim, slim_form
from safeckpt.format.stored import Stored
from safeckpt.storage.base import join
from safeckpt.storage.root import EXPIRING, MANIFEST, Name, Root, in_pieces, rank_file
from safeckpt.storage.staging import Leftovers
from safeckpt.threads import parallel_map


class NothingToSlim(Exception):
    pass


def slim(root: Root, name: Name, earlier: Name | None) -> Name | None:
    """The copy's name, or None if the original was pinned or deleted meanwhile.

    ``earlier`` is a copy that a job committed before it died.
    """
    store, original = root.store, root.directory(name)
    sibling, manifest = earlier or name._replace(slim=secrets.token_hex(4)), None
    try:
        if not earlier:
            stored = Stored(store, original)
            if store.is_link(original) or not (form := slim_form(stored)):
                raise NothingToSlim
            root.begin(sibling)
            _fill(stored, form, root, sibling)
            manifest = form.manifest
        notes = mark(store, original, EXPIRING, None)
        if notes is not None and not notes.pinned:
            copy_notes(notes.files, (store, original), (store, root.directory(sibling)))
    except NothingToSlim:
        raise
    except Exception:
        if not earlier:
            root.abandon(sibling)
        raise
    if notes is None or notes.pinned:
        if not earlier:
            root.abandon(sibling)
        unmark(store, original, EXPIRING)
        return None
    if manifest:
        root.commit(sibling, manifest)
    else:
        Leftovers(store, join(root.directory(sibling), MANIFEST)).remove()
    root.delete(name)
    return sibling


def _fill(stored: Stored, form: Slim, root: Root, name: Name) -> None:
    store, directory, reads = root.store, root.directory(name), stored.reads_by_file()

    def copy(file: DataFile) -> None:
        record, path = file.record, join(directory, file.record.name)
        if not store.duplicate(file.path, path):
            size = record.header.size + record.data_size
            store.write(path, size, lambda: verified_bytes(file, reads[file], int))

    def write_table(rank: int) -> None:
        text = form.rank_tables[rank]
        store.write(join(directory, rank_file(rank)), len(text), lambda: in_pieces(text))

    def fill() -> None:
        parallel_map(copy, form.files, store.threads)
        parallel_map(write_table, range(len(form.rank_tables)), store.threads)

    check_files(form.files)
    store.fill_directory(directory, fill)
    check_files(DataFile(store, join(directory, f.record.name), f.record) for f in form.files)
