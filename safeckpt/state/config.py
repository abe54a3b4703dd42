"""What identifies a run: a config as plain data, and how two of them differ."""

import datetime
import enum
import functools
import inspect
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence, Set
from decimal import Decimal
from fnmatch import fnmatchcase
from fractions import Fraction
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch

from safeckpt.errors import UnsupportedTypeError
from safeckpt.format.forms import Form, taken_apart
from safeckpt.format.tree import MAX_DEPTH
from safeckpt.imported import imported_types
from safeckpt.state import omega
from safeckpt.state.copies import differences

_AS_TEXT = (
    *(torch.dtype, torch.device, np.dtype, datetime.date, datetime.time, datetime.timedelta),
    *(range, slice, Decimal, Fraction, UUID, torch.layout, torch.memory_format, torch.qscheme),
)


class Config:
    def __init__(self, config: Any, ignore: str | Iterable[str]) -> None:
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        if not all(isinstance(pattern, str) for pattern in self._ignore):
            raise TypeError('config_ignore takes dotted globs as strings, such as "log.*".')
        if config is not None and not _is_section(config):
            raise UnsupportedTypeError(
                f"config is a {type(config).__name__}. Pass a mapping, a Namespace, a dataclass "
                "or a pydantic model."
            )
        self.data = self._plain(config, ())
        self._is_wandbs = _is_wandbs(config)

    def differences(self, saved: Any) -> list[str]:
        """How a checkpoint's config differs. A manager with no config accepts any."""
        if self.data is None:
            return []
        live = self.data
        if self._is_wandbs and saved:  # a resumed run's also has the keys that were added later
            live = {key: value for key, value in live.items() if key in saved}
        return [line for _, line in differences(self._kept(saved or {}, ""), self._kept(live, ""))]

    def _ignores(self, path: str) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in self._ignore)

    def _is_ignored(self, path: tuple[str, ...]) -> bool:
        return any(self._ignores(".".join(path[:depth])) for depth in range(1, len(path) + 1))

    def _kept(self, value: Any, prefix: str) -> Any:
        if isinstance(value, list):
            items = [
                ... if self._ignores(f"{prefix}{at}") else self._kept(item, f"{prefix}{at}.")
                for at, item in enumerate(value)
            ]
            while items and items[-1] is ...:  # before an item that counts, it holds a place
                items.pop()
            return items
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
        if isinstance(value, np.ufunc):
            return f"numpy.{value.__name__}"
        if isinstance(value, omega.config_classes()):  # an ignored key need not resolve
            value = omega.one_level(value, lambda key: not self._is_ignored((*path, str(key))))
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
            if not self._is_ignored(path) and (found := taken_apart(value)):
                form, _, parts = found
                return self._plain({"class": form.name, **parts}, path)
        if self._is_ignored(path):
            return f"<{type(value).__name__}>"
        raise UnsupportedTypeError(
            f"config's {'.'.join(path[:12])} is a {type(value).__name__}, which is not plain data. "
            "Replace it with a name or a number, add its key to config_ignore, or give its class "
            "to safeckpt.register_type."
        )


def _is_section(value: Any) -> bool:
    return not isinstance(value, functools.partial | re.Pattern) and _fields(value) is not None


def _is_wandbs(value: Any) -> bool:
    return isinstance(value, imported_types("wandb.sdk.wandb_config", "Config"))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, functools.partial):
        return {"partial": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, re.Pattern):
        return {"pattern": value.pattern, "flags": value.flags}
    if isinstance(value, Mapping):
        return value
    if _is_wandbs(value):
        return dict(value.items())
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, type):
        return None
    # Before dataclasses: Hugging Face's have more than their fields, and to_dict() masks tokens.
    for method in ("model_dump", "to_dict", "_asdict"):
        if callable(getattr(value, method, None)):
            return dict(getattr(value, method)())
    if (form := Form.of(type(value))) and form.kind == "dataclass":
        return {name: getattr(value, name, None) for name in form.fields}
    return None
