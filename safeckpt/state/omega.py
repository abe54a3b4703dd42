"""OmegaConf's containers as plain ones. Nothing here imports it until a container is needed."""

import contextlib
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from safeckpt.imported import imported_types

_INTERPOLATION = re.compile(r"(\\*)\$\{")


def config_classes() -> tuple[type, ...]:
    return imported_types("omegaconf", "DictConfig", "ListConfig", "TupleConfig")


def resolved(value: Any) -> Any:
    """Hydra hands lists such as ``betas`` and ``milestones`` over as OmegaConf's containers."""
    if isinstance(value, config_classes()):
        return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
    return value


def one_level(
    config: Any, is_wanted: Callable[[Any], bool] = lambda key: True, *, strict: bool = True
) -> Any:
    """A container's own values. One that is missing or not wanted stays as it is written.

    Unless ``strict``, so does an interpolation that fails.
    """
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config)
    values = dict(written if isinstance(written, Mapping) else enumerate(written))
    for key in filter(is_wanted, values):
        with contextlib.suppress(*() if strict else [omegaconf.errors.OmegaConfBaseException]):
            if not omegaconf.OmegaConf.is_missing(config, key):
                values[key] = config[key]
    return values if isinstance(written, Mapping) else type(written)(values.values())


def literal_config(values: Any) -> Any:
    """A container with no interpolations, which would let a file call resolvers."""
    import omegaconf

    return omegaconf.OmegaConf.create(_literal(values))


def _literal(values: Any) -> Any:
    def escaped(item: Any) -> Any:
        if isinstance(item, dict | list | tuple):
            return _literal(item)
        return _INTERPOLATION.sub(r"\1\1\\${", item) if isinstance(item, str) else item

    if isinstance(values, dict):
        return {key: escaped(item) for key, item in values.items()}
    return type(values)(map(escaped, values))
