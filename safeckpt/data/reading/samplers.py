"""What a loader's sampler is made of, and telling samplers and datasets the epoch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils import data

from safeckpt.data.seeds import reach
from safeckpt.data.seeds.plan import Plan
from safeckpt.data.seeds.streams import Streams
from safeckpt.data.seeds.threads import LoopThread
from safeckpt.rng import derive_seed

_TORCHS = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class Shard(NamedTuple):
    """A rank's share of an order that all ranks have in common."""

    rank: int
    ranks: int
    by_batch: int = 0  # the size of the batches that are dealt out whole, as Accelerate does it


class Sampling(NamedTuple):
    source: Any  # gives what to read for each batch
    custom: list[Any]  # it and the samplers inside it, less torch's own
    shard: Shard | None
    dataset: object

    @classmethod
    def of(cls, loader: data.DataLoader[Any]) -> "Sampling":
        source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        chain = _chain_of(source)
        shard = next(filter(None, [*map(_by_sample, chain), *map(by_process, chain)]), None)
        return cls(source, [s for s in chain if type(s) not in _TORCHS], shard, loader.dataset)

    @property
    def name(self) -> str:
        return type((self.custom or [self.source])[0]).__name__

    def generators(self) -> list[reach.Found]:
        """The dataset's are no business of torch's samplers."""
        return reach.generators(self.source, "sampler", [] if self.custom else [self.dataset])


def _by_sample(sampler: object) -> Shard | None:
    rank = getattr(sampler, "rank", None)
    count = getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))
    return Shard(rank, count) if isinstance(rank, int) and isinstance(count, int) else None


def by_process(source: object) -> Shard | None:
    """For a batch sampler or an iterable dataset that shards in Accelerate's words."""
    rank, count = getattr(source, "process_index", None), getattr(source, "num_processes", None)
    if not (isinstance(rank, int) and isinstance(count, int) and count > 1):
        return None
    size = getattr(source, "batch_size", None) or 1
    return Shard(rank, count, size // count if getattr(source, "split_batches", False) else size)


def set_dataset_epoch(dataset: object, plan: Plan, loop: LoopThread) -> None:
    if takers := list(_takers(dataset)):
        streams = Streams(reach.generators(dataset, "dataset"), lasting=False, loop=loop)
        with streams.insisting():
            streams.seed(derive_seed(plan.common_seed, "set_epoch"))
            for taker in takers:
                taker.set_epoch(plan.epoch)


def set_sampler_epoch(sampler: object, epoch: int) -> None:
    for one in _chain_of(sampler):
        if _takes_epoch(one):
            one.set_epoch(epoch)
            return


def _chain_of(sampler: Any) -> list[Any]:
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
    elif isinstance(dataset, data.ConcatDataset | data.ChainDataset):
        for part in dataset.datasets:
            yield from _takers(part)
    elif isinstance(dataset, data.Subset):
        yield from _takers(dataset.dataset)
