"""Carrying a script's new settings into a run that is under way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from safeckpt.state.copies import same


def base_rate(group: dict[str, Any]) -> Any:
    """A group's rate before any schedule: a warm-up starts ``lr`` itself at zero."""
    return group.get("initial_lr", group.get("lr"))


class Rescale(NamedTuple):
    """A change of base rate."""

    old: Any
    new: Any

    def __call__(self, rate: Any) -> Any:
        if self.old is None or self.new is None or rate is None or same(self.old, self.new):
            return rate
        new = float(self.new)
        if float(self.old) and not same(rate, self.old):
            new *= float(rate) / float(self.old)
        return torch.full_like(rate, new) if isinstance(rate, torch.Tensor) else new


def merged(saved: Any, old: Any, new: Any) -> Any:
    """``saved``, with ``new`` wherever the script has changed and training has not."""
    if same(old, new):
        return saved
    if type(saved) is dict and type(old) is dict and type(new) is dict:
        return {
            key: merged(value, old[key], new[key]) if key in old and key in new else value
            for key, value in saved.items()
        }
    if all(type(each) is list for each in (saved, old, new)) and len(old) == len(new):
        pad = len(saved) - len(old)  # a group that was added in training follows the first
        return list(map(merged, saved, old + old[:1] * pad, new + new[:1] * pad))
    return new if same(saved, old) else saved


def reordered(values: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """Values that go by parameter group, in the order that the groups have now."""
    return [values[index] for index in order if index < len(values)]
