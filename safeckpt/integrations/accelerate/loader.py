"""A loader that resumes, in the place of one that Accelerate has prepared.

Accelerate's loader decides the sharding, and stays the one that the accelerator asks whether a
batch is the last. It is never iterated: ours reads from the same dataset and sampler.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderAdapter,
    DataLoaderDispatcher,
    IterableDatasetShard,
    SeedableRandomSampler,
)
from accelerate.utils import broadcast_object_list, send_to_device
from torch.utils import data

from safeckpt.data.loader import DataLoader
from safeckpt.data.position.points import Pass
from safeckpt.errors import warn
from safeckpt.integrations.accelerate.dispatch import Dispatch, Item, with_last
from safeckpt.state.accelerate import private
from safeckpt.state.accelerate.adapter import PREPARED


class PreparedLoader(DataLoader[Any]):
    """Moves batches to the device, and reads one ahead to know the last."""

    _stock: Any
    _dispatch: Dispatch | None
    _device: torch.device | None
    _non_blocking: bool
    _peers = 1  # ranks that must get the same batches, under tensor or context parallelism
    _open_passes = 0
    _may_be_uneven = False  # until it has warned that one rank may get more batches than another

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch that the loop got last ends its pass."""
        return bool(self._stock.end_of_dataloader)

    @property
    def remainder(self) -> int:
        """How many samples of the last batches, over all ranks, are not padding."""
        return int(self._stock.remainder)

    @property
    def total_batch_size(self) -> Any:
        return self._stock.total_batch_size

    @property
    def total_dataset_length(self) -> Any:
        return self._stock.total_dataset_length

    @property
    def device(self) -> torch.device | None:
        return self._device

    def __len__(self) -> int:
        length = super().__len__()
        is_regrouped = self._dispatch and isinstance(self.dataset, data.IterableDataset)
        return self._dispatch.count(length) if self._dispatch and is_regrouped else length

    def _seedable(self) -> Any:
        """The sampler, if it took the process's seed. A resumed process may have another."""
        source: Any = self.sampler if self.batch_sampler is None else self.batch_sampler
        while source is not None and not isinstance(source, SeedableRandomSampler):
            source = getattr(source, "batch_sampler", getattr(source, "sampler", None))
        return source

    def _capture(self, *, stopping: bool) -> dict[str, Any]:
        state, sampler = super()._capture(stopping=stopping), self._seedable()
        return state if sampler is None else state | {"initial_seed": sampler.initial_seed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if (sampler := self._seedable()) is not None:
            sampler.initial_seed = state_dict.get("initial_seed", sampler.initial_seed)
        super().load_state_dict(state_dict)

    def _world(self) -> tuple[int, int]:
        rank, size = super()._world()
        return rank // self._peers, max(size // self._peers, 1)

    def _open(self, one: Pass, limit: int | None) -> tuple[Pass, Any]:
        dispatch = self._dispatch
        items: Iterator[Item] = iter(())
        if dispatch is None or dispatch.is_reader:
            one, batches = super()._open(one, limit)
            items = iter(lambda: next(batches), None)
        if dispatch and isinstance(self.dataset, data.IterableDataset):
            items = dispatch.rounds_of_stream(items, one.position)
        marked = with_last(items if limit is None else islice(items, max(limit - one.position, 0)))
        return one, self._hand_out(marked, one.position)

    def _hand_out(self, marked: Iterator[tuple[Item, bool]], position: int) -> Iterator[Item]:
        stock, state = self._stock, self._stock.gradient_state
        # The accelerator follows the loader whose pass began last. A restore brings that order
        # back, and a pass that goes on keeps its place in it.
        order = state.dataloader_references
        stock.begin()
        if position and stock in order:
            state.dataloader_references = order
        if self._dispatch:
            marked = self._dispatch.deal(marked, position, stock)
        self._open_passes += 1
        try:
            for (batch, position, cursor), stock.end_of_dataloader in marked:
                if self._device is not None:
                    batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                steps = self._position.loaders.host.steps()
                yield batch, position, cursor
                if self._may_be_uneven and not state.sync_gradients:
                    self._warn_if_stepped(steps)
        finally:
            self._open_passes -= 1
            if not self._open_passes and state.initialized:
                stock.end()

    def _warn_if_stepped(self, steps: int | None) -> None:
        """Accelerate needs the same optimizer steps on all ranks, but not the same batches."""
        if steps != self._position.loaders.host.steps():
            self._may_be_uneven = False
            warn(
                "This loader may give one rank more batches than another, and the job hangs unless "
                "all call step() equally often. Call it only if accelerator.sync_gradients."
            )


def prepare_loader(
    accelerator: Accelerator, loader: Any, *, seed: int | None = None, original: Any = None
) -> PreparedLoader:
    """From a plain loader, or from what ``accelerator.prepare`` has made of ``original``.

    ``seed`` must be the same on every rank. Without it, the ranks meet here to take rank 0's.
    """
    if isinstance(loader, PreparedLoader):
        return loader
    private.check(accelerator)
    stock = loader
    if not isinstance(loader, DataLoaderAdapter):
        stock, original = accelerator.prepare_data_loader(loader), loader
    if getattr(stock, "skip_batches", 0):
        raise ValueError(
            "This loader comes from skip_first_batches. Pass the whole loader: a restore puts it "
            "where it was."
        )
    # As torch's own class, since use_stateful_dataloader only adds what ours does anyway.
    plain = object.__new__(data.DataLoader)
    vars(plain).update(vars(stock.base_dataloader))
    config = accelerator.parallelism_config
    peers = config.tp_size * config.cp_size if config else 1
    dispatch, fingerprint = None, True
    if isinstance(original, DataLoader):
        seed = original.state_dict()["seed"] if seed is None else seed
        fingerprint = original._is_comparable
    seed = _agree_on_order(accelerator, plain, seed, must_ask=isinstance(original, DataLoader))
    if isinstance(stock, DataLoaderDispatcher):
        dispatch = Dispatch.of(accelerator, stock, peers)
        fingerprint &= dispatch.is_reader
        if plain.batch_sampler is not None and not isinstance(plain.dataset, data.IterableDataset):
            vars(plain).update(batch_sampler=dispatch.rounds_of_sampler(plain.batch_sampler))
    prepared = PreparedLoader.from_loader(plain, seed=seed, fingerprint=fingerprint)
    assert isinstance(prepared, PreparedLoader)
    prepared._stock, prepared._dispatch, prepared._peers = stock, dispatch, peers
    prepared._device = accelerator.device if dispatch else stock.device
    prepared._non_blocking = accelerator.non_blocking
    private.mark_prepared(prepared)
    PREPARED[id(stock)] = prepared
    is_even = isinstance(plain.dataset, IterableDatasetShard) or (
        accelerator.even_batches and not isinstance(plain.dataset, data.IterableDataset)
    )
    prepared._may_be_uneven = accelerator.num_processes > 1 and not (dispatch or is_even)
    return prepared


def _agree_on_order(
    accelerator: Accelerator, loader: data.DataLoader[Any], seed: int | None, *, must_ask: bool
) -> int:
    """The loader's seed. What deals out one order gets a generator that is alike on all ranks."""
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    source: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    shard: Any = loader.dataset if is_stream else source
    is_sharded = isinstance(shard, BatchSamplerShard | IterableDatasetShard)
    inner = shard
    if is_sharded:
        inner = shard.dataset if is_stream else shard.batch_sampler
    shuffler: Any = getattr(inner, "sampler", inner)
    generator = getattr(shuffler, "generator", None)
    generator = generator if isinstance(generator, torch.Generator) else None
    is_seedable = isinstance(shuffler, SeedableRandomSampler)
    must_ask |= seed is None
    if seed is None:
        drawn_from = generator or loader.generator
        device = drawn_from.device if drawn_from else "cpu"
        seed = int(torch.randint(2**63 - 1, (), generator=drawn_from, device=device))
    if must_ask and accelerator.num_processes > 1:
        seed, initial = broadcast_object_list([seed, is_seedable and shuffler.initial_seed])
        if is_seedable:
            shuffler.initial_seed = initial
    assert seed is not None
    if is_sharded:
        # The shard's own makes the order follow the seed where the sampler has no generator.
        shard.generator = torch.Generator().manual_seed(seed)
        if generator is not None:
            shuffler.generator = torch.Generator(generator.device).manual_seed(seed)
    return seed
