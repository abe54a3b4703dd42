"""Metrics as people pass them, made plain."""

import math
from collections.abc import Mapping
from typing import Any

from safeckpt.errors import UnsupportedTypeError


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f'metrics is a {type(metrics).__name__}. Pass a dict: {{"loss": loss}}.')
    plain = {}
    for name, value in (metrics or {}).items():
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = (value.detach() if hasattr(value, "detach") else value).item()
        if type(name) is not str or type(value) not in (int, float, bool, str, type(None)):
            raise UnsupportedTypeError(
                f"metrics[{name!r}] is a {type(value).__name__}. A metric is one number or string "
                "under a name; keep anything else in the manager's extra. Nothing was saved."
            )
        plain[name] = value
    return plain
