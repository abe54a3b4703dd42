"""A ``torch.utils.data.DataLoader`` that resumes exactly."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils import data

from safeckpt import hooks
from safeckpt.data.host import Host, NoManager
from safeckpt.data.iterator import LoaderIterator, Taken
from safeckpt.data.position.epochs import Position
from safeckpt.data.position.passes import LoaderSet
from safeckpt.data.position.points import Pass, ResumePoint
from safeckpt.data.position.tracking import Counter, Tracked
from safeckpt.data.reading import mapped, streamed
from safeckpt.data.reading.fingerprint import fingerprint
from safeckpt.data.reading.notices import START_OVER
from safeckpt.data.reading.plain import length_of
from safeckpt.data.reading.samplers import Sampling, by_process
from safeckpt.data.reading.source import Batches, Source
from safeckpt.data.seeds.plan import Seeds
from safeckpt.data.state import from_saved, passes_of, to_saved
from safeckpt.errors import DataChangedWarning, MismatchError, warn

_T_co = TypeVar("_T_co", covariant=True)
_CARRIED_OVER = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
)


class DataLoader(data.DataLoader[_T_co]):
    """Torch's loader, with a position that can be saved and batches that depend on it alone.

    It takes torch's arguments, and two more.

    Args:
        seed: Decides the order and every random draw made while loading. By default it is drawn
            once, from ``generator`` or from torch's global generator. A checkpoint keeps it.
        fingerprint: Whether to read a few samples before the first epoch, so that a resumed run
            can warn when its data is not the same. Without it, the resume check leaves out the
            batches too.
    """

    _listener: Callable[[Any], str | None] | None
    _heard: str | None

    def __init__(
        self,
        dataset: data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        fingerprint: bool = True,
    ) -> None:
        if num_workers and not in_order:
            raise ValueError(
                "in_order=False hands out batches as workers happen to finish them, which no "
                "resume can repeat. Leave in_order, or Trainer's dataloader_in_order, at True."
            )
        if isinstance(dataset, data.IterDataPipe):
            raise TypeError(
                "An IterDataPipe is shuffled and sharded by torch's loader, which no resume can "
                "repeat. Write it as an IterableDataset."
            )
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        is_given = seed is not None
        if seed is None:
            device = generator.device if generator is not None else "cpu"
            seed = int(torch.randint(2**63 - 1, (), generator=generator, device=device))
        self._source = Source(self)
        if self._source.is_iterable:
            common, held = streamed.common_generators(dataset), []
        else:
            sampling = Sampling.of(self)
            held = sampling.generators()
            common = held if sampling.shard else []
        self._seeds = Seeds.of(_integer("seed", seed), is_given, common, held)
        self._built_length = None if self._source.is_iterable else length_of(dataset)
        self._wants_fingerprint = self._is_comparable = fingerprint
        self._fingerprint: str | None = None
        self._start_at(ResumePoint())
        self._was_iterated = False

    @classmethod
    def from_loader(
        cls, loader: data.DataLoader[_T_co], *, seed: int | None = None, fingerprint: bool = True
    ) -> "DataLoader[_T_co]":
        """A loader with the dataset, sampler and settings of one that other code built."""
        if getattr(type(loader), "__iter__", None) not in (data.DataLoader.__iter__, cls.__iter__):
            raise TypeError(
                f"from_loader takes a torch DataLoader, and {type(loader).__name__} iterates in "
                "a way of its own, which would be lost. Give its dataset to safeckpt.DataLoader."
            )
        options = {name: getattr(loader, name) for name in _CARRIED_OVER}
        if loader.batch_size is None and loader.batch_sampler is not None:
            options["batch_sampler"] = loader.batch_sampler
        else:
            options.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
            if not isinstance(loader.dataset, data.IterableDataset):
                options["sampler"] = loader.sampler
        if seed is not None or not isinstance(loader, DataLoader):
            return cls(loader.dataset, seed=seed, fingerprint=fingerprint, **options)
        twin = cls(loader.dataset, seed=loader._seeds.seed, fingerprint=fingerprint, **options)
        twin._seeds.is_given = loader._seeds.is_given
        return twin

    @property
    def epoch(self) -> int:
        """The epoch from which the next batch comes."""
        return self._counter.where().epoch

    @property
    def position(self) -> int:
        """How many batches of that epoch the loop has got."""
        return self._counter.where().position

    def epochs(self, n: int) -> Iterator[int]:
        """The epochs that are left of ``n``, from the restored one on.

        On a resume in mid-epoch, the code above the inner loop runs again as it did the first
        time, and its effects on small registered state are undone when the inner loop starts.
        """
        n = _integer("The number of epochs", n)
        self._source.loop.claim()
        self._take_fingerprint()
        return self._position.run(n)

    def set_epoch(self, epoch: int) -> None:
        """For a framework that owns the epoch number: the next pass is that epoch's.

        It continues the restored pass if that is of the same epoch.
        """
        self._counter.set_epoch(_count("The epoch", epoch))

    def take(self, n: int) -> Taken:
        """The pass up to its ``n``th batch, which then counts as over: an exact ``islice``."""
        return Taken(self, _count("The number of batches", n))

    def track(self, wrapper: Iterable[Any]) -> Tracked:
        """Iterates a wrapper that reads ahead from this loader, and counts what the loop gets.

        The wrapper must keep the order, and give one item for each batch.
        """
        if not hasattr(wrapper, "__iter__") and not hasattr(wrapper, "__getitem__"):
            raise TypeError(
                f"track takes something to iterate, and {type(wrapper).__name__} is not. Write "
                "loader.track(Prefetcher(loader))."
            )
        self._take_fingerprint()
        return Tracked(wrapper, self._counter, self._tell)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return self._iterate(None)

    def _iterate(self, limit: int | None) -> LoaderIterator:
        self._take_fingerprint()
        self._was_iterated = True
        return LoaderIterator(self, limit, self._tell)

    def _tell(self, batch: Any) -> None:
        if self._listener:
            with contextlib.suppress(Exception):  # a batch may be anything
                self._heard = self._listener(batch) or self._heard
        if hooks.observer:
            hooks.observer.on_batch(self, batch)

    def __del__(self) -> None:
        if source := vars(self).get("_source"):  # whose cycles only the garbage collector frees
            source.stop_workers()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no part in this loader's iterators, workers or manager."""
        state = {k: v for k, v in vars(self).items() if k not in ("_position", "_counter")}
        point = self._position.pinned or ResumePoint(self._position.known.next_epoch)
        point = point._replace(passes=tuple(map(mapped.resolved, point.passes)))
        own = {name: copy.copy(state[name]) for name in ("_source", "_seeds")}
        return {**state, **own, "_point": point}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_at(vars(self).pop("_point"))

    def _start_at(self, point: ResumePoint) -> None:
        self._listener = self._heard = None
        self._position = Position(LoaderSet(NoManager()), point)
        self._counter = Counter(self._position, self._source.loop)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, as plain data."""
        return self._capture(stopping=False)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a saved position. The next pass continues the saved one."""
        self._check(state_dict)
        source, position, (rank, world_size) = self._source, self._position, self._world()
        state = from_saved(state_dict, source.digest)
        source.loop.claim()
        self._take_fingerprint()
        # An iterable gives each rank other samples in a world of another size.
        comparable = not source.is_iterable or state["world_size"] == world_size
        then, now = state["fingerprint"], self._fingerprint
        if comparable and None not in (then, now) and then != now:
            warn(
                f"{type(self.dataset).__name__} gives other samples than in the run that was "
                "saved. Look for an order that comes from a set or a directory listing, an "
                "unseeded split, or changed files. If the change is meant, pass fingerprint=False.",
                DataChangedWarning,
            )
        self._seeds.load(state, rank)
        before, position.undo_peeks = None, object
        if state["drift"] is not None:
            before, position.undo_peeks = source.changes(), partial(source.load, state["drift"])
            position.undo_peeks()
        position.load(state, before)

    def _capture(self, *, stopping: bool) -> dict[str, Any]:
        source, seeds, (rank, world_size) = self._source, self._seeds, self._world()
        with self._position.lock:
            places = self._position.capture(stopping=stopping)
            places["place"] = self._counter.marked(places["place"])
        point, shards = places["place"], self._shards()[0]
        # A stream that is under way is read again from how it began.
        is_midway = source.is_iterable and any(
            one.cursor and not streamed.has_ended(one.cursor) for one in point.passes
        )
        state = {
            "epoch": point.epoch,
            "position": point.position,
            "seed": seeds.seed,
            "common_seed": seeds.common_seed(max(shards, world_size)),
            "rank": rank,
            "world_size": world_size,
            "iterable": source.is_iterable,
            "built_length": self._built_length,
            "built_digest": source.digest,
            "fingerprint": self._fingerprint,
            "drift": source.changes(quick=is_midway),
            **places,
        }
        if self._has_origins():
            state["origins"] = seeds.capture()
        return to_saved(state)

    def _has_origins(self) -> bool:
        """Whether the order depends on how the generators were seeded, and not on `seed` alone."""
        if self._source.is_iterable:
            return by_process(self.dataset) is not None
        shard = Sampling.of(self).shard
        return bool(shard.by_batch) if shard else self._world()[1] > 1 or bool(self._seeds.drawn)

    def _check(self, state: Mapping[str, Any]) -> None:
        is_iterable = self._source.is_iterable
        for one in passes_of(state):
            if one.cursor and state["iterable"] != is_iterable:
                kinds = "a map-style", "an iterable"
                raise MismatchError(
                    f"The loader was saved in mid-epoch over {kinds[state['iterable']]} dataset, "
                    f"and has {kinds[is_iterable]} one now. Use the same data, or {START_OVER}"
                )
            if is_iterable:
                streamed.check_layout(one, self.num_workers, self._world()[1])
            elif self._built_length != state["built_length"]:
                # Otherwise the loop may yet resize the dataset, as it did before: the pass checks.
                mapped.check_length(one, length_of(self.dataset))

    def _take_fingerprint(self) -> None:
        if self._wants_fingerprint:
            self._wants_fingerprint = False
            self._fingerprint = fingerprint(self)

    def _world(self) -> tuple[int, int]:
        return self._position.loaders.host.world()

    def _shards(self) -> tuple[int, bool]:
        """Into how many the sampler divides its samples, and whether it is not torch's own."""
        if self._source.is_iterable:
            return 1, False
        _, custom, shard, _ = Sampling.of(self)
        return shard.ranks if shard and not shard.by_batch else 1, bool(custom)

    def _open(self, one: Pass, limit: int | None) -> tuple[Pass, Batches]:
        plan = self._seeds.plan(one.key, self._world(), *self._shards())
        return self._source.open(self, one, plan, limit)


class Attached:
    """A loader, as the manager that holds it sees it."""

    def __init__(self, loader: DataLoader[Any], loaders: LoaderSet) -> None:
        self._loader, position = loader, loader._position
        position.loaders.members.remove(position)
        position.loaders = loaders
        loaders.members.append(position)
        loader._source.loop.claim()
        loader._source.leave_alone(loaders.host.objects())
        # Now, since a loop may change the dataset before its first pass, and otherwise on resume.
        loader._take_fingerprint()

    @property
    def was_iterated(self) -> bool:
        return self._loader._was_iterated

    def capture(self, *, stopping: bool = False) -> dict[str, Any]:
        """With ``stopping``, training is over, so a pass that the loop left is not."""
        self._loader._counter.check_loop(partial(length_of, self._loader))
        return self._loader._capture(stopping=stopping)

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise if the state is known not to fit, and change nothing."""
        self._loader._check(state)

    def load(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)


def attach(loaders: Iterable[DataLoader[Any]], host: Host) -> list[Attached]:
    """Make these the loaders of one training loop, whose other state ``host`` holds."""
    together = LoaderSet(host)
    return [Attached(loader, together) for loader in loaders]


def vouch_for(loader: DataLoader[Any]) -> None:
    """A framework trains on it, though it may finish a restored step before it reads a batch."""
    loader._was_iterated = True


def listen(loader: DataLoader[Any], digest: Callable[[Any], str | None] | None) -> str | None:
    """Digest its batches from now on. Returns the last digest since the call before, if any."""
    heard, loader._heard = loader._heard, None
    loader._listener = digest if loader._is_comparable else None
    return heard


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None


def _count(name: str, value: Any) -> int:
    if (count := _integer(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, and is {count}.")
    return count
