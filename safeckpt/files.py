"""Single files: what replaces ``torch.save`` and ``torch.load``."""

import os
from collections.abc import Iterable
from typing import IO, Any

from torch import nn

from safeckpt.catalog import read_from
from safeckpt.checkpoint import Checkpoint, locate
from safeckpt.engine.arguments import skipped_names
from safeckpt.format import single
from safeckpt.format.encode import StateEncoder
from safeckpt.format.foreign import read_foreign
from safeckpt.format.manifest import Summary
from safeckpt.format.stored import View
from safeckpt.format.streams import NextSave
from safeckpt.format.values import mapped, read_objects
from safeckpt.progress import progress_bar
from safeckpt.state.dtensor import Unsharder
from safeckpt.state.modules.weights import (
    Weights,
    apply_weights,
    find_weights,
    mappings,
    read_weights,
)
from safeckpt.storage import Location, Options, resolve
from safeckpt.storage.base import Source, Store, split
from safeckpt.storage.local import LocalStore
from safeckpt.storage.root import MANIFEST
from safeckpt.storage.stream import write_stream
from safeckpt.torch_private.modules import IncompatibleKeys

_UNPICKLING = {"encoding", "errors", "fix_imports", "buffers"}


def save(
    obj: Any,
    f: "Location | IO[bytes]",
    pickle_module: Any = None,
    pickle_protocol: int | None = None,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    storage_options: Options = None,
) -> None:
    """Write a tree of tensors and plain values to one file: atomic, durable and checksummed.

    The arguments after ``f`` are ``torch.save``'s. Nothing is pickled, so they change nothing.
    """
    if isinstance(f, str) and f.endswith(("/", os.sep)):
        raise IsADirectoryError("The path ends with a slash, so it is a directory. Name a file.")
    target = f if _is_stream(f, "write") else resolve(f, storage_options, "write")  # type: ignore[arg-type]
    encoder = StateEncoder(Unsharder(None))
    tree = encoder.encode(obj, "obj")
    payloads = list(encoder.payloads.values())
    encoder.warn_of_depth()
    summary = Summary.now(size=sum(p.size for p in payloads), format_version=encoder.version)
    file, header = single.lay_out(tree, payloads, summary, LocalStore.threads)
    with progress_bar("Saving", file.data_size, None) as advance:
        if not isinstance(target, tuple):
            write_stream(target, file.content(header, advance))  # type: ignore[arg-type]
            return
        store, path = target
        if isinstance(store, LocalStore) and os.path.exists(path) and not os.path.isfile(path):
            kind = IsADirectoryError if os.path.isdir(path) else FileExistsError
            raise kind(f"{store.describe(path)} exists and is no regular file. Name a file.")
        store.make_directory(split(path)[0])
        store.publish(path, len(header) + file.data_size, lambda: file.content(header, advance))


def load(
    f: "Location | Checkpoint | IO[bytes]",
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = True,
    mmap: bool | None = None,
    storage_options: Options = None,
    **pickle_load_args: Any,
) -> Any:
    """Read and verify a file of ``save``. Also reads safetensors and ``torch.save`` files.

    The arguments about pickle are for ``torch.save``'s files. ``mmap`` changes nothing: a file is
    verified, so it is read whole.
    """
    if unknown := pickle_load_args.keys() - _UNPICKLING:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    is_trusted = weights_only is not None and not weights_only
    if is_trusted:  # else torch would take a module for leave to run code, or refuse it
        pickle_load_args["pickle_module"] = pickle_module
    source, path = _open(f, storage_options)
    place = mapped(map_location, source.describe(path))
    if isinstance(source, Store) and _is_directory(source, path):
        return read_from(source, path, "latest", lambda s: read_objects(View(s), None, place))
    if single.is_ours(source, path):
        value = read_objects(View(single.StoredFile(source, path)), single.VALUE, place)
    else:
        value = read_foreign(source, path, map_location, not is_trusted, **pickle_load_args)
    if isinstance(source, NextSave):
        source.pass_over()
    return value


def load_weights(
    model: nn.Module,
    source: "Location | Checkpoint | IO[bytes]",
    *,
    name: str = "model",
    strict: bool = True,
    skip: str | Iterable[str] = (),
    storage_options: Options = None,
) -> IncompatibleKeys:
    """Load one model's weights from a root, a checkpoint or a file, whatever wraps either side.

    ``skip`` names, with globs, the parts of the model that stay as they are.
    Returns the missing and the unexpected keys, as ``load_state_dict`` does.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_weights takes a module first, not a {type(model).__name__}.")
    store, path = _open(source, storage_options)
    if isinstance(store, Store) and _is_directory(store, path):
        weights = read_from(store, path, "latest", lambda s: read_weights(s, name, model))
    elif single.is_ours(store, path):
        weights = read_weights(single.StoredFile(store, path), name, model)
    else:
        weights = Weights(*find_weights(read_foreign(store, path, "cpu", True), name, mappings))
    if isinstance(store, NextSave):
        store.pass_over()
    where, skipped = store.describe(path), skipped_names(skip)
    return apply_weights(model, weights, where, name, strict=strict, skip=skipped)


def _is_directory(store: Store, path: str) -> bool:
    """A manifest stands for its checkpoint."""
    return split(path)[1] == MANIFEST or not store.is_file(path)


def _is_stream(f: object, method: str) -> bool:
    return not isinstance(f, str | os.PathLike) and hasattr(f, method)


def _open(f: Any, storage_options: Options) -> tuple[Source, str]:
    return (NextSave(f), "") if _is_stream(f, "read") else locate(f, storage_options)
