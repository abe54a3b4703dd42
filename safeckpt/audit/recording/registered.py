"""The state that a manager holds, as one flat table."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from safeckpt import hooks, rng
from safeckpt.audit.records import Value
from safeckpt.state.digests import ARRAYS, SCALARS, global_streams, text_of
from safeckpt.state.registry import Registry

_RATE = re.compile(r"\['param_groups'\]\[\d+\]\['lr'\]$")
_MOST_ITEMS = 64


def registered_state(registry: Registry, global_step: int) -> dict[str, Value]:
    random = rng.get_global_state()
    table = {"global_step": Value("step", str(global_step))}
    try:
        for name, adapter in registry.adapters.items():
            target = adapter.target
            if adapter.kind == "loader":
                table[name] = Value("position", f"epoch {target.epoch}, batch {target.position}")
            elif adapter.kind == "generator":
                table[name] = Value("random", text_of(adapter.capture().state))
            elif isinstance(target, hooks.Comparable):
                table.update(_flat(name, target.compared(), adapter.kind, 0))
            # Another library's loader shows in its batches, and asking for its state may move it.
            elif adapter.kind != "rng" and not isinstance(target, torch.utils.data.DataLoader):
                table.update(_flat(name, adapter.capture().state, adapter.kind, 0))
    finally:  # someone's state_dict() may draw from it
        rng.set_global_state(random)
    return table | {name: Value("random", text) for name, text in global_streams(random).items()}


def _flat(name: str, value: Any, owner: str, depth: int) -> Iterator[tuple[str, Value]]:
    items: list[tuple[Any, Any]] = []
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(enumerate(value))
    is_table = len(items) > _MOST_ITEMS and all(isinstance(item, SCALARS) for _, item in items)
    if items and not is_table and depth < 8:
        for key, item in items:
            part = f".{key}" if owner == "module" and not depth else f"[{key!a}]"
            yield from _flat(name + part, item, owner, depth + 1)
    elif owner == "optimizer" and _RATE.search(name):
        yield name, Value("rate", text_of(value))
    elif isinstance(value, ARRAYS):
        yield name, Value("tensor", text_of(value))
    else:
        is_users = owner in ("container", "stateful")
        yield name, Value("value" if is_users else "setting", text_of(value))
