"""A model's weights alone, from our files or from other people's."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.errors import MismatchError, bullets, warn
from safeckpt.format.left_out import left_out
from safeckpt.format.single import VALUE, StoredFile
from safeckpt.format.stored import Stored, View
from safeckpt.format.tree import children
from safeckpt.format.values import decoder_for
from safeckpt.state import dtensor
from safeckpt.state.base import paired
from safeckpt.state.checksum import over_meshes
from safeckpt.state.modules import frozen, fsdp, transient
from safeckpt.state.modules.fit import MISSING, UNEXPECTED, below
from safeckpt.state.modules.loading import Loading, identities
from safeckpt.state.modules.unwrap import WRAPPER_KEYS, Survey
from safeckpt.state.selection import Selection
from safeckpt.torch_private.modules import METADATA, IncompatibleKeys

T = TypeVar("T")

#: Those of a module's notes that bear on its weights.
_NOTES = ("made", "devices", "omitted", "transient", "uninitialized")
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


class Weights(NamedTuple):
    state: Any
    #: Whether it was found under the name that was asked for.
    named: bool
    #: What a manager's checkpoint says of it besides.
    notes: Mapping[str, Any] = {}


def stored_keys(view: View, name: str) -> list[str]:
    """All the tensors that a checkpoint knows a module to have."""
    item = view.objects[name]
    omitted = children(children(item.notes).get("omitted"))
    return [*children(item.state), *omitted, *left_out(view, name)]


def read_weights(stored: Stored, name: str, module: nn.Module) -> Weights:
    """One model's state from a checkpoint or a single file, reading no other bytes."""
    view, notes, records = View(stored), {}, {}
    if isinstance(stored, StoredFile):
        node, named = find_weights(view.objects[VALUE].state, name, children)
    elif name in view.objects:
        node, named, records = view.objects[name].state, True, left_out(view, name)
        notes = {k: v for k, v in children(view.objects[name].notes).items() if k in _NOTES}
    else:
        modules = [key for key, item in view.objects.items() if item.kind == "module"]
        raise MismatchError(
            f"{stored.location} has no object {name!r}. Pass name= one of its modules: "
            f"{', '.join(modules) or 'it has none'}."
        )
    targets = {}
    if dtensor.in_use():
        survey = Survey(module, name)
        outlines = [view.outline(node), view.outline(notes.get("omitted"))]
        live = [survey.tensors() | survey.state_dict(), survey.tensors()]
        targets = dtensor.targets(paired(outlines, live))
    decoder = decoder_for(view, [node, *notes.values()], targets, None, "wanted")
    state = decoder.decode(node)
    if records and isinstance(state, dict):
        state.update(records)
    return Weights(state, named, {key: decoder.decode(each) for key, each in notes.items()})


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
    model: nn.Module,
    weights: Weights,
    where: str,
    name: str,
    *,
    strict: bool,
    skip: Collection[str],
) -> IncompatibleKeys:
    saved, named, notes = weights
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        raise MismatchError(f"{where} holds a {type(saved).__name__}, not a state dict.")
    _clean_metadata(saved, where)
    fsdp.reshard(model)
    survey = Survey(model, name)
    live = survey.state_dict()
    state = _renamed(saved, live)
    if not named and (name != "model" or not state.keys() & live.keys()):
        # As in Lightning's files, where the model is an attribute of what was saved.
        parts = (below(layer, name) for layer in (*_layers(saved), _renamed(saved, {})))
        state = _renamed(next(filter(None, parts), OrderedDict()), live)
    if not state.keys() & {*live, *survey.vacant}:
        raise MismatchError(
            f"No key of {where} matches the model, as name={name!r}. The file has "
            f"{_some(saved)}; the model has {_some(live)}. Pass name= the key or the prefix "
            "that the weights are under. Nothing was changed."
        )
    _fill_ties(state, survey.parameters)
    selection = _selection(survey, skip, [*state, *notes.get("omitted", ())], where)
    casts = []
    for key, value in selection.taken(state).items():
        target = live.get(key)
        if not (torch.is_tensor(value) and torch.is_tensor(target)) or is_lazy(target):
            continue
        is_alike = value.shape == target.shape and not (value.is_quantized or target.is_quantized)
        if value.dtype != target.dtype and is_alike:
            casts.append(f"{key}: {value.dtype} to {target.dtype}")
            value = value.to(target.dtype)
        state[key] = dtensor.shard_like(value, target)
    loading = Loading(survey, state, notes, selection, "")
    loading.staging.turn(False)
    tolerated = () if strict else (MISSING, UNEXPECTED)
    if problems := [f"{k}: {why}" for k, why in loading.misfits.items() if why not in tolerated]:
        raise MismatchError(
            f"{where} does not fit the model:\n{bullets(problems)}\nBuild the model as it was "
            "saved. strict=False allows missing and extra keys, and skip=[...] leaves the tensors "
            "that it names as they are.\nNothing was changed."
        )
    expected = {key: tensor for key, (_, tensor) in loading.expected.tensors.items()}
    frozen.verify([loading.expected], over_meshes(expected), where)
    if casts:
        warn(f"Weights from {where} are cast to the model's dtypes:\n{bullets(casts, 3)}")
    if notice := transient.notice(
        "", notes.get("transient", {}), transient.digests(survey.transient, {})
    ):
        warn(notice)
    result, notice = loading.apply()
    if notice:
        warn(notice)
    return result


def _selection(survey: Survey, skip: Collection[str], stored: list[str], where: str) -> Selection:
    selection = Selection(skip, identities(survey, ""), stored) if skip else Selection()
    if unknown := [name for name, found in selection.matches.items() if not found]:
        raise MismatchError(
            f"skip names {unknown[0]!r}, which neither the model nor {where} has. Use the keys of "
            f"the model's state dict, such as {_some(survey.tensors())}. Nothing was changed."
        )
    return selection


def _some(state: Mapping[str, Any]) -> str:
    return ", ".join(map(repr, list(state)[:4])) + (", ..." if len(state) > 4 else "") or "no keys"
