"""A whole state as ``export`` writes it, for ``torch.load``."""

import functools
import operator
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch

from safeckpt.cli.contents import Contents, outline
from safeckpt.cli.outline import leaves
from safeckpt.cli.sources import Place
from safeckpt.cli.weights import weights_of
from safeckpt.errors import warn
from safeckpt.format.single import VALUE
from safeckpt.format.stored import Stored, View
from safeckpt.format.tree import Member, children, references
from safeckpt.format.values import read_objects
from safeckpt.storage.base import split
from safeckpt.storage.local import LocalStore

_PIECE_BYTES = 1 << 20


def write_pickle(state: Any, out: Place) -> None:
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


def whole_state(contents: Contents, name: str | None) -> Any:
    """Everything, or what ``name`` names, in the form that torch has for it."""
    if contents.checkpoint and name is not None and name not in contents.tree:
        return weights_of(contents, name, None)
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
        if children(children(item.notes).get("parameters")):
            warn(
                f"{name} trains tensors that belong to no registered object, and the export "
                "lacks them. Give them to the manager in objects={...}."
            )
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
