"""What a transformers model says of the keys in the files that were published for it."""

import re
from collections.abc import Collection
from typing import Any

from safeckpt.imported import imported_types
from safeckpt.state.modules.unwrap import Survey
from safeckpt.state.renamed import Move
from safeckpt.state.selection import dotted, prefixes_of

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def as_published(survey: Survey, live: Collection[str], stored: Collection[str]) -> Move | None:
    """Finds the live name of a key that has none, or drops it as stale. None for other models."""
    kinds = imported_types("transformers.modeling_utils", "PreTrainedModel")
    models: dict[str, Any] = {k: m for k, m in survey.modules.items() if isinstance(m, kinds)}
    once_persistent = set(map(_ending, survey.transient))

    def move(key: str) -> str | None:
        path = next((each for each in ("", *prefixes_of(key)) if each in models), None)
        if path is None or key in live or key in survey.modules:
            return key
        model, own = models[path], key[len(path) :].removeprefix(".")
        if (ending := _ending(own)) in _OLD_NAMES:
            own = own.removesuffix(ending) + _OLD_NAMES[ending]
        base = model.base_model_prefix  # a file may be of the model with a head, or without
        for each in (own, dotted(base, own), own.removeprefix(f"{base}.")):
            if (new := dotted(path, each)) in live:
                return key if new in stored else new
        stale = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        is_stale = ending in once_persistent or any(re.search(pattern, own) for pattern in stale)
        return None if is_stale else key

    return move if models else None


def _ending(key: str) -> str:
    return ".".join(key.split(".")[-2:])
