"""Drawing a pass's indices under private streams, from any offset."""

import copy
import pickle
import threading
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils import data

from safeckpt.data.reading import notices, plain
from safeckpt.data.reading.changes import Changes
from safeckpt.data.reading.samplers import Sampling, set_sampler_epoch
from safeckpt.data.reading.states import is_of_first_release, is_stateful, only_next, rewinds
from safeckpt.data.reading.task import Task
from safeckpt.data.seeds.streams import Streams
from safeckpt.rng import derive_seed

_READ_AHEAD = 256  # batches that a prefetcher may hold, of a sampler that has state


class Drawn(NamedTuple):
    """What to read for one batch, and where the pass stands after it."""

    indices: Any
    offset: int  # in samples over all ranks
    digest: int | None  # of this rank's indices so far


class Indices:
    """Torch's own samplers are functions of a seed. Others are run again up to the offset."""

    def __init__(self, loader: data.DataLoader[Any], task: Task) -> None:
        self._task, self._sampling = task, Sampling.of(loader)
        sampling, cursor = self._sampling, task.one.cursor or {}
        self._is_old = is_of_first_release(task.one.cursor)
        shard = sampling.shard
        if self._is_old and shard and shard.by_batch:
            task.tell(notices.old_order(sampling.name, "gave each rank an order of its own"))
            shard = None
        self._shard = shard
        # A pass keeps the seeds that it began with, in a world of any size.
        order = "origins" if task.plan.world_size > 1 and not shard else None
        self.order = (
            "dealt" if shard and shard.by_batch else cursor.get("order") if cursor else order
        )
        if cursor and bool(shard and shard.by_batch) != (cursor.get("order") == "dealt"):
            task.tell(notices.other_sharding(sampling.name))
        self._rank, self.ranks = (shard.rank, shard.ranks) if shard else (0, 1)
        self._batched = loader.batch_sampler is not None
        self._position, self._offset = task.one.position, cursor.get("offset", 0)
        self._hash = xxhash.xxh3_64() if sampling.custom else None
        self._iterator: Any = None  # the sampler's
        self._has_ended = self._is_watched = False
        self._waiting: deque[Drawn] = deque()  # drawn by the saved run, and not used there
        self._recent: deque[Drawn] | None = None
        self._lock = threading.Lock()
        self._left_with: Changes | None = None  # as another pass began to use the sampler
        if sampling.custom:
            self._streams = Streams(sampling.generators(), lasting=True, loop=task.loop)
            with self._streams.insisting():
                self._start_custom(cursor)
            if any(map(is_stateful, (*sampling.custom, self._iterator))):
                prefetched = (loader.prefetch_factor or 0) * loader.num_workers
                self._recent = deque(self._waiting, prefetched + _READ_AHEAD)
        else:
            set_sampler_epoch(sampling.source, task.plan.epoch)
            self._batches = self._from_offset(_seeded(sampling.source, *self._seeds()))
        self.last = self._last()

    def _seeds(self) -> tuple[int, dict[str, int]]:
        plan, shard = self._task.plan, self._shard
        if shard:
            return derive_seed(
                plan.shard_seed if shard.by_batch else plan.common_seed, "sampler"
            ), {}
        return derive_seed(plan.seed, "sampler"), dict(
            plan.sampler_seeds
        ) if self.order == "origins" else {}

    def _start_custom(self, cursor: dict[str, Any]) -> None:
        sampling, watch = self._sampling, self._task.samplers
        is_comparable = cursor.get("ranks") == [self._rank, self.ranks]
        saved, digest = (
            (cursor.get("sampler"), cursor.get("digest")) if is_comparable else (None,) * 2
        )
        if saved:
            self._waiting.extend(Drawn(*each) for each in saved["waiting"])
            self._position += len(self._waiting)
            if self._waiting:
                _, self._offset, digest = self._waiting[-1]
        self._streams.seed(*self._seeds())
        set_sampler_epoch(sampling.source, self._task.plan.epoch)
        watch.begin_pass()
        with watch:
            self._batches = self._from_offset(sampling.source)
            is_same = digest is None or digest == self._digest(None)
            if saved and saved["ended"]:
                next(self._batches, None)  # which runs what follows its last index
        watch.read_more()
        if saved:
            self._has_ended = saved["ended"]
            watch.apply(saved["changes"])
            if not is_same:
                self._start_from(saved)
        elif not is_same:
            self._task.tell(notices.other_order(sampling.name))

    def _start_from(self, saved: dict[str, Any]) -> None:
        """Only its own state can bring the sampler back. The calls are in torchdata's order."""
        source, self._hash = self._sampling.source, None
        total = plain.length_of(source)
        if self._has_ended or self._position == total:
            self._has_ended = True
            return
        for number, sampler in enumerate(self._sampling.custom):
            if state := saved["changes"].get(f"sampler{number}()"):
                sampler.load_state_dict(pickle.loads(state))
        self._streams.set_state(saved["random"])
        batches = self._from_offset(source, skip=0)
        if saved["iterator"] is not None:
            self._iterator.load_state_dict(copy.deepcopy(saved["iterator"]))
            self._streams.set_state(saved["random"])
        self._batches = (
            batches if total is None else islice(batches, max(total - self._position, 0))
        )

    def _from_offset(self, source: Any, skip: int | None = None) -> Iterator[Any]:
        position = self._position if skip is None else 0
        if skip is None and self._shard and self._shard.by_batch:
            # Rank r has the batches r, r + ranks, ... In a world of another size, the round of
            # batches that the offset falls into is read whole.
            skip = self._offset // self.ranks
            if self._task.one.cursor and self._task.one.cursor["ranks"][1] != self.ranks:
                skip -= skip % self._shard.by_batch
                self._offset = skip * self.ranks
        elif skip is None:  # rank r has the samples r, r + ranks, ... of the common order
            skip = -((self._rank - self._offset) // self.ranks)
        is_plain = self._batched and type(source) is data.BatchSampler
        sampler = source.sampler if is_plain else source
        if type(sampler) is data.DistributedSampler and self._offset >= len(sampler.dataset):  # type: ignore[arg-type]
            return iter(())  # all that is left is padding
        iterator = self._iterator = iter(sampler)
        if self._is_old:
            if rewinds(iterator) and not self._batched:
                self._task.tell(notices.old_order(self._sampling.name, notices.REWOUND))
        elif is_plain and rewinds(iterator):  # torch's BatchSampler calls iter() for each batch
            batches = data.BatchSampler(_Given(iterator), source.batch_size, source.drop_last)
            return self._after(iter(batches), skip, position)
        elif self._sampling.custom:
            iterator = only_next(iterator)
        if not self._batched:
            return self._samples(sampler, iterator, skip, 1, False)
        if not is_plain:
            return self._after(iter(iterator), skip, position)
        samples = self._samples(sampler, iterator, skip, source.batch_size, source.drop_last)
        return iter(data.BatchSampler(samples, source.batch_size, source.drop_last))

    def _samples(
        self, sampler: Any, samples: Iterator[Any], skip: int, size: int, drop_last: bool
    ) -> Iterator[Any]:
        skipped = islice(samples, skip)
        if self._hash is None:
            next(islice(skipped, skip, skip), None)
        while some := list(islice(skipped, 4096)):
            self._digest(some)
        fewest_skipped = self._offset // self.ranks
        if skip <= fewest_skipped or not hasattr(sampler, "__len__"):
            return samples
        # The saved world had another size, and this rank has one sample less left than others.
        # Where that is a batch less, they would wait for it for ever: so it repeats a sample.
        most = len(sampler) - fewest_skipped
        if most <= 0 or (most if drop_last else most - 1) % size:
            return samples
        rest = list(samples)
        return iter(rest + (rest[:1] or list(islice(sampler, 1))))

    def _after(self, batches: Iterator[Any], skip: int, position: int) -> Iterator[Any]:
        """The batches past ``skip`` samples. The position tells empty batches apart."""
        # Copies, since a sampler may fill one list again and again.
        rest = (
            list(b) if type(b) is list or not hasattr(b, "__len__") else b
            for b in only_next(batches)
        )
        number = 0
        while (skip or number < position) and (batch := next(rest, None)) is not None:
            self._digest(list(batch)[:skip])
            if len(batch) > skip:
                return chain([list(batch)[skip:] if skip else batch], rest)
            skip, number = skip - len(batch), number + 1
        return rest

    def _digest(self, indices: Any) -> int | None:
        """Add to the digest, which does not depend on how the indices are batched."""
        if self._hash is None:
            return None
        if isinstance(indices, torch.Tensor | np.ndarray):
            indices = indices.tolist()
        if indices is not None and len(indices := list(indices)):
            if isinstance(indices[0], torch.Tensor | np.generic | np.ndarray):
                indices = [
                    index.tolist() if hasattr(index, "tolist") else index for index in indices
                ]
            if " at 0x" not in (text := repr(indices)[1:-1]):
                self._hash.update(f"{text}, ".encode(errors="replace"))
        return self._hash.intdigest()

    def __iter__(self) -> "Indices":
        return self

    def __next__(self) -> Drawn:
        if not self._sampling.custom:
            return self._drawn(next(self._batches))
        if self._waiting:
            return self._waiting.popleft()
        if self._has_ended:
            raise StopIteration
        # The first draw decides the order, so it is seeded whatever the thread.
        streams = self._streams if self._is_watched else self._streams.insisting()
        with self._lock:
            with streams, self._task.samplers:
                found = list(islice(self._batches, 1))
            self._left_with = None
            if not self._is_watched:
                self._is_watched = True
                self._task.look_at(self._task.samplers)
            if not found:
                self._has_ended = True
                raise StopIteration
            drawn = self._drawn(found[0])
            if self._recent is not None:
                self._recent.append(drawn)
            return drawn

    def _drawn(self, indices: Any) -> Drawn:
        self._position += 1
        self._offset += self.ranks * (len(indices) if self._batched else 1)
        digest = self._hash and self._digest(indices if self._batched else [indices])
        return Drawn(indices, self._offset, digest)

    @property
    def layout(self) -> list[int]:
        return [self._rank, self.ranks]

    def leave(self) -> None:
        if self._recent is not None and self._left_with is None:
            self._left_with = self._task.samplers.changes()

    def _last(self) -> int | None:
        """The position of the last batch, as far as lengths tell."""
        source, done = self._sampling.source, self._task.one.position
        if type(source) is not data.BatchSampler or not self._batched:
            return plain.length_of(source)
        if (samples := plain.length_of(source.sampler)) is None:
            return None
        offset: int = (self._task.one.cursor or {}).get("offset", 0)
        left = samples - offset // self.ranks
        return done + (
            left // source.batch_size if source.drop_last else -(-left // source.batch_size)
        )

    def state_at(self, position: int) -> dict[str, Any] | None:
        """The sampler's state as it is now, with what it has given beyond ``position``."""
        with self._lock:
            ahead = self._position - position
            if self._recent is None or ahead > len(self._recent):
                return None
            iterator = self._iterator
            has_own = is_stateful(iterator)
            state = {
                "waiting": [tuple(each) for each in self._recent][len(self._recent) - ahead :],
                "ended": self._has_ended,
                "iterator": copy.deepcopy(iterator.state_dict()) if has_own else None,
            }
            if plain.dump(state, plain.ANY_SIZE) is None:
                return None
            changes = self._left_with or self._task.samplers.changes()
            return {**state, "changes": changes, "random": self._streams.state_outside()}


class _Given:
    """A sampler whose iterator is made already."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


def _seeded(sampler: Any, seed: int, but: dict[str, int], path: str = "sampler") -> Any:
    """A copy of one of torch's samplers that draws what it would under ``Streams.seed``.

    It touches no generator but its own, so it needs no swap and is safe on any thread.
    """
    sampler = copy.copy(sampler)
    if type(sampler) is data.BatchSampler:
        sampler.sampler = _seeded(sampler.sampler, seed, but, f"{path}.sampler")
    elif hasattr(sampler, "generator"):
        old, path = sampler.generator, f"{path}.generator"
        if old is not None and old is not torch.default_generator:
            own = torch.Generator(old.device).manual_seed(derive_seed(but.get(path, seed), path))
        else:
            own = torch.Generator().manual_seed(but.get("torch", seed))
            if old is None and type(sampler) is data.RandomSampler:
                drawn = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=own)
                own.manual_seed(int(drawn))
        sampler.generator = own
    return sampler
