"""Single files: what replaces ``torch.save`` and ``torch.load``."""

import os
from collections.abc import Iterable, Mapping
from typing import IO, Any

import torch
from torch import nn

from safeckpt import devices
from safeckpt.catalog import read_from
from safeckpt.checkpoint import Checkpoint
from safeckpt.engine.arguments import byte_count, skipped_names
from safeckpt.format import single
from safeckpt.format.courier import reading_devices_here
from safeckpt.format.dcp import read_whole
from safeckpt.format.encode import StateEncoder
from safeckpt.format.folders import foreign_entry, read_folder
from safeckpt.format.foreign import Trust, read_foreign, warn_unverified
from safeckpt.format.manifest import Summary
from safeckpt.format.stored import View
from safeckpt.format.streams import NextSave
from safeckpt.format.values import mapped, read_objects
from safeckpt.format.writer import TensorFile
from safeckpt.progress import progress_bar
from safeckpt.state.dtensor import Unsharder
from safeckpt.state.selection import Renaming
from safeckpt.storage import Location, Options, resolve
from safeckpt.storage.base import Store, split
from safeckpt.storage.local import LocalStore
from safeckpt.storage.stream import write_stream
from safeckpt.torch_private.modules import IncompatibleKeys
from safeckpt.weights.averaging import mean_of
from safeckpt.weights.loading import Fitting
from safeckpt.weights.sources import (
    WeightsSource,
    is_directory,
    is_stream,
    open_source,
    with_weights,
)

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
    target = f if is_stream(f, "write") else resolve(f, storage_options, "write")  # type: ignore[arg-type]
    encoder = StateEncoder(Unsharder(None))
    devices.wait_for_kernels()
    tree = encoder.encode(obj, "obj")
    devices.wait_for_kernels()  # those that the encoding began
    payloads = list(encoder.payloads.values())
    encoder.warn_of_depth()
    summary = Summary.now(size=sum(p.size for p in payloads), format_version=encoder.version)
    reading_devices_here(
        payloads,
        lambda: _write(target, *single.lay_out(tree, payloads, summary, LocalStore.threads)),
    )


def _write(target: Any, file: TensorFile, header: bytes) -> None:
    with progress_bar("Saving", file.data_size, None) as advance:
        if not isinstance(target, tuple):
            write_stream(target, file.content(header, advance))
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
    """Read and verify a file of ``save``. Also reads the files and folders of others.

    The arguments about pickle are for ``torch.save``'s files. ``mmap`` changes nothing: a file is
    verified, so it is read whole.
    """
    if unknown := pickle_load_args.keys() - _UNPICKLING:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    trust = Trust(weights_only is None or bool(weights_only), options=pickle_load_args)
    if not trust.weights_only:  # else torch would take a module for leave to run code, or refuse it
        pickle_load_args["pickle_module"] = pickle_module
    source, path, which = open_source(f, storage_options)
    place, cpu = mapped(map_location, source.describe(path)), torch.device("cpu")
    if isinstance(source, Store) and is_directory(source, path):
        if which != "latest" or not (entry := foreign_entry(source, path)):
            return read_from(source, path, which, lambda s: read_objects(View(s), None, place))
        value = read_whole(read_folder(source, path, entry, trust), lambda each: place(each, cpu))
        warn_unverified(source.describe(path))
    elif single.is_ours(source, path):
        value = read_objects(View(single.StoredFile(source, path)), single.VALUE, place)
    else:
        value = read_foreign(source, path, map_location, trust)
        warn_unverified(source.describe(path))
    if isinstance(source, NextSave):
        source.pass_over()
    return value


def load_weights(
    model: nn.Module,
    source: WeightsSource,
    *,
    name: str = "model",
    strict: bool = True,
    skip: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    memory_limit: int | str | None = None,
    storage_options: Options = None,
) -> IncompatibleKeys:
    """Load one model's weights from a root, a checkpoint, a file, a folder or a dict.

    ``name`` may go on into a submodule. ``rename`` maps stored prefixes to the model's, and
    ``skip`` names, with globs, the parts of the model that stay as they are.
    Returns the missing and the unexpected keys, as ``load_state_dict`` does.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_weights takes a module first, not a {type(model).__name__}.")
    skipped, renaming = skipped_names(skip), Renaming(rename)
    limit = byte_count("memory_limit", memory_limit)
    fitting = with_weights(
        source,
        name,
        storage_options,
        lambda found: Fitting(model, found, name, skipped, renaming, limit),
    )
    return fitting.apply(strict=strict)


def average(
    sources: Iterable[WeightsSource], *, name: str = "model", storage_options: Options = None
) -> dict[str, Any]:
    """The mean of one model's weights in several sources, as a state dict on the CPU.

    Floats are summed in float32 or wider, and keep their dtype. The rest comes from the last.
    """
    if isinstance(sources, str | bytes | Mapping) or not isinstance(sources, Iterable):
        raise TypeError(
            f"average takes several sources, not one {type(sources).__name__}. Pass a list, such "
            "as safeckpt.checkpoints(root)[-5:]."
        )
    return mean_of(
        [with_weights(each, name, storage_options, lambda w: w) for each in sources], name
    )
