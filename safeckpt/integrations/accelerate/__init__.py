"""Accelerate's ``prepare``, with loaders that resume exactly."""

from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator
from torch.utils import data

from safeckpt.integrations.accelerate.loader import prepare_loader
from safeckpt.state.accelerate import private
from safeckpt.state.accelerate.adapter import OWNERS

__all__ = ["prepare"]


def prepare(
    accelerator: Accelerator, *objects: Any, device_placement: Sequence[bool | None] | None = None
) -> Any:
    """``accelerator.prepare(*objects)``, but each loader comes back as a ``safeckpt.DataLoader``.

    Every rank must call it, since the ranks agree here on the order of the data.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(
            f"prepare takes the Accelerator first, and got a {type(accelerator).__name__}. Write "
            "prepare(accelerator, model, optimizer, loader)."
        )
    if not objects:
        raise TypeError("prepare got nothing to prepare. Pass the objects after the Accelerator.")
    private.check(accelerator)
    prepared = accelerator.prepare(*objects, device_placement=device_placement)
    results = tuple(
        prepare_loader(accelerator, each, original=original)
        if isinstance(each, data.DataLoader)
        else each
        for each, original in zip(
            prepared if len(objects) > 1 else [prepared], objects, strict=True
        )
    )
    OWNERS.update({each: accelerator for each in results if isinstance(each, data.DataLoader)})
    return results if len(results) > 1 else results[0]
