"""A model's weights alone, from our files or from other people's."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.errors import MismatchError, bullets, warn
from safeckpt.format.single import VALUE, StoredFile
from safeckpt.format.stored import Stored, View
from safeckpt.format.tree import children
from safeckpt.format.values import decoder_for
from safeckpt.state import dtensor
from safeckpt.state.base import paired
from safeckpt.state.modules.fit import MISSING, UNEXPECTED, below, load, misfits
from safeckpt.state.modules.unwrap import WRAPPER_KEYS, Survey
from safeckpt.torch_private.modules import METADATA, IncompatibleKeys

T = TypeVar("T")

_NESTINGS = (
    *("state_dict", "model", "model_state_dict", "model_state"),
    *("module", "net", "weights", "params"),
)


def find_weights(tree: T, name: str, inside: Callable[[T], Mapping[str, T]]) -> tuple[T, bool]:
    """The state dict within a file's tree, and whether it was found under ``name``."""
    named = False
    while True:
        nested = {key: child for key, child in inside(tree).items() if inside(child)}
        key = next((key for key in (name, f"{name}_state_dict", *_NESTINGS) if key in nested), None)
        if key is None:
            return tree, named
        tree, named = nested[key], named or key in (name, f"{name}_state_dict")


def mappings(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def read_weights(stored: Stored, name: str, module: nn.Module) -> tuple[Any, bool]:
    """One model's state from a checkpoint or a single file, reading no other bytes."""
    view = View(stored)
    if isinstance(stored, StoredFile):
        node, named = find_weights(view.objects[VALUE].state, name, children)
    elif name in view.objects:
        node, named = view.objects[name].state, True
    else:
        modules = [key for key, item in view.objects.items() if item.kind == "module"]
        raise MismatchError(
            f"{stored.location} has no object {name!r}. Pass name= one of its modules: "
            f"{', '.join(modules) or 'it has none'}."
        )
    targets = {}
    if dtensor.in_use():
        with Survey(module, name).unwrapped() as bare:
            targets = dtensor.targets(paired(view.outline(node), bare.state_dict()))
    return decoder_for(view, [node], targets, None, "wanted").decode(node), named


def bare_key(key: str) -> str:
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if part not in WRAPPER_KEYS), leaf])


def _layers(saved: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The state, and what is inside each wrapper that may be around the whole of it."""
    heads = {key.partition(".")[:2] for key in saved}
    for head in WRAPPER_KEYS:
        if heads == {(head, ".")}:
            return [saved, *_layers(below(saved, head))]
    return [saved]


def _renamed(saved: Mapping[str, Any], live: Mapping[str, Any]) -> "OrderedDict[str, Any]":
    """A key that the module has stays. Another may be one of its keys with wrappers in it."""
    # Exact matches tell DataParallel's prefix from a real attribute that is called `module`.
    saved = max(_layers(saved), key=lambda layer: len(layer.keys() & live.keys()))
    free: dict[str, list[str]] = {}
    for key in live:
        if key not in saved:
            free.setdefault(bare_key(key), []).append(key)
    state: OrderedDict[str, Any] = OrderedDict()
    paths = {}
    for key, value in saved.items():
        found = [] if key in live else free.pop(bare_key(key), [])
        new = found[0] if len(found) == 1 else key if key in live else bare_key(key)
        new = key if new != key and (new in saved or new in state) else new
        state[new] = value
        paths[key.rpartition(".")[0]] = new.rpartition(".")[0]
    if metadata := getattr(saved, METADATA, None):
        moved = {new: metadata[old] for old, new in paths.items() if old in metadata}
        vars(state)[METADATA] = {**metadata, **moved}
    return state


def _clean_metadata(saved: Mapping[str, Any], where: str) -> None:
    metadata = getattr(saved, METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(
        type(key) is str and isinstance(entry, dict) and type(entry.get("version", 1)) is int
        for key, entry in metadata.items()
    ):
        raise MismatchError(f"{where} holds a state dict with malformed module versions.")
    for entry in metadata.values():
        # Left by load_state_dict(assign=True). It would swap the optimizer's parameters for others.
        entry.pop("assign_to_params_buffers", None)


def _fill_ties(state: dict[str, Any], named: Mapping[str, nn.Parameter]) -> None:
    """Safetensors files hold a tied parameter under one of its names only."""
    values = {id(parameter): state[key] for key, parameter in named.items() if key in state}
    state.update({k: values[id(p)] for k, p in named.items() if k not in state and id(p) in values})


def apply_weights(
    model: nn.Module, saved: Any, where: str, name: str, *, named: bool, strict: bool
) -> IncompatibleKeys:
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        raise MismatchError(f"{where} holds a {type(saved).__name__}, not a state dict.")
    _clean_metadata(saved, where)
    survey = Survey(model, name)
    with survey.unwrapped() as module:
        live = module.state_dict()
        state = _renamed(saved, live)
        if not named and (name != "model" or not state.keys() & live.keys()):
            # As in Lightning's files, where the model is an attribute of what was saved.
            parts = (below(layer, name) for layer in (*_layers(saved), _renamed(saved, {})))
            state = _renamed(next(filter(None, parts), OrderedDict()), live)
        if not state.keys() & live.keys():
            raise MismatchError(
                f"No key of {where} matches the model, as name={name!r}. The file has "
                f"{_some(saved)}; the model has {_some(live)}. Pass name= the key or the prefix "
                "that the weights are under. Nothing was changed."
            )
        _fill_ties(state, survey.parameters)
        casts = []
        for key, value in state.items():
            target = live.get(key)
            if not (torch.is_tensor(value) and torch.is_tensor(target)) or is_lazy(target):
                continue
            if value.dtype != target.dtype and not value.is_quantized and not target.is_quantized:
                casts.append(f"{key}: {value.dtype} to {target.dtype}")
                value = value.to(target.dtype)
            state[key] = dtensor.shard_like(value, target)
        found = misfits(module, live, state)
        tolerated = () if strict else (MISSING, UNEXPECTED)
        if problems := [f"{key}: {why}" for key, why in found.items() if why not in tolerated]:
            raise MismatchError(
                f"{where} does not fit the model:\n{bullets(problems)}\nBuild the model as it was "
                "saved. strict=False allows missing and extra keys, but no other shapes.\n"
                "Nothing was changed."
            )
        if casts:
            warn(f"Weights from {where} are cast to the model's dtypes:\n{bullets(casts, 3)}")
        result: IncompatibleKeys = load(module, live, state)
        return result


def _some(state: Mapping[str, Any]) -> str:
    return ", ".join(map(repr, list(state)[:4])) + (", ..." if len(state) > 4 else "") or "no keys"
