"""Drawing a pass's indices under private streams, from any offset."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils import data

from safeckpt.data import reach
from safeckpt.data.plan import Plan, chain_of, set_sampler_epoch
from safeckpt.data.seeding import Streams
from safeckpt.rng import derive_seed

# Nobody can tell when these are read, so one swap of the streams serves many batches.
_PURE = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_READ_AHEAD = 32


def custom_samplers(loader: data.DataLoader[Any]) -> list[Any]:
    return [one for one in chain_of(_source(loader)) if type(one) not in _PURE]


def shard_of(loader: data.DataLoader[Any]) -> tuple[int, int] | None:
    """The rank and the number of ranks, for a sampler that takes its share of a common order."""
    for sampler in chain_of(_source(loader)):
        rank = getattr(sampler, "rank", None)
        count = getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))
        if isinstance(rank, int) and isinstance(count, int):
            return rank, count
    return None


def generators(loader: data.DataLoader[Any]) -> list[reach.Found]:
    """The sampler's generators. The dataset's are no business of torch's samplers."""
    past = [] if custom_samplers(loader) else [loader.dataset]
    return reach.generators(_source(loader), "sampler", past)


def _source(loader: data.DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


class Indices:
    """Yields what to read for each batch, and the offset over all ranks at its end."""

    def __init__(self, loader: data.DataLoader[Any], plan: Plan, position: int, offset: int):
        source, shard = _source(loader), shard_of(loader)
        rank, self._ranks = shard or (0, 1)
        self._offset = offset
        self._batched = loader.batch_sampler is not None
        self._ready: deque[Any] = deque()
        self._ahead = 1 if custom_samplers(loader) else _READ_AHEAD
        self._streams = Streams(generators(loader), lasting=True)
        # Rank r has the samples r, r + ranks, ... of the common order.
        skip = -((rank - offset) // self._ranks)
        with self._streams:
            self._streams.seed(derive_seed(plan.common_seed if shard else plan.seed, "sampler"))
            set_sampler_epoch(source, plan)
            if type(source) is data.BatchSampler:
                size, drop_last = source.batch_size, source.drop_last
                samples = self._samples(source.sampler, skip, size, drop_last)
                self._batches = iter(data.BatchSampler(samples, size, drop_last))
            elif self._batched:
                self._batches = _after(iter(source), skip, position)
            else:
                self._batches = self._samples(source, skip, 1, False)

    def __iter__(self) -> "Indices":
        return self

    def __next__(self) -> tuple[Any, int]:
        if not self._ready:
            with self._streams:
                self._ready.extend(islice(self._batches, self._ahead))
            if not self._ready:
                raise StopIteration
        batch = self._ready.popleft()
        self._offset += self._ranks * (len(batch) if self._batched else 1)
        return batch, self._offset

    def _samples(self, sampler: Any, skip: int, size: int, drop_last: bool) -> Iterator[Any]:
        if type(sampler) is data.DistributedSampler and self._offset >= len(sampler.dataset):  # type: ignore[arg-type]
            return iter(())  # all that is left is padding
        samples: Iterator[Any] = iter(sampler)
        next(islice(samples, skip, skip), None)
        fewest_skipped = self._offset // self._ranks
        if skip == fewest_skipped or not hasattr(sampler, "__len__"):
            return samples
        # The saved world had another size, and this rank has one sample less left than others.
        # Where that is a batch less, they would wait for it for ever: so it repeats a sample.
        most = len(sampler) - fewest_skipped
        if most <= 0 or (most if drop_last else most - 1) % size:
            return samples
        rest = list(samples)
        return iter(rest + (rest[:1] or list(islice(sampler, 1))))


def _after(batches: Iterator[Any], skip: int, position: int) -> Iterator[Any]:
    """What a batch sampler gives past ``skip`` samples. The position tells empty batches apart."""
    for number, batch in enumerate(batches):
        # A copy, since a sampler may fill one list again and again.
        batch = list(batch) if type(batch) is list or not hasattr(batch, "__len__") else batch
        if len(batch) > skip:
            yield list(batch)[skip:] if skip else batch
            skip = 0
        elif not skip and number >= position:
            yield batch
        else:
            skip -= len(batch)
