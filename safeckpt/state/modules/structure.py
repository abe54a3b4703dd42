"""What training makes of a module's structure: which tensors it has, of what shapes and dtypes."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from safeckpt.errors import UnsupportedTypeError
from safeckpt.imported import imported_types
from safeckpt.state import dtensor
from safeckpt.state.base import distinct
from safeckpt.state.modules.fit import owner_with_logic, place
from safeckpt.state.modules.unwrap import Survey
from safeckpt.torch_private import modules as private

#: A tensor's shape and dtype, and whatever else decides which values it can take.
Form = tuple[Any, ...]
PLAIN = (torch.Tensor, nn.Parameter)
#: Where ema_pytorch keeps the copy that it makes at its first update, in its lazy mode.
EMA_COPY = "ema_model"


def is_lazy_ema(module: nn.Module) -> bool:
    return isinstance(module, imported_types("ema_pytorch", "EMA"))


def forms(survey: Survey) -> dict[str, Form]:
    """Empty for a tensor that has no shape yet."""
    buffers = survey.buffers
    tensors = survey.tensors()
    found: dict[str, Form] = {}
    for key, tensor in tensors.items():
        try:
            found[key] = form = tensor.shape, tensor.dtype
        except RuntimeError:
            found[key] = ()
            continue
        if type(tensor) not in PLAIN and not dtensor.is_dtensor(tensor):
            found[key] = (*form, type(tensor).__name__)
    for key, tensor in buffers.items():
        if found[key] and (tensor.layout is not torch.strided or distinct(tensor)):
            found[key] += (tensor.layout,)
    if len(set(map(id, tensors.values()))) < len(tensors):
        first: dict[int, str] = {}
        for key, tensor in tensors.items():
            if (tie := first.setdefault(id(tensor), key)) != key and found[key]:
                found[key] += (tie,)
    return found


def text(form: Form | None) -> str | None:
    return None if form is None else " ".join(map(str, (list(form[0]), *form[1:]) if form else ()))


def retie(survey: Survey, keys: Collection[str], saved: Mapping[str, Any]) -> None:
    """After a load: these buffers share memory with just the tensors that they did at the save."""
    tensors = survey.tensors()
    firsts: dict[Hashable, torch.Tensor] = {}
    taken = {place(tensor) for key, tensor in tensors.items() if key not in keys}
    for key in sorted(tensors, key=lambda key: key in keys and key in survey.buffers):
        tensor = tensors[key]
        if not (at := place(saved.get(key))) or not place(tensor):
            continue
        if key in keys and key in survey.buffers:
            if at in firsts and place(firsts[at]) != place(tensor):
                first = firsts[at]
                tensor = first.detach() if isinstance(first, nn.Parameter) else first
            elif at not in firsts and place(tensor) in taken:
                tensor = tensor.clone()
            path, _, name = key.rpartition(".")
            private.buffers(survey.modules[path])[name] = tensor
            taken.add(place(tensor))
        firsts.setdefault(at, tensor)


class Changes(NamedTuple):
    #: What a restore can make again. For each key, the text of its form as built (None if it had
    #: none), and what it is now: "parameter", "buffer", "none" or "gone".
    made: dict[str, list[str | None]]
    #: The other keys, each with the outermost path that is new or replaced on the way to it.
    others: dict[str, str]


class Structure:
    """A module as the script built it, which is how a restore will find it."""

    def __init__(self, survey: Survey) -> None:
        self.forms = forms(survey)
        self._ids = dict(zip(survey.modules, map(id, survey.modules.values()), strict=True))
        self._attributes = list(map(tuple, map(vars, survey.modules.values())))
        self._vacant, self._parameters = set(survey.vacant), set(survey.parameters)
        self._classes = list(map(type, survey.modules.values()))
        self._transient = {
            f"{path}.{name}".lstrip(".")
            for path, module in survey.modules.items()
            for name in private.non_persistent(module)
        }

    def was_none(self, key: str) -> bool:
        """Whether the module was built with an empty slot or a plain attribute of that name."""
        return key in self._vacant or self.was_attribute(key)

    def was_attribute(self, key: str) -> bool:
        path, _, name = key.rpartition(".")
        return name in dict(zip(self._ids, self._attributes, strict=True)).get(path, ())

    def changes(self, survey: Survey) -> Changes:
        built, now = self.forms, forms(survey)
        found = Changes({}, {}) if now == built else self._of_forms(survey, now)
        for key in self._of_kinds(survey, now):
            found.made.pop(key, None)
            found.others.setdefault(key, key)
        return found

    def _of_kinds(self, survey: Survey, now: dict[str, Form]) -> list[str]:
        """The tensors and the layers that have become another kind of thing."""
        keys = (survey.parameters.keys() ^ self._parameters) & now.keys() & self.forms.keys()
        keys |= (self._transient & now.keys()) | (survey.transient.keys() & self.forms.keys())
        if list(map(type, survey.modules.values())) != self._classes:
            for (path, identity), kind in zip(self._ids.items(), self._classes, strict=True):
                layer = survey.modules.get(path)
                if layer is not None and id(layer) != identity and type(layer) is not kind:
                    keys.add(path)
        return sorted(keys)

    def _of_forms(self, survey: Survey, now: dict[str, Form]) -> Changes:
        built, found = self.forms, Changes({}, {})
        tensors, vacant = survey.tensors(), set(survey.vacant)
        for key in built | now:
            then, tensor = built.get(key), tensors.get(key)
            if then == now.get(key) or then == () or now.get(key) == ():
                continue
            if part := self._new_part(survey, key):
                found.others[key] = part
            elif not self._can_be_made(survey, key, tensor, vacant) or (
                key in survey.parameters and now[key][2:] and now[key][-1] in built  # tied
            ):
                found.others[key] = key
            elif tensor is None:
                found.made[key] = [text(then), "none" if key in vacant else "gone"]
            else:
                found.made[key] = [
                    text(then),
                    "parameter" if key in survey.parameters else "buffer",
                ]
        # As under pruning, where a mask comes with another parameter and a hook.
        rebuilt = {key.rpartition(".")[0] for key in found.others}
        for key in [key for key in found.made if key.rpartition(".")[0] in rebuilt]:
            del found.made[key]
            found.others[key] = key
        return found

    def _new_part(self, survey: Survey, key: str) -> str | None:
        parts = key.split(".")
        for path in (".".join(parts[:depth]) for depth in range(1, len(parts))):
            if path not in survey.modules or self._ids.get(path) != id(survey.modules[path]):
                return path
        return None

    def _can_be_made(self, survey: Survey, key: str, tensor: Any, vacant: set[str]) -> bool:
        owner = survey.modules[key.rpartition(".")[0]]
        if tensor is not None and type(tensor) not in PLAIN:
            return False
        if key in self.forms:
            is_untied = key in survey.parameters and len(self.forms[key]) > 2
            return not is_untied and (
                tensor is not None or key in vacant or not private.has_forward_hooks(owner)
            )
        if self.was_none(key):
            return True
        return key not in survey.parameters and not private.has_forward_hooks(owner)

    def judge(
        self, name: str, survey: Survey, changes: Changes, stored: Collection[str]
    ) -> str | None:
        """Refuse a part that the script makes only in training. For other changes, a warning."""
        tensors, parts = survey.tensors(), []
        relevant = (
            part for key, part in changes.others.items() if key in stored or key not in tensors
        )
        for part in dict.fromkeys(relevant):
            path, _, leaf = part.rpartition(".")
            is_copy = leaf == EMA_COPY and is_lazy_ema(survey.modules[path])
            if is_copy or owner_with_logic(survey.root, part) is not None:
                continue
            if part in survey.modules and part not in self._ids and self.was_none(part):
                raise UnsupportedTypeError(
                    f"{name}.{part} was None when the manager was built and is a module now, so a "
                    "restore would have nothing to put its weights in. Make it before the manager, "
                    "and let training only fill it. Nothing was saved."
                )
            parts.append(f"{name}.{part}")
        if not parts:
            return None
        return (
            f"{', '.join(parts[:3])}{' and others' if parts[3:] else ''} changed in structure "
            "after the manager was built. The checkpoint holds the new structure, which restore() "
            "cannot make: the script must make the same change before it restores."
        )
