"""Building a module from a root of ``SafeCheckpoint``, or from a file of the plugin."""

import io
from typing import Any, TypeVar, cast

import torch

from safeckpt.checkpoint import Checkpoint, open_checkpoint, parse_source
from safeckpt.errors import CheckpointNotFoundError, MismatchError, warn
from safeckpt.imported import imported_types
from safeckpt.integrations.options import TRAINER
from safeckpt.integrations.pl.plugin import SafeCheckpointIO
from safeckpt.integrations.pl.retyping import restore_types
from safeckpt.state.omega import literal_config
from safeckpt.storage import Location, Options

M = TypeVar("M")


def load_from_checkpoint(
    cls: type[M],
    path: "Location | Checkpoint",
    /,
    *,
    weights_only: bool = True,
    storage_options: Options = None,
    **kwargs: Any,
) -> M:
    """``cls.load_from_checkpoint(path, **kwargs)``, for ``ROOT@best`` and the like too."""
    store, place, _ = parse_source(path, storage_options)
    kind: Any = cls
    if isinstance(path, Checkpoint) or (not store.is_file(place) and store.names(place)):
        checkpoint = _as_stock(open_checkpoint(path, storage_options=storage_options), kind, kwargs)
    else:
        plugin = SafeCheckpointIO(storage_options=storage_options)
        checkpoint = plugin.load_checkpoint(path, weights_only=weights_only)
    key, buffer = kind.CHECKPOINT_HYPER_PARAMS_TYPE, io.BytesIO()
    if checkpoint.get(key) in imported_types("omegaconf", "DictConfig"):
        checkpoint[key] = literal_config  # Lightning calls it on values that are resolved already
    # Lightning builds a module only from what torch.load gives it. This pickle is of our making.
    torch.save(checkpoint, buffer)
    del checkpoint
    buffer.seek(0)
    return cast(M, kind.load_from_checkpoint(buffer, weights_only=False, **kwargs))


def _as_stock(source: Checkpoint, cls: Any, given: dict[str, Any]) -> dict[str, Any]:
    try:
        saved = source.load(TRAINER)
        hooked, hparams = saved["hooked"], saved["hparams"]
    except (CheckpointNotFoundError, KeyError):
        raise MismatchError(
            f"{source.path} was not saved by SafeCheckpoint. Build the module, and call "
            "safeckpt.load_weights."
        ) from None
    if lacking := set(hparams["left_out"].get(cls.CHECKPOINT_HYPER_PARAMS_KEY, ())) - set(given):
        warn(
            f"{source.path} lacks the hyperparameters {', '.join(sorted(lacking))}, which could "
            "not be stored without pickle. Pass them to load_from_checkpoint."
        )
    weights = source.load("model")
    weights.update(hooked["state_dict"])
    typed = restore_types(hparams["plain"], hparams["types"] or None, source.path)
    return {**hooked, **typed, "state_dict": weights}
