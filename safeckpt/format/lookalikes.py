"""Files that people take for a checkpoint, named for what they are."""

from safeckpt.storage.base import Source, join, split
from safeckpt.storage.root import MANIFEST, is_data_file

_BY_START = {
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    (b"/annex/objects/", b"../.git/annex/"): "a git-annex pointer. Run `git annex get`",
    (b"<!doctype html", b"<html", b"<?xml", b"<head"): (
        "a web page, as a failed download leaves one. Download it again from a direct link"
    ),
    (b"\x1f\x8b\x08",): "a gzip archive. Unpack it first",
}


def mistaken(source: Source, path: str) -> str | None:
    """A message, if the file is a known kind of wrong one."""
    where, size = source.describe(path), source.size(path)
    if not size:
        return f"{where} is empty: its download, copy or save did not finish. Get it again."
    start = bytes(source.read(path, 0, min(size, 4096))).removeprefix(b"\xef\xbb\xbf").lstrip()
    for starts, what in _BY_START.items():
        if start.lower().startswith(starts):
            return f"{where} is {what}."
    if start.startswith(b"{") and b'"weight_map"' in start:
        return f"{where} is the index of a sharded model. Name the folder that holds it."
    return None


def part_of_a_checkpoint(source: Source, path: str) -> str | None:
    """A message, if the file is one of the tensor files of a manager's checkpoint."""
    directory, name = split(path)
    if not (is_data_file(name) and source.is_file(join(directory, MANIFEST))):
        return None
    return (
        f"{source.describe(path)} is a part of a checkpoint, whose manifest has the checksums and "
        f"the names of its tensors. Name the directory: {source.describe(directory)}"
    )
