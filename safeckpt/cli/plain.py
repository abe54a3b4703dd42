"""Writes the files of ``export``, which are read without safeckpt."""

import functools
import operator
import pickle
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import torch

from safeckpt.cli.contents import Contents, identity, outline, read
from safeckpt.cli.outline import leaves
from safeckpt.cli.sources import Place
from safeckpt.errors import UnsupportedTypeError, bullets, warn
from safeckpt.format import memory, subclasses
from safeckpt.format.encode import TensorPayload
from safeckpt.format.left_out import warn_of_left_out
from safeckpt.format.single import VALUE
from safeckpt.format.stored import Stored, View
from safeckpt.format.tree import BOX, SHAPE, Member, references
from safeckpt.format.values import read_objects
from safeckpt.format.writer import TensorFile
from safeckpt.progress import progress_bar
from safeckpt.storage.base import split
from safeckpt.storage.local import LocalStore

_PIECE_BYTES = 1 << 20


def write_weights(contents: Contents, name: str | None, out: Place) -> None:
    state = contents.part(name)
    if contents.checkpoint:
        chosen = [key for key, value in contents.tree.items() if value is state]
        warn_of_left_out(View(contents.checkpoint), chosen)
    if not isinstance(state, Mapping) or not state:
        raise UnsupportedTypeError(
            f"Found no state dict in {contents.location}. Pick one with --name, or export to .pt."
        )
    if wrapped := [key for key, value in state.items() if _is_subclass(value)]:
        warn(
            f"Safetensors holds no tensor subclass, such as {wrapped[0]}, so the plain tensors "
            "inside each are exported. load_weights() reads them whole from the checkpoint."
        )
        state = dict(_unwrapped(state, ""))
    tensors = dict(zip(state, read(list(state.values()), None), strict=True))
    if unfit := [f"{key}: {why}" for key, value in tensors.items() if (why := _unfit(key, value))]:
        raise UnsupportedTypeError(
            f"Safetensors cannot hold all of this state of {contents.location}:\n{bullets(unfit)}\n"
            "Pick a model with --name, or export to .pt."
        )
    first: dict[Hashable, str] = {}
    names = {key: first.setdefault(identity(tensor), key) for key, tensor in tensors.items()}
    file = TensorFile(str(out), [TensorPayload(key, tensors[key], None) for key in first.values()])
    # As the safetensors package notes the names that it leaves out.
    header = file.header({key: kept for key, kept in names.items() if key not in (kept, "format")})
    out.store.make_directory(split(out.path)[0])
    with progress_bar("Writing", file.data_size, None) as bar:
        out.store.publish(out.path, len(header) + file.data_size, lambda: file.content(header, bar))


def _is_subclass(value: Any) -> bool:
    """One rank's shard of one is not: it would pass for the whole."""
    return isinstance(value, dict) and SHAPE in value and BOX not in value


def _unwrapped(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[Any, Any]]:
    for key, value in state.items():
        if _is_subclass(value):
            yield from _unwrapped(subclasses.inner(value), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}" if prefix else key, value


def _unfit(key: Any, value: Any) -> str | None:
    if not isinstance(key, str) or key == "__metadata__":
        return "not a name that a tensor can have"
    if isinstance(value, dict) and BOX in value:
        return "a tensor subclass in shards, which only the ranks that saved it can join"
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}, not a tensor"
    if value.layout is not torch.strided or value.is_nested or value.is_meta:
        return "not a dense tensor"
    return None if value.dtype in memory.DTYPE_CODES else str(value.dtype)


def write_state(contents: Contents, name: str | None, out: Place) -> None:
    state = _state(contents, name)
    directory = split(out.path)[0]
    out.store.make_directory(directory)
    # Through a file, or memory would hold it twice; and not in TMPDIR, which is often small.
    with tempfile.TemporaryFile(
        dir=directory if isinstance(out.store, LocalStore) else None
    ) as file:
        torch.save(state, file)
        size = file.tell()

        def pieces() -> Iterator[bytes]:
            file.seek(0)
            return iter(lambda: file.read(_PIECE_BYTES), b"")

        out.store.publish(out.path, size, pieces)
        if needs := _needs_pickle(file):
            warn(f"{out} holds {needs}, so torch.load needs weights_only=False to open it.")


def _state(contents: Contents, name: str | None) -> Any:
    if contents.checkpoint:
        return _objects(contents.checkpoint, name)
    if contents.stored:
        contents = Contents(contents.location, _read_plain(View(contents.stored), VALUE))
    return contents.tree if name is None else contents.part(name)


def _read_plain(view: View, name: str | None) -> Any:
    names = view.with_members(view.objects if name is None else [name] * (name in view.objects))
    if classes := references([view.objects[each].state for each in names], "class"):
        warn(
            f"Instances of {', '.join(classes):.500} are exported as plain values. To keep their "
            "classes, call torch.save(safeckpt.load(...), ...) in a script that has them."
        )
    return read_objects(view, name, classes="unused")


def _objects(stored: Stored, name: str | None) -> Any:
    view = View(stored)
    values = _read_plain(view, name)
    if name is not None:
        values = {name: values}
    if own := [key for key in values if key in stored.body.per_rank]:
        warn(f"The ranks differ in {', '.join(own)}. Only rank 0's is exported.")
    for key, value in values.items():
        _convert(view, key, value)
    if name is not None:
        return values[name]
    return {**values, "global_step": stored.summary.step, "config": stored.config}


def _convert(view: View, name: str, state: Any) -> None:
    """Give an object's state, in place, the form that torch and numpy have for it."""
    item = view.objects[name]
    if item.kind == "optimizer":
        _by_position(state)
    elif item.kind in ("rng", "generator", "loader"):
        _without_numpy(state)
    elif item.kind == "container":
        for path, leaf in leaves(outline(view, item.state)):
            if isinstance(leaf, Member):
                _convert(view, leaf.name, functools.reduce(operator.getitem, path, state))


def _by_position(state: dict[str, Any]) -> None:
    """An optimizer's state as torch numbers it. Ours goes by the parameters' names."""
    names = [name for group in state["param_groups"] for name in group["params"]]
    index = {name: at for at, name in enumerate(names)}
    state["state"] = {index.get(key, key): value for key, value in state["state"].items()}
    for group in state["param_groups"]:
        group["params"] = [index[name] for name in group["params"]]


def _without_numpy(state: Any, is_generator: bool = False) -> None:
    """``torch.load`` refuses arrays by default, and numpy's generators take lists as well."""
    if isinstance(state, dict):
        is_generator = is_generator or "bit_generator" in state
        for key, value in state.items():
            if is_generator and isinstance(value, np.ndarray):
                state[key] = value.tolist()
            else:
                _without_numpy(value, is_generator)
    elif isinstance(state, list | tuple):
        for value in state:
            _without_numpy(value)


def _needs_pickle(file: IO[bytes]) -> str:
    file.seek(0)
    try:
        return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
    except pickle.UnpicklingError:
        return "values that the restricted reader does not know"
