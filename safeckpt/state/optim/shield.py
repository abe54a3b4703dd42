"""Keeps values from ``Optimizer.load_state_dict``, which rebuilds whatever it can iterate over.

It calls ``type(value)(generator)``, which fails for a named tuple, an enum of strings or an array.
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

_REBUILT = (dict, OrderedDict, list, tuple, deque)


class _Held:
    def __init__(self, value: Any) -> None:
        self.value = value


class Shield:
    def __init__(self) -> None:
        self._is_used = False

    def cover(self, value: Any) -> Any:
        return _changed(value, self._cover)

    def uncover(self, value: Any) -> Any:
        return _changed(value, _uncover) if self._is_used else value

    def _cover(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) or type(value) in (str, bytes):
            return value
        if not isinstance(value, Iterable):
            return value
        self._is_used = True
        return _Held(value)


def _uncover(value: Any) -> Any:
    return value.value if type(value) is _Held else value


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) not in _REBUILT:
        return change(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _changed(item, change) for key, item in value.items()})
        return result
    items = [_changed(item, change) for item in value]
    return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
