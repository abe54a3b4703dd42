"""The seeds of one pass."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Subset

from safeckpt.rng import derive_seed


@dataclass(frozen=True)
class Plan:
    epoch: int
    world_size: int
    seed: int  # of this rank
    common_seed: int  # for generators that every rank and worker must see alike

    @classmethod
    def of(cls, seed: int, origin: int, key: tuple[int, int], rank: int, world_size: int) -> "Plan":
        """``origin`` stands for the seed where ranks must agree: theirs may be drawn apart."""
        common = derive_seed(origin if world_size > 1 else seed, *key, "common")
        return cls(key[0], world_size, derive_seed(seed, *key, rank), common)


def set_epoch(target: Any, epoch: int) -> None:
    """Call ``set_epoch`` on a sampler or dataset, or else on what it wraps."""
    if callable(getattr(target, "set_epoch", None)):
        target.set_epoch(epoch)
    elif isinstance(target, ConcatDataset | ChainDataset):
        for part in target.datasets:
            set_epoch(part, epoch)
    elif isinstance(target, Subset):
        set_epoch(target.dataset, epoch)
    elif (inner := inner_sampler(target)) is not None:
        set_epoch(inner, epoch)


def inner_sampler(sampler: Any) -> Any:
    for name in "batch_sampler", "sampler":
        inner = getattr(sampler, "__dict__", {}).get(name)
        if inner is not None and inner is not sampler:
            return inner
    return None
