"""Putting values back after the top of an epoch has run again, in the tensors that held them.

A CUDA graph, a flat buffer or a local variable keeps a tensor, and would not see its replacement.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from safeckpt.errors import warn
from safeckpt.format.forms import taken_apart
from safeckpt.state.base import Action, copy_into, misfit
from safeckpt.state.copies import Opened, copied, opened
from safeckpt.torch_private.tensors import version


def refilled(live: Any, saved: Any, not_these: Iterable[torch.Tensor]) -> Any:
    """A copy of ``saved`` that has ``live``'s tensors, with the saved values, wherever they fit.

    Memory that is shared with ``not_these`` is never written to.
    """
    taken = {_address(tensor) for tensor in not_these if _is_plain(tensor)}
    done: set[int] = set()

    def fill(live: Any, saved: Any) -> Any:
        if type(live) is type(saved) and (new := _opened(saved)) and (old := _opened(live)):
            return new.build({k: fill(old.parts.get(k), part) for k, part in new.parts.items()})
        if isinstance(live, dict) and isinstance(saved, dict):
            result = copy.copy(saved)
            for key, item in saved.items():
                result[key] = fill(live.get(key), item)
            return result
        if type(live) is type(saved) and type(saved) in (list, tuple) and len(live) == len(saved):
            return type(saved)(map(fill, live, saved))
        is_free = _is_plain(live) and live.is_leaf and _address(live) not in taken
        if not is_free or id(live) in done or misfit(saved, live):
            return copied(saved)
        done.add(id(live))
        if live is not saved:
            copy_into(live, saved)
        return live

    return fill(live, saved)


def skeleton(value: Any) -> Any:
    """A copy of a tree's containers, with the same leaves."""
    if found := _opened(value):
        return found.map(skeleton)
    if isinstance(value, dict):
        return {key: skeleton(item) for key, item in value.items()}
    return type(value)(map(skeleton, value)) if type(value) in (list, tuple) else value


def _opened(value: Any) -> Opened | None:
    """What an ``encode`` function gives may not be the instance's own to write to."""
    found = None if isinstance(value, torch.Tensor) else opened(value)
    return found if found and found.kind != "encoded" else None


def redecoded(live: Any, saved: Any) -> Any:
    """``saved``, in ``live`` if both came from one ``decode``, which a restore would replace."""
    if type(live) is not type(saved) or (found := taken_apart(saved)) is None:
        return saved
    form, kind, _ = found
    # A `decode` may pick from instances that exist already, and those must stay as they are.
    if kind != "encoded" or not form.is_mutable() or copied(saved) is saved:
        return saved
    return form.set_attributes(live, form.attributes(saved))


def hold_tensors(named: Iterable[tuple[str, Any]], room: int) -> Action:
    """The result undoes changes in place to ``room`` bytes of these, and warns of the others'."""
    copies, versions = [], []
    for name, tensor in named:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_inference():
            continue
        if (size := tensor.numel() * tensor.element_size()) <= room:
            room -= size
            copies.append((tensor, tensor.detach().clone()))
        else:
            versions.append((name, tensor, version(tensor)))

    def undo() -> None:
        for tensor, values in copies:
            if tensor.shape == values.shape:
                copy_into(tensor, values)
        if changed := [name for name, tensor, then in versions if version(tensor) != then]:
            warn(
                f"The code above the inner loop changed {changed[0]}, and has now done so twice "
                "in this epoch, so the resume is not exact. Run that code only if "
                "loader.position == 0."
            )

    return undo


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
