"""``save_frozen=False``: frozen tensors that are still as built are recorded, not stored."""

import json
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from safeckpt.errors import MismatchError, bullets
from safeckpt.format.left_out import LeftOut
from safeckpt.state.checksum import Agree, Part, Parts, combine, measure, quick_digest
from safeckpt.state.modules.fit import place
from safeckpt.state.modules.unwrap import Survey
from safeckpt.state.selection import patterns_for
from safeckpt.torch_private.modules import EXTRA_STATE

_ALWAYS_STORED = WeakIdKeyDictionary()


def always_store(parameters: Iterable[torch.Tensor]) -> None:
    """Managers that are built from now on never leave these out: no script can rebuild them."""
    for parameter in parameters:
        _ALWAYS_STORED[parameter] = True


class _Built(NamedTuple):
    form: tuple[Any, ...]
    quick: int | None
    part: Part


class Base:
    """One module's parameters, and what belongs to them, as this rank built them."""

    def __init__(self, survey: Survey) -> None:
        state = survey.state_dict()
        self._built: dict[str, _Built] = {}
        tied: dict[Hashable, _Built] = {}
        for key, owner in _owners(survey, state).items():
            if survey.parameters[owner] in _ALWAYS_STORED:
                continue
            tensor = state[key]
            identity = place(tensor) or key
            if identity not in tied and (part := measure(tensor)):
                tied[identity] = _Built(_form(tensor), quick_digest(tensor), part)
            if identity in tied:
                self._built[key] = tied[identity]
        #: The checksums of the tensors to leave out, as the ranks last agreed.
        self.agreed: dict[str, str] = {}

    def unchanged(self, survey: Survey, *, just_built: bool, on_host: bool) -> Parts:
        state = survey.state_dict()
        owners = _owners(survey, state)
        found: Parts = {}
        for key, owner in owners.items():  # a parameter comes before what belongs to it
            if key not in self._built or survey.parameters[owner].requires_grad:
                continue
            if owner != key and owner in owners and owner not in found:
                continue
            if just_built or self._is_as_built(key, state[key], on_host):
                found[key] = self._built[key].part
        return found

    def _is_as_built(self, key: str, tensor: torch.Tensor, on_host: bool) -> bool:
        form, then, part = self._built[key]
        if form != _form(tensor):
            return False
        now = None if then is None else quick_digest(tensor)
        return measure(tensor, on_host=on_host) == part if now is None else now == then

    def leave_out(self, state: dict[str, Any]) -> dict[str, Any]:
        """Take them out of a state dict. The result is the record of them."""
        taken = {key: state.pop(key) for key in self.agreed if key in state}
        return {k: [str(t.dtype), list(t.shape), self.agreed[k]] for k, t in taken.items()}


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape


def _owners(survey: Survey, state: Mapping[str, Any]) -> dict[str, str]:
    """For the keys of parameters, and of what belongs to one, the parameter's name.

    ``weight`` owns ``weight.absmax`` and ``weight_scale``, and whatever else its module writes into
    the state dict without having registered it.
    """
    named, buffers = survey.parameters, survey.buffers
    keys = [k for k, v in state.items() if torch.is_tensor(v) and not k.endswith(EXTRA_STATE)]
    places = {at: key for key, parameter in named.items() if (at := place(parameter))}
    owners = {key: key for key in keys if key in named}
    siblings: dict[str, list[str]] = {}
    for key in owners:
        siblings.setdefault(key.rpartition(".")[0], []).append(key)
    for key in keys:
        if key in owners:
            continue
        path = key
        while (path := path.rpartition(".")[0]) not in survey.modules:
            pass
        near = siblings.get(path, [])
        found = [places[at]] if (at := place(state[key])) in places else []  # under another key
        found += [name for name in near if key.startswith((f"{name}.", f"{name}_"))]
        if found := found or ([] if key in buffers else near):
            owners[key] = found[0]
    return owners


def misfit(record: LeftOut, live: Any) -> str | None:
    """Why a live tensor cannot be the one that was left out, as far as its outside shows."""
    if not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live) or live.is_meta:
        return "it holds no values now"
    if str(live.dtype) != record.dtype:
        return f"{record.dtype} then, {live.dtype} now"
    if tuple(live.shape) != record.shape:
        return f"shape {record.shape} then, {tuple(live.shape)} now"
    return None


class Expected(NamedTuple):
    """What one module must already hold."""

    prefix: str  # of its keys in ``skip``
    tensors: dict[str, tuple[LeftOut, Any]]
    #: The keys that the checkpoint does hold, which no remedy may skip.
    stored: Collection[str]


def verify(expected: list[Expected], agree: Agree, where: str) -> None:
    """On every rank. Raises unless the live tensors are those that were left out."""

    def work() -> tuple[Parts, dict[str, str]]:
        parts: Parts = {}
        faults = {}
        for prefix, tensors, _ in expected:
            for key, (record, live) in tensors.items():
                if reason := misfit(record, live):
                    faults[prefix + key] = reason
                else:
                    parts[prefix + key] = measure(live)
        return parts, faults

    def decide(ranks: list[tuple[Parts, dict[str, str]]]) -> tuple[dict[str, str], dict[str, str]]:
        checksums: dict[str, str] = {}
        faults = {k: v for _, found in ranks for k, v in found.items()}
        for key in {k for parts, _ in ranks for k in parts}.difference(faults):  # a stage has some
            checksums |= combine([{key: parts[key]} for parts, _ in ranks if key in parts])
        return checksums, faults

    checksums, faults = agree(work, decide)
    lines, skip = [], []
    for prefix, tensors, stored in expected:
        wrong = [k for k, (was, _) in tensors.items() if checksums.get(prefix + k) != was.checksum]
        for name in (prefix + key for key in wrong):
            unknown = "the ranks that restore together do not hold one whole copy of it"
            lines.append(
                f"{name}: {faults.get(name, 'other values' if name in checksums else unknown)}"
            )
        skip += patterns_for(wrong, stored, prefix)
    if lines:
        raise MismatchError(
            f"{where} was saved with save_frozen=False, and the model's frozen tensors are not "
            f"those that it left out:\n{bullets(lines)}\n"
            "Build the model anew as that run did, with the same pretrained weights, dtype and "
            f"seed. Or pass skip={json.dumps(skip)} to load the trained weights onto the frozen "
            "ones that it has now.\nNothing was changed."
        )
