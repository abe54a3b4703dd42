"""An optimizer's parameter groups: which saved one is which, and how their settings differ."""

from typing import Any

import torch

from safeckpt.state.base import copy_into, misfit
from safeckpt.state.copies import copied, differences, same
from safeckpt.state.omega import resolved
from safeckpt.state.optim.hyperparameters import Rescale, base_rate

Group = dict[str, Any]
_MEMBERS = ("params", "param_names")
_RATES = ("lr", "initial_lr")


def settings(group: Group) -> Group:
    return {key: copied(resolved(value)) for key, value in group.items() if key not in _MEMBERS}


def assign(group: Group, values: Group) -> None:
    """Whoever holds a tensor learning rate still holds the real one afterwards."""
    for key, value in values.items():
        live = group.get(key)
        if isinstance(live, torch.Tensor) and not misfit(value, live):
            copy_into(live, value)
        else:
            group[key] = value


def match(
    saved: list[set[str]], live: list[set[str]], built: tuple[int, int], *, exact: bool
) -> tuple[list[int], list[str]]:
    """The saved index of each group, first those that exist now and then those to rebuild.

    Groups are given by their parameters' names. ``built`` says how many of the saved and of the
    live ones a script built, as opposed to added in training. Also returns what does not fit.
    """
    free, order, problems = dict(enumerate(saved)), [], []
    for at, held in enumerate(live):
        index = max(free, key=lambda i: (free[i] == held, len(free[i] & held)), default=None)
        if index is None or (held and not free[index] & held):
            if at >= built[1]:
                break  # added in training after this checkpoint: it goes again
            problems.append(f"group {at} is missing from the checkpoint")
            continue
        different = free.pop(index) ^ held
        order.append(index)
        problems += [
            f"{name} is in group {at} {'now' if name in held else 'in the checkpoint'} only"
            for name in sorted(different if exact else ())
        ]
    taken = set().union(*live[: len(order)])
    problems += [
        f"group {index} is only in the checkpoint"
        for index, held in free.items()
        if index < built[0] or held & taken
    ]
    return order + list(free), problems


def changes(old: list[Group], new: list[Group], path: str) -> list[str]:
    """Where the script builds the groups otherwise. A key that one side lacks is no change."""
    return [
        line
        for at, (a, b) in enumerate(zip(old, new, strict=False))
        for key in a
        if key in b and not (key == "lr" and "initial_lr" in a and "initial_lr" in b)
        for _, line in differences(a[key], b[key], f"{path}.{at}.{key}")
    ]


def updated(group: Group, at: int, then: dict[str, Any], now: dict[str, Any]) -> Group:
    """A saved group, from the settings that were built ``then`` to those that are ``now``.

    One that was added in training follows the defaults where it had them, and the first
    group's rate: the default rate is unused when every group gives its own.
    """
    is_built = at < min(len(then["groups"]), len(now["groups"]))
    old, new = (each["groups"][at] if is_built else each["defaults"] for each in (then, now))
    rescale = Rescale(*(base_rate(each["groups"][at if is_built else 0]) for each in (then, now)))
    result = {**group, **{key: rescale(group[key]) for key in _RATES if key in group}}
    for key, value in new.items():
        changed = key not in old or not same(old[key], value)
        if changed and key not in _RATES and (is_built or same(group.get(key), old.get(key))):
            parts: list[Any] = [group.get(key), old.get(key), value]
            if all(type(part) is tuple and len(part) == len(value) for part in reversed(parts)):
                # A scheduler may be cycling the one of Adam's betas that the script leaves alone.
                value = tuple(a if same(b, c) else c for a, b, c in zip(*parts, strict=True))
            result[key] = copied(value)
    return result
