"""Modules whose state dict is their own work: it may leave tensors out, or add keys of its own."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safeckpt.errors import UnsupportedTypeError, bullets
from safeckpt.state.copies import ABSENT, copied, is_small
from safeckpt.state.modules import four_bit
from safeckpt.state.modules.fit import identical, owner_with_logic, place, unread
from safeckpt.state.modules.transient import sample_digest
from safeckpt.state.modules.unwrap import Survey
from safeckpt.state.selection import Selection

_TORCHS_OWN = frozenset(vars(nn.Module()))


class CustomState:
    def __init__(self, name: str, survey: Survey, custom: list[str]) -> None:
        self._name = name
        self._trainable = {key for key, each in survey.parameters.items() if each.requires_grad}
        self._digests = {key: sample_digest(each) for key, each in survey.tensors().items()}
        #: The plain attributes, as built, of the modules that write keys of their own.
        self._attributes = {path: _attributes(survey.modules[path]) for path in custom}

    def omitted(
        self,
        survey: Survey,
        state: Mapping[str, Any],
        made: Collection[str],
        held: Collection[int],
    ) -> dict[str, torch.Tensor]:
        """What training changes and the state dict lacks, and what it has only in another form.

        ``held`` has the ids of the optimizers' parameters.
        """
        tensors = survey.tensors()
        places = {place(value) for value in state.values()} - {None}
        found = {}
        for key, tensor in tensors.items():
            if is_lazy(tensor) or getattr(state.get(key), "dtype", None) == tensor.dtype:
                continue
            if key not in made:  # else the restore needs it under its own name
                if place(tensor) in places:
                    continue
                is_trained = id(tensor) in held and (tensor.requires_grad or key in self._trainable)
                if not is_trained and sample_digest(tensor) == self._digests.get(key):
                    continue
            found[key] = tensor.detach()
        # A module may write them in another arrangement, and have the logic to read that.
        own = {place(tensor) for tensor in tensors.values()} - {None}
        rearranged = sum(
            value.numel()
            for key, value in (state.items() if found else ())
            if key not in tensors and torch.is_tensor(value) and place(value) not in own
            if owner_with_logic(survey.root, key) is not None
        )
        distinct = {place(tensor) or key: tensor.numel() for key, tensor in found.items()}
        found = found if made or rearranged < sum(distinct.values()) else {}
        return found | {
            key: tensor.detach()
            for key, tensor in tensors.items()
            if _is_converted(state.get(key), tensor) and owner_with_logic(survey.root, key) is None
        }

    def stale(
        self, prefix: str, survey: Survey, stored: Collection[str], selection: Selection
    ) -> str | None:
        """A warning if training has changed what an earlier checkpoint had no need to hold."""
        changed = selection.taken(self.omitted(survey, survey.state_dict(), (), ()), prefix)
        if not (keys := [prefix + k for k in changed if k in self._digests and k not in stored]):
            return None
        return (
            "These tensors have changed since the manager was built, and the checkpoint cannot set "
            f"them back, since state_dict() leaves them out:\n{bullets(keys, 4)}\n"
            "Build the model anew, and restore again."
        )

    def require_readable(self, survey: Survey, state: Mapping[str, Any]) -> None:
        """Refuse a key that nothing reads, unless a module as built would give it anyway."""
        tensors, packed = (
            survey.tensors(),
            tuple(f"{k}." for k in four_bit.weights(survey.parameters)),
        )
        own = {place(tensor) for tensor in tensors.values()} - {None}
        with survey.unwrapped() as module:
            keys = unread(module, state, tensors)
        keys = [key for key in keys if place(state[key]) not in own and not key.startswith(packed)]
        if not keys:
            return
        with self._as_built(survey):
            first, second = survey.state_dict(), survey.state_dict()
        for key in keys:
            now, then = state[key], first.get(key, ABSENT)
            is_filled = place(then) and place(then) == place(second[key])  # it is no copy
            if (
                is_filled
                and torch.is_tensor(now)
                and (now.shape, now.dtype) == (then.shape, then.dtype)
            ):
                continue
            if key not in first or (identical(then, second[key]) and not identical(now, then)):
                raise UnsupportedTypeError(
                    f"{self._name}.{key} has changed in training, and could not be restored: "
                    "state_dict() writes it, and load_state_dict() does not read it. Keep it in a "
                    "buffer, or in get_extra_state() and set_extra_state(). Nothing was saved."
                )

    @contextlib.contextmanager
    def _as_built(self, survey: Survey) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, built in self._attributes.items():
                held = vars(survey.modules[path]) if path in survey.modules else {}
                now = {key: held[key] for key in built if key in held}
                stack.callback(held.update, now)
                held.update({key: copied(built[key]) for key in now})
            yield


def _is_converted(value: Any, tensor: torch.Tensor) -> bool:
    """Whether a state dict has a tensor rounded, merged, averaged or otherwise not as it is."""
    if not place(value) or place(tensor) in (None, place(value)):
        return False
    return sample_digest(value) != sample_digest(tensor)


def _attributes(module: nn.Module) -> dict[str, Any]:
    plain = (bool, int, float, str, list, tuple, dict, set, torch.Tensor, type(None))
    return {
        key: copied(value)
        for key, value in vars(module).items()
        if key not in _TORCHS_OWN and isinstance(value, plain) and is_small(value)
    }
