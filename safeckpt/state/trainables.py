"""What parameters have besides their values: ``requires_grad`` flags and pending gradients."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from safeckpt.state.base import Restoring
from safeckpt.state.gradients import Gradients
from safeckpt.torch_private.tensors import require_versions

Named = Mapping[str, torch.Tensor]


class Trainables:
    """One object's parameters. Each call takes them anew, since loading may replace them."""

    def __init__(self, owner: str, named: Named, gradients: Gradients) -> None:
        require_versions(owner)
        self._owner, self._gradients = owner, gradients
        #: The frozen ones as the script built them, and as the run that goes on did.
        self._script = self._built = frozen_in(named)

    def capture(self, named: Named) -> dict[str, Any]:
        return {
            "frozen": frozen_in(named),
            "frozen_as_built": self._built,
            "gradients": self._gradients.capture(named.items()),
        }

    def check(self, named: Named, notes: Any, restoring: Restoring) -> Callable[[Named], None]:
        owner, gradients = self._owner, notes["gradients"]
        restoring.problems += self._gradients.problems(owner, named, gradients)
        if restoring.resized and any(type(value) is torch.Tensor for value in gradients.values()):
            restoring.notices.append(
                f"{owner} was saved in the middle of gradient accumulation by another number "
                "of ranks, so the next optimizer step weighs its samples unevenly."
            )
        frozen, built, script = set(notes["frozen"]), notes["frozen_as_built"], set(self._script)
        changed = script.symmetric_difference(built).intersection(named)
        if restoring.new_hyperparameters:
            frozen, built = (frozen - changed) | (script & changed), self._script
        else:
            restoring.overruled += [
                f"{owner}.{key}.requires_grad: {key in script} in the checkpoint, "
                f"{key not in script} now"
                for key in sorted(changed)
            ]

        def apply(named: Named) -> None:
            freeze(named, frozen)
            self._gradients.apply(named.items(), gradients)
            self._built = built

        return apply

    def hold(self, named: Named) -> Callable[[Named], None]:
        frozen, undo_gradients = set(frozen_in(named)), self._gradients.hold(named)

        def undo(named: Named) -> None:
            freeze(named, frozen)
            undo_gradients(named.items())

        return undo


def frozen_in(named: Named) -> list[str]:
    return [key for key, parameter in named.items() if not parameter.requires_grad]


def freeze(named: Named, frozen: Collection[str]) -> None:
    """Freeze just these."""
    for key, parameter in named.items():
        if parameter.requires_grad == (key in frozen) and parameter.is_leaf:
            parameter.requires_grad = key not in frozen
