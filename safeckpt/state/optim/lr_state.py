"""A scheduler's state as plain data, whatever functions and other schedulers it holds."""

import functools
import inspect
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safeckpt.state.omega import resolved
from safeckpt.torch_private.stateful import NESTED

FUNCTIONS = "lr_lambdas"


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial | type | Optimizer)


def _parts(scheduler: Any) -> dict[str, Any]:
    parts = dict(scheduler.state_dict())
    if NESTED in parts:
        parts[NESTED] = list(getattr(scheduler, NESTED))
    if FUNCTIONS in parts:  # Hugging Face's schedules keep their lengths in a partial
        parts[FUNCTIONS] = [
            {k: v for k, v in function.keywords.items() if isinstance(v, int | float | str | None)}
            if isinstance(function, functools.partial)
            else state
            for function, state in zip(scheduler.lr_lambdas, parts[FUNCTIONS], strict=True)
        ]
    return parts


def state_of(value: Any) -> Any:
    """The state dict, with None for code, which the script provides, and inner schedulers' own."""
    value = _parts(value) if isinstance(value, LRScheduler) else resolved(value)
    if type(value) is dict:
        return {key: state_of(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(state_of, value))
    return None if _is_code(value) else value


def load(scheduler: Any, state: dict[str, Any]) -> None:
    """Put back what ``state_of`` gave."""
    if FUNCTIONS in state:  # groups that were added in training share the first one's function
        functions, count = scheduler.lr_lambdas, len(state[FUNCTIONS])
        functions[:] = (functions + functions[:1] * count)[:count]
    state = _revived(_parts(scheduler), state)
    for at, function in enumerate(scheduler.lr_lambdas if FUNCTIONS in state else ()):
        if isinstance(function, functools.partial):
            saved, state[FUNCTIONS][at] = state[FUNCTIONS][at] or {}, None
            function.keywords.update({k: saved[k] for k in saved if k in function.keywords})
    if NESTED in state:
        state[NESTED] = [inner.state_dict() for inner in state[NESTED]]
    scheduler.load_state_dict(state)


def _revived(live: Any, saved: Any) -> Any:
    if isinstance(live, LRScheduler):
        load(live, saved)
        return live
    if type(live) is dict and type(saved) is dict:
        return {key: _revived(live.get(key), item) for key, item in saved.items()}
    if type(live) is list and type(saved) is list:
        return list(map(_revived, live + [None] * len(saved), saved))
    return live if _is_code(live) else saved


def own_functions(scheduler: Any) -> list[int]:
    """The groups whose rates follow another function than the first group's."""
    functions = getattr(scheduler, FUNCTIONS, [])
    own = {at for at, function in enumerate(functions) if function != functions[0]}
    return sorted(own.union(*map(own_functions, getattr(scheduler, NESTED, ()))))
