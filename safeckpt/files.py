"""Single files: what replaces ``torch.save`` and ``torch.load``."""

import os
from typing import IO, Any

from torch import nn

from safeckpt.catalog import read_from
from safeckpt.checkpoint import Checkpoint, locate
from safeckpt.format import single
from safeckpt.format.encode import StateEncoder
from safeckpt.format.foreign import read_foreign
from safeckpt.format.manifest import Summary
from safeckpt.format.stored import View
from safeckpt.format.values import mapped, read_objects
from safeckpt.progress import progress_bar
from safeckpt.state.dtensor import Unsharder
from safeckpt.state.modules.weights import apply_weights, find_weights, mappings, read_weights
from safeckpt.storage import Location, Options, resolve
from safeckpt.storage.base import Source, Store, split
from safeckpt.storage.local import LocalStore
from safeckpt.storage.root import MANIFEST
from safeckpt.storage.stream import StreamSource, write_stream
from safeckpt.torch_private.modules import IncompatibleKeys


def save(obj: Any, f: "Location | IO[bytes]", *, storage_options: Options = None) -> None:
    """Write a tree of tensors and plain values to one file: atomic, durable and checksummed."""
    if isinstance(f, str) and f.endswith(("/", os.sep)):
        raise IsADirectoryError("The path ends with a slash, so it is a directory. Name a file.")
    target = f if _is_stream(f, "write") else resolve(f, storage_options, "write")  # type: ignore[arg-type]
    encoder = StateEncoder(Unsharder(None))
    tree = encoder.encode(obj, "obj")
    payloads = list(encoder.payloads.values())
    summary = Summary.now(size=sum(payload.size for payload in payloads))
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
    *,
    weights_only: bool = True,
    storage_options: Options = None,
) -> Any:
    """Read and verify a file of ``save``. Also reads safetensors and ``torch.save`` files."""
    source, path = _open(f, storage_options)
    place = mapped(map_location, source.describe(path))
    if isinstance(source, Store) and _is_directory(source, path):
        return read_from(source, path, "latest", lambda s: read_objects(View(s), None, place))
    if single.is_ours(source, path):
        return read_objects(View(single.StoredFile(source, path)), single.VALUE, place)
    return read_foreign(source, path, map_location, weights_only)


def load_weights(
    model: nn.Module,
    source: "Location | Checkpoint | IO[bytes]",
    *,
    name: str = "model",
    strict: bool = True,
    storage_options: Options = None,
) -> IncompatibleKeys:
    """Load one model's weights from a root, a checkpoint or a file, whatever wraps either side.

    Returns the missing and the unexpected keys, as ``load_state_dict`` does.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_weights takes a module first, not a {type(model).__name__}.")
    store, path = _open(source, storage_options)
    if isinstance(store, Store) and _is_directory(store, path):
        state, named = read_from(store, path, "latest", lambda s: read_weights(s, name, model))
    elif single.is_ours(store, path):
        state, named = read_weights(single.StoredFile(store, path), name, model)
    else:
        state, named = find_weights(read_foreign(store, path, "cpu", True), name, mappings)
    return apply_weights(model, state, store.describe(path), name, named=named, strict=strict)


def _is_directory(store: Store, path: str) -> bool:
    """A manifest stands for its checkpoint."""
    return split(path)[1] == MANIFEST or not store.is_file(path)


def _is_stream(f: object, method: str) -> bool:
    return not isinstance(f, str | os.PathLike) and hasattr(f, method)


def _open(f: Any, storage_options: Options) -> tuple[Source, str]:
    return (StreamSource(f), "") if _is_stream(f, "read") else locate(f, storage_options)
