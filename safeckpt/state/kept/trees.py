"""Copies of an object's state that the next step cannot reach."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch

from safeckpt.state.copies import copied, opened
from safeckpt.state.kept.tensors import Doubt, is_small, may_be_numpys

_LEAVES = frozenset({type(None), bool, int, float, str, bytes})
_MOST_ITEMS, _ITEM_BYTES = 100_000, 64


class Copier:
    """For one step. Large tensors stay as they are, for a ``Watch``."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.large: list[torch.Tensor] = []
        self._done: dict[int, tuple[Any, Any]] = {}
        self._room = _MOST_ITEMS

    def copy(self, name: str, value: Any) -> Any:
        self._name = name
        return self._copy(value)

    def _copy(self, value: Any) -> Any:
        if type(value) in _LEAVES:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, self._anew(value)
        return self._done[id(value)][1]

    def _anew(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, deque, dict):
            self._spend(len(value))
            if _LEAVES.issuperset(map(type, value.values() if kind is dict else value)):
                return value if kind is tuple else value.copy()
            if kind is dict:
                return {key: self._copy(item) for key, item in value.items()}
            items = map(self._copy, value)
            return deque(items, value.maxlen) if kind is deque else kind(items)
        if found := opened(value):
            return found.map(self._copy)
        if isinstance(value, torch.Tensor):
            if is_small(value):
                return copied(value)
            if may_be_numpys(value):
                self._spend(value.nbytes // _ITEM_BYTES)
                return value.detach().clone()
            self.names.append(f"a tensor of {self._name}")
            self.large.append(value)
            return value
        if isinstance(value, dict):
            result = copy.copy(value)
            for key, item in self._copy(dict(value)).items():
                result[key] = item
            return result
        if isinstance(value, np.ndarray):  # which shows no sign of a change
            self._spend(value.nbytes // _ITEM_BYTES)
        elif isinstance(value, set | frozenset | bytearray):
            self._spend(len(value))
        return copy.deepcopy(value)

    def _spend(self, items: int) -> None:
        self._room -= items
        if self._room < 0:
            raise Doubt(
                f"{self._name} is too large to copy at each step. The limit is {_MOST_ITEMS:,} "
                f"items, or {_MOST_ITEMS * _ITEM_BYTES / 1e6} MB of numpy arrays"
            )
