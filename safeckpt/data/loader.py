"""A ``torch.utils.data.DataLoader`` that resumes exactly."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch.utils import data

from safeckpt import rng
from safeckpt.data import mapped, sampling, streamed
from safeckpt.data.drift import Drift
from safeckpt.data.epochs import Epochs
from safeckpt.data.fingerprint import digest_of, fingerprint
from safeckpt.data.host import Host, RandomStateHost
from safeckpt.data.iterator import LoaderIterator
from safeckpt.data.passes import Group, Passes, group_of
from safeckpt.data.persistent import Pool
from safeckpt.data.places import Pass, Place
from safeckpt.data.plan import Plan
from safeckpt.data.reach import is_hugging_face
from safeckpt.data.state import START_OVER, VERSION, forget_drift, from_saved, passes_of, to_saved
from safeckpt.errors import DataChangedWarning, MismatchError, warn

Batches: TypeAlias = mapped.MapPass | streamed.StreamPass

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
            can warn when its data is not the same.
    """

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
        if not in_order:
            raise ValueError(
                "in_order=False hands out batches as workers happen to finish them, which no "
                "resume can repeat. Leave in_order at True."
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
        if seed is None:
            device = generator.device if generator is not None else "cpu"
            seed = int(torch.randint(2**63 - 1, (), generator=generator, device=device))
        self._seed = _integer("seed", seed)
        self._iterable = isinstance(dataset, data.IterableDataset)
        if self._iterable:
            common = streamed.common_generators(dataset)
            drifting: list[Any] = [] if num_workers or is_hugging_face(dataset) else [dataset]
        else:
            common = sampling.generators(self) if sampling.shard_of(self) else []
            drifting = sampling.custom_samplers(self)
        self._built_generators = digest_of([rng.get_state(found.value) for found in common])
        self._built_length = None if self._iterable else mapped.length_of(dataset)
        self._common_seed: int | None = None
        self._drift = Drift(drifting, dataset)
        self._wants_fingerprint = fingerprint
        self._fingerprint: str | None = None
        self._ranks: tuple[int, int] | None = None
        self._start_at(Place())
        self._iterated = False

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
        if seed is None and isinstance(loader, DataLoader):
            seed = loader._seed
        return cls(loader.dataset, seed=seed, fingerprint=fingerprint, **options)

    @property
    def epoch(self) -> int:
        """The epoch from which the next batch comes."""
        return self._passes.where().epoch

    @property
    def position(self) -> int:
        """How many batches of that epoch have been handed out."""
        return self._passes.where().position

    def epochs(self, n: int) -> Iterator[int]:
        """The epochs that are left of ``n``, from the restored one on.

        On a resume in mid-epoch, the code above the inner loop runs again as it did the first
        time, and its effects on small registered state are undone when the inner loop starts.
        """
        n = _integer("The number of epochs", n)
        self._take_fingerprint()
        return self._epochs.run(n)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        self._take_fingerprint()
        self._iterated = True
        return LoaderIterator(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no part in this loader's iterators, workers or manager."""
        state = {k: v for k, v in vars(self).items() if k not in ("_passes", "_epochs", "_pool")}
        return {**state, "_place": self._passes.resting or Place(self._passes.next_epoch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_at(vars(self).pop("_place"))

    def _start_at(self, place: Place) -> None:
        self._passes = Passes(Group(RandomStateHost()))
        self._epochs = Epochs(self._passes, place)
        self._pool = Pool()

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, as plain data."""
        return self._capture()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a saved position. The next pass continues the saved one."""
        self._check(state_dict)
        state = from_saved(state_dict)
        self._take_fingerprint()
        # An iterable gives each rank other samples in a world of another size.
        comparable = not self._iterable or state["world_size"] == self._world()[1]
        then, now = state["fingerprint"], self._fingerprint
        if comparable and None not in (then, now) and then != now:
            warn(
                f"{type(self.dataset).__name__} gives other samples than in the run that was "
                "saved. Look for an order that comes from a set or a directory listing, an "
                "unseeded split, or changed files. If the change is meant, pass fingerprint=False.",
                DataChangedWarning,
            )
        self._seed, self._common_seed = state["seed"], state["common_seed"]
        if state["built_digest"] != self._drift.digest:
            forget_drift(state)
        passes = self._passes
        passes.early_drift = passes.undrift = None
        if state["drift"] is not None:
            passes.early_drift = self._drift.changes()
            passes.undrift = partial(self._drift.apply, state["drift"])
            passes.undrift()
        self._epochs.load(state)

    def _attach(
        self, host: Host, rank: int, world_size: int, steps: Callable[[], int] = int
    ) -> None:
        """Called by the manager that holds this loader. ``steps`` gives its ``global_step``."""
        self._ranks = rank, world_size
        self._passes.join(group_of(host))
        self._passes.group.steps = steps
        # Now, since a loop may change the dataset before its first pass, and otherwise on resume.
        self._take_fingerprint()

    def _capture(self, *, stopping: bool = False) -> dict[str, Any]:
        """With ``stopping``, training is over, so a pass that the loop left is not."""
        rank, world_size = self._world()
        place = self._passes.where(stopping=stopping)
        state = {
            "version": VERSION,
            "epoch": place.epoch,
            "position": place.position,
            "seed": self._seed,
            "common_seed": self._common(),
            "rank": rank,
            "world_size": world_size,
            "iterable": self._iterable,
            "built_length": self._built_length,
            "built_digest": self._drift.digest,
            "fingerprint": self._fingerprint,
            "drift": self._drift.changes(),
            **self._epochs.capture(stopping=stopping),
        }
        return to_saved(state)

    def _check(self, state: Mapping[str, Any]) -> None:
        """Raise if the state is known not to fit, and change nothing."""
        for one in passes_of(state):
            if one.cursor and state["iterable"] != self._iterable:
                kinds = "a map-style", "an iterable"
                raise MismatchError(
                    f"The loader was saved in mid-epoch over {kinds[state['iterable']]} dataset, "
                    f"and has {kinds[self._iterable]} one now. Use the same data, or {START_OVER}"
                )
            if self._iterable:
                streamed.check_layout(one, self.num_workers, self._world()[1])
            elif self._built_length != state["built_length"]:
                # Otherwise the loop may yet resize the dataset, as it did before: the pass checks.
                mapped.check_length(one, mapped.length_of(self.dataset))

    def _take_fingerprint(self) -> None:
        if self._wants_fingerprint:
            self._wants_fingerprint = False
            self._fingerprint = fingerprint(self)

    def _world(self) -> tuple[int, int]:
        if self._ranks is None and dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return self._ranks or (0, 1)

    def _common(self) -> int:
        """A seed on which the ranks agree, though each may have drawn its own."""
        if self._common_seed is not None:
            return self._common_seed
        _, shards = (not self._iterable and sampling.shard_of(self)) or (0, 1)
        return self._built_generators if max(shards, self._world()[1]) > 1 else self._seed

    def _open(self, one: Pass) -> Batches:
        rank, world_size = self._world()
        seed = rng.derive_seed(self._seed, *one.key, rank)
        plan = Plan(one.epoch, world_size, seed, rng.derive_seed(self._common(), *one.key))
        if one.drift is None:
            one.drift = self._drift.changes()
        elif not (self._iterable and streamed.has_ended(one.cursor)):
            self._drift.apply(one.drift)  # the pass is made again, and changes it again
        if self._iterable:
            return streamed.StreamPass(self, one, plan)
        return mapped.MapPass(self, one, plan, self._pool)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
