"""The seeds of one pass, and telling samplers and datasets its epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Subset

from safeckpt.data import reach
from safeckpt.data.seeding import Streams
from safeckpt.rng import derive_seed


@dataclass(frozen=True)
class Plan:
    epoch: int
    world_size: int
    seed: int  # of this rank
    common_seed: int  # for what every rank and worker must see alike


def set_dataset_epoch(dataset: object, plan: Plan) -> None:
    if takers := list(_takers(dataset)):
        streams = Streams(reach.generators(dataset, "dataset"), lasting=False)
        with streams:
            streams.seed(derive_seed(plan.common_seed, "set_epoch"))
            for taker in takers:
                taker.set_epoch(plan.epoch)


def set_sampler_epoch(sampler: object, plan: Plan) -> None:
    for one in chain_of(sampler):
        if _takes_epoch(one):
            one.set_epoch(plan.epoch)
            return


def chain_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    chain: list[Any] = []
    while sampler is not None and not any(sampler is one for one in chain):
        chain.append(sampler)
        attributes = getattr(sampler, "__dict__", {})
        inner = attributes.get("batch_sampler")
        sampler = attributes.get("sampler") if inner is None else inner
    return chain


def _takes_epoch(target: object) -> bool:
    return callable(getattr(target, "set_epoch", None))


def _takers(dataset: object) -> Iterator[Any]:
    if _takes_epoch(dataset):
        yield dataset
    elif isinstance(dataset, ConcatDataset | ChainDataset):
        for part in dataset.datasets:
            yield from _takers(part)
    elif isinstance(dataset, Subset):
        yield from _takers(dataset.dataset)
