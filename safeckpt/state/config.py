"""What identifies a run: a config as plain data, and how two of them differ."""

import dataclasses
import datetime
import enum
import inspect
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence, Set
from decimal import Decimal
from fnmatch import fnmatchcase
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, cast
from uuid import UUID

import numpy as np
import torch

from safeckpt.errors import UnsupportedTypeError
from safeckpt.format.tree import MAX_DEPTH
from safeckpt.imported import imported_types
from safeckpt.state.copies import differences

_AS_TEXT = (
    *(torch.dtype, torch.device, np.dtype, datetime.date, datetime.time, datetime.timedelta),
    *(range, Decimal, Fraction, UUID),
)


class Config:
    def __init__(self, config: Any, ignore: str | Iterable[str]) -> None:
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        if not all(isinstance(pattern, str) for pattern in self._ignore):
            raise TypeError('config_ignore takes dotted globs as strings, such as "log.*".')
        if config is not None and _fields(config) is None:
            raise UnsupportedTypeError(
                f"config is a {type(config).__name__}. Pass a mapping, a Namespace, a dataclass "
                "or a pydantic model."
            )
        self.data = self._plain(config, ())

    def differences(self, saved: Any) -> list[str]:
        """How a checkpoint's config differs. A manager with no config accepts any."""
        if self.data is None:
            return []
        return [
            line for _, line in differences(self._kept(saved or {}, ""), self._kept(self.data, ""))
        ]

    def _ignores(self, path: str) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in self._ignore)

    def _kept(self, value: Any, prefix: str) -> Any:
        if isinstance(value, list):
            return [self._kept(item, f"{prefix}{at}.") for at, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        kept = {
            key: self._kept(item, f"{prefix}{key}.")
            for key, item in value.items()
            if not self._ignores(f"{prefix}{key}")
        }
        # A section that holds only ignored keys may as well be absent.
        return {key: item for key, item in kept.items() if not (item == {} and value[key])}

    def _plain(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, enum.Enum):
            return self._plain(value.value, path)
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            value = value.tolist()
        if value is None or isinstance(value, bool):
            return value
        for kind in (int, float, complex):
            if isinstance(value, kind):
                return kind(value)  # type: ignore[arg-type]
        if isinstance(value, (str, *_AS_TEXT)):
            return str(value)
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if inspect.isclass(value) or inspect.isroutine(value):
            return f"{getattr(value, '__module__', None)}.{value.__qualname__}"
        if len(path) < MAX_DEPTH:
            if (fields := _fields(value)) is not None:
                return {
                    key if type(key) in (str, int) else str(key): self._plain(
                        item, (*path, str(key))
                    )
                    for key, item in fields.items()
                }
            if isinstance(value, Sequence | Set):
                items = [self._plain(item, (*path, str(at))) for at, item in enumerate(value)]
                return sorted(items, key=repr) if isinstance(value, Set) else items
        if any(self._ignores(".".join(path[:depth])) for depth in range(1, len(path) + 1)):
            return f"<{type(value).__name__}>"
        raise UnsupportedTypeError(
            f"config's {'.'.join(path[:12])} is a {type(value).__name__}, which is not plain data. "
            "Replace it with a name or a number, or add its key to config_ignore."
        )


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, imported_types("omegaconf", "DictConfig")):  # reading a "???" raises
        node, missing = cast(Any, value), sys.modules["omegaconf"].OmegaConf.is_missing
        return {key: "???" if missing(node, key) else node[key] for key in node}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, type):
        return None
    # Before dataclasses: Hugging Face's have more than their fields, and to_dict() masks tokens.
    for method in ("model_dump", "to_dict", "_asdict"):
        if callable(getattr(value, method, None)):
            return dict(getattr(value, method)())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None
