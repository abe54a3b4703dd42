"""``load_weights``: a state dict from anywhere into a module, whatever wraps either side."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.errors import MismatchError, bullets, warn
from safeckpt.format.stored import View
from safeckpt.state import dtensor
from safeckpt.state.checksum import over_meshes
from safeckpt.state.filling import Filling, limit_for
from safeckpt.state.modules import frozen, fsdp, transient
from safeckpt.state.modules.fit import MISSING, UNEXPECTED, place
from safeckpt.state.modules.loading import Loading, fillable, identities, shapes
from safeckpt.state.modules.unwrap import Survey
from safeckpt.state.overlaps import storage
from safeckpt.state.parts import check_local
from safeckpt.state.remedy import Remedy, propose
from safeckpt.state.renamed import moved, moved_notes
from safeckpt.state.selection import Renaming, Selection
from safeckpt.torch_private.modules import METADATA, IncompatibleKeys
from safeckpt.weights.hub import as_published, converted, optional
from safeckpt.weights.keys import matched, parts_under, some_keys
from safeckpt.weights.sources import Weights
from safeckpt.weights.unread import Node, read, shape_of

_UNCHANGED = "Nothing was changed."


class Fitting:
    """Making one gives the stored keys the model's names, and reads those that are wanted."""

    def __init__(
        self,
        model: nn.Module,
        weights: Weights,
        name: str,
        skip: Collection[str],
        renaming: Renaming,
        memory_limit: int | None,
    ) -> None:
        fsdp.reshard(model)
        self._survey = survey = Survey(model, name)
        self._live, self._where = survey.state_dict(), weights.where
        self._given = Remedy(renaming.rules, list(skip))
        state, notes = self._named(weights, name, renaming)
        stored = [*state, *notes.get("omitted", ())]
        if move := as_published(survey, self._live, state):
            state, notes = moved(state, move), moved_notes(notes, move)
        _fill_ties(state, survey.tensors())
        self._lacking: list[str] = []
        if weights.stored is None:
            state = converted(survey.root, self._live, state)
            _fill_ties(state, survey.tensors())
            self._lacking = [key for key in optional(survey.root, self._live) if key not in state]
            state |= {key: self._live[key] for key in self._lacking}
        self._selection = self._selected(skip, [*stored, *state])
        omitted = self._selection.taken(notes.get("omitted", {}))
        wanted = {"state": self._selection.taken(state), "omitted": omitted}
        tensors = {"state": survey.tensors() | self._live, "omitted": survey.tensors()}
        if (local := list(moved(notes.get("local", ()), renaming))) and weights.stored:
            check_local(View(weights.stored), local, self._selection, "and this takes no rank's")
        self._filling = self._plan_filling(wanted, notes, memory_limit)
        stand_ins = self._filling.stand_ins if self._filling else {}
        self._standing = set(map(id, stand_ins.values()))
        values = read(
            {(part, k): value for part, some in wanted.items() for k, value in some.items()},
            {(part, k): value for part, some in tensors.items() for k, value in some.items()},
            stand_ins=stand_ins,
        )
        for (part, key), value in values.items():
            (state if part == "state" else omitted)[key] = value
        self._state, self._notes = state, {**notes, "omitted": omitted}

    def _plan_filling(
        self, wanted: dict[str, dict[str, Any]], notes: dict[str, Any], memory_limit: int | None
    ) -> Filling | None:
        nodes = [each for some in wanted.values() for each in some.values() if type(each) is Node]
        limit = limit_for(nodes[0].view, memory_limit, prefers_none=False) if nodes else None
        if not (nodes and (limit or dtensor.in_use())):
            return None
        state = {key: each for key, each in wanted["state"].items() if type(each) is Node}
        live = fillable(self._survey, state, notes, self._selection, "")
        homes = [(state[key].outline(), tensor, True) for key, tensor in live.items()]
        trees = [each.tree for each in nodes]
        return Filling(nodes[0].view, homes, trees, limit, None, self._survey.tensors().values())

    def _named(
        self, weights: Weights, name: str, renaming: Renaming
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Of the readings of ``name`` in which ``rename`` matches, the one that fits most keys."""
        live, where, omitted = self._live, self._where, weights.notes.get("omitted", ())
        parts, fitting = (
            list(parts_under(weights.state, weights.rest)),
            {*live, *self._survey.vacant},
        )
        unknown = list(renaming.rules)
        readings = [each for part in parts for each in (matched(part, live), part)]
        found = []
        for saved in readings:
            if unmatched := renaming.unmatched([*saved, *omitted]):
                unknown = min(unknown, unmatched, key=len)
                continue
            renaming.require_distinct(dict.fromkeys([*saved, *omitted]), where)
            state, unknown = matched(moved(saved, renaming), live), []
            found.append(state)
        for move in (lambda _: None, partial(as_published, self._survey, live)):
            keys = ([*map(move(each) or str, each), *map(renaming, omitted)] for each in found)
            if any(counts := [len(fitting.intersection(each)) for each in keys]):
                return found[counts.index(max(counts))], moved_notes(weights.notes, renaming)
        if unknown and parts:
            raise MismatchError(
                f"rename has {unknown[0]!r}, which {where} does not have. Give the start of a "
                f"stored key, with no globs. They are {some_keys(parts[-1])}. {_UNCHANGED}"
            )
        remedy = None
        if parts and not renaming:
            stored = {key: shape_of(value) for key, value in matched(parts[-1], live).items()}
            ties = identities(self._survey, "")
            remedy = propose(stored, shapes(live), [*stored, *live], ties, may_rename=True)
        raise MismatchError(
            f"No key of {where} matches the model, as name={name!r}. The file has "
            f"{some_keys(weights.state)}; the model has {some_keys(live)}. Pass name= the key or "
            f"the prefix that the weights are under.\n{self._given.advice(remedy)}{_UNCHANGED}"
        )

    def _selected(self, skip: Collection[str], stored: list[str]) -> Selection:
        selection = Selection(skip, identities(self._survey, ""), stored) if skip else Selection()
        if unknown := [name for name, found in selection.matches.items() if not found]:
            raise MismatchError(
                f"skip names {unknown[0]!r}, which neither the model nor {self._where} has. Use "
                "the keys of the model's state dict, such as "
                f"{some_keys(self._survey.tensors())}. {_UNCHANGED}"
            )
        return selection

    def _conform(self) -> list[str]:
        """Give the values the model's dtypes and shards. The result lists the casts."""
        state, casts = self._state, []
        own = set(map(storage, self._survey.tensors().values())) - {0}
        for key, value in self._selection.taken(state).items():
            target: Any = self._live.get(key)
            is_pair = torch.is_tensor(value) and torch.is_tensor(target) and not is_lazy(target)
            if not is_pair or id(value) in self._standing:
                continue
            is_empty = value.is_meta and not target.is_meta and value.shape == target.shape
            if is_lazy(value) or is_empty:
                raise MismatchError(f"{self._where} has no values for {key}. {_UNCHANGED}")
            is_quantized = value.is_quantized or target.is_quantized
            if value.dtype != target.dtype and value.shape == target.shape and not is_quantized:
                casts.append(f"{key}: {value.dtype} to {target.dtype}")
                value = value.to(target.dtype)
            elif storage(value) in own and place(value) != (place(target) or ()):
                value = value.clone()  # it is the model's own, and may be written to first
            state[key] = dtensor.shard_like(value, target)
        if metadata := getattr(state, METADATA, None):
            # load_state_dict(assign=True) leaves a flag, which would replace the parameters.
            flagless = ({**each, "assign_to_params_buffers": False} for each in metadata.values())
            vars(state)[METADATA] = dict(zip(metadata, flagless, strict=True))
        return casts

    def apply(self, *, strict: bool) -> IncompatibleKeys:
        casts, survey, where = self._conform(), self._survey, self._where
        loading = Loading(survey, self._state, self._notes, self._selection, "")
        loading.staging.turn(False)
        misfits, allowed = loading.misfits, () if strict else (MISSING, UNEXPECTED)
        tolerated = {key for key, why in misfits.items() if why in allowed}
        if problems := [f"{key}: {why}" for key, why in misfits.items() if key not in tolerated]:
            remedy = loading.remedy(may_rename=not self._given.rename, tolerated=tolerated)
            raise MismatchError(
                f"{where} does not fit the model:\n{bullets(problems)}\nBuild the model as it was "
                "saved. strict=False allows missing and extra keys, and skip=[...] leaves the "
                f"tensors that it names as they are.\n{self._given.advice(remedy)}{_UNCHANGED}"
            )
        expected = {key: tensor for key, (_, tensor) in loading.expected.tensors.items()}
        frozen.verify([loading.expected], over_meshes(expected), where)
        if lacking := list(self._selection.taken(dict.fromkeys(self._lacking))):
            warn(
                f"{where} lacks these, as the model's class allows, so they stay as they are:\n"
                f"{bullets(lacking, 4)}\nAfter to_empty(), call the model's init_weights() first."
            )
        if casts:
            warn(f"Weights from {where} are cast to the model's dtypes:\n{bullets(casts, 3)}")
        live = transient.digests(survey.transient, {})
        if notice := transient.notice("", self._notes.get("transient", {}), live):
            warn(notice)
        if self._filling:
            self._filling.fill()
        result, notice = loading.apply()
        if notice:
            warn(notice)
        return result


def _fill_ties(state: dict[str, Any], named: Mapping[str, torch.Tensor]) -> None:
    """Safetensors files hold a tied tensor under one of its names only."""
    values = {id(tensor): state[key] for key, tensor in named.items() if key in state}
    state.update({k: values[id(p)] for k, p in named.items() if k not in state and id(p) in values})
