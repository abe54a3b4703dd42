"""``dispatch_batches``: rank 0 reads a round of batches, and deals it out to all ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import (
    broadcast,
    broadcast_object_list,
    concatenate,
    find_batch_size,
    get_data_structure,
    initialize_tensors,
    send_to_device,
)

from safeckpt.state.accelerate import private

T = TypeVar("T")
#: A batch, and the position and the cursor of its pass after it.
Item = tuple[Any, int, Any]


def with_last(items: Iterator[T]) -> Iterator[tuple[T, bool]]:
    """Each item, and whether it is the last. No item may be None."""
    item = next(items, None)
    while item is not None:
        following = next(items, None)
        yield item, following is None
        item = following


@dataclass(frozen=True)
class Dispatch:
    is_reader: bool
    is_alone: bool
    part: int  # of a round, which this rank gets
    parts: int
    batches: int  # in a round
    drop_last: bool
    device: torch.device
    slice_fn: Callable[..., Any]

    @classmethod
    def of(cls, accelerator: Accelerator, stock: Any, peers: int) -> "Dispatch":
        rank, size = accelerator.process_index, accelerator.num_processes
        parts = size // peers
        return cls(
            *(rank == 0, size == 1, rank // peers, parts, 1 if stock.split_batches else parts),
            *(private.drops_last(stock), accelerator.device, stock.slice_fn),
        )

    def count(self, batches: int) -> int:
        """How many rounds that many batches make."""
        return batches // self.batches if self.drop_last else -(-batches // self.batches)

    def groups(self, items: Iterable[T]) -> Iterator[list[T]]:
        rest = (item for item in items)  # since islice calls iter(), which rewinds some iterators
        while group := list(islice(rest, self.batches)):
            if len(group) == self.batches or not self.drop_last:
                yield group

    def rounds_of_sampler(self, batch_sampler: Any) -> Any:
        """A map-style round is read as one batch, so that it has one position and one seed."""
        return batch_sampler if self.batches == 1 else _Rounds(batch_sampler, self)

    def rounds_of_stream(self, items: Iterator[Item], position: int) -> Iterator[Item]:
        for number, group in enumerate(self.groups(items), position + 1):
            batches = [batch for batch, _, _ in group]
            try:
                whole = concatenate(batches) if len(batches) > 1 else batches[0]
            except (RuntimeError, TypeError) as error:
                raise ValueError(
                    "Under dispatch_batches, which is the default for an IterableDataset, batches "
                    "must be tensors whose shapes differ only in the first dimension. Pass "
                    "dispatch_batches=False or split_batches=True in the DataLoaderConfiguration."
                ) from error
            yield whole, number, group[-1][2]

    def deal(
        self, marked: Iterator[tuple[Item, bool]], position: int, stock: Any
    ) -> Iterator[tuple[Item, bool]]:
        """This rank's part of each round. Only the reader has rounds, and cursors."""
        for item, is_last in marked if self.is_alone else self._shared(marked, position):
            whole, position, cursor = item
            if is_last:
                stock.remainder = _size_of(whole)
            yield (self._part_of(whole, is_last), position, cursor), is_last

    def _shared(
        self, marked: Iterator[tuple[Item, bool]], position: int
    ) -> Iterator[tuple[Item, bool]]:
        is_last = False
        while not is_last:
            (whole, _, cursor), is_last = next(marked, ((None, 0, None), True))
            shape = None if whole is None else get_data_structure(whole)
            shape, is_last = broadcast_object_list([shape, is_last])
            if shape is None:
                return
            whole = whole if self.is_reader else initialize_tensors(shape)
            position += 1
            yield (broadcast(send_to_device(whole, self.device)), position, cursor), is_last

    def _part_of(self, whole: Any, is_last: bool) -> Any:
        if self.parts == 1:
            return whole
        samples = find_batch_size(whole)
        size, extra = divmod(samples, self.parts)
        if extra and is_last and not self.drop_last:
            # Accelerate pads with the first samples of the pass, which a resumed run has not read.
            size += 1
            whole = concatenate([whole] * -(-size * self.parts // samples))
        part = slice(self.part * size, (self.part + 1) * size)
        return self.slice_fn(whole, part, process_index=self.part, num_processes=self.parts)


def _size_of(batch: Any) -> int:
    try:
        return int(find_batch_size(batch))
    except (TypeError, ValueError, IndexError):  # not tensors, which one process need not divide
        return -1


class _Rounds:
    def __init__(self, batch_sampler: Any, dispatch: Dispatch) -> None:
        self.batch_sampler, self._dispatch = batch_sampler, dispatch

    def __iter__(self) -> Iterator[list[Any]]:
        for group in self._dispatch.groups(map(list, self.batch_sampler)):
            yield list(chain.from_iterable(group))

    def __len__(self) -> int:
        return self._dispatch.count(len(self.batch_sampler))
