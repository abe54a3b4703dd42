"""Jobs that hold a prepared loader against Accelerate's own."""

import itertools
import os
import random

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils import data

import safeckpt
from safeckpt.integrations.accelerate import prepare
from safeckpt.integrations.accelerate.loader import prepare_loader


def make_accelerator(accumulation=1, precision=None, cpu=True, **config):
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    return Accelerator(
        cpu=cpu,
        gradient_accumulation_steps=accumulation,
        mixed_precision=precision,
        dataloader_config=DataLoaderConfiguration(**config),
    )


class Stream(data.IterableDataset):
    def __init__(self, length, shuffle=False):
        self.length, self.shuffle = length, shuffle

    def __iter__(self):
        worker = data.get_worker_info()
        rows = list(range(self.length))[
            slice(worker.id, None, worker.num_workers) if worker else slice(None)
        ]
        return iter(random.sample(rows, len(rows)) if self.shuffle else rows)


class SizedStream(Stream):
    def __len__(self):
        return self.length


def plain(kind, length, shuffle=False, **options):
    if kind == "map":
        return data.DataLoader(range(length), 4, shuffle, **options)
    if kind == "batch sampler":
        order = (data.RandomSampler if shuffle else data.SequentialSampler)(range(length))
        batches = data.BatchSampler(order, 4, options.pop("drop_last", False))
        return data.DataLoader(range(length), batch_sampler=batches, **options)
    streams = {"stream": Stream, "sized stream": SizedStream}
    return data.DataLoader(streams[kind](length, shuffle), 4, **options)


def configs():
    for dispatch, split, even in itertools.product([None, False, True], *[[False, True]] * 2):
        if even or dispatch is False:
            yield {"dispatch_batches": dispatch, "split_batches": split, "even_batches": even}


def observe(accelerator, loader):
    """What a loop sees at each batch. Uneven batches cannot be gathered."""
    for batch in loader:
        with accelerator.accumulate():
            seen = accelerator.gather_for_metrics(batch) if accelerator.even_batches else batch
            flags = loader.end_of_dataloader, loader.remainder, accelerator.sync_gradients
            yield seen.tolist(), len(batch), *flags


def differences_from_stock():
    found, count = [], 0
    kinds = "map", "batch sampler", "stream", "sized stream"
    for config, kind, length, drop_last in itertools.product(
        configs(), kinds, [3, 16, 19, 21], [False, True]
    ):
        if drop_last and length == 3:  # Accelerate's dispatcher fails on an empty pass
            continue
        accelerator, seen = make_accelerator(2, **config), []
        for convert in accelerator.prepare, lambda each: prepare(accelerator, each):  # noqa: B023
            loader, accelerator.step = convert(plain(kind, length, drop_last=drop_last)), 0
            seen.append([list(observe(accelerator, loader))])
            seen[-1].append(kind != "stream" and len(loader))
            assert not accelerator.gradient_state.in_dataloader
        count += 1
        if seen[0] != seen[1]:
            found.append((config, kind, length, drop_last, *seen))
    return count, found


def shuffled_epochs(kind, config, workers=0):
    """Two epochs; and the same, resumed by a new loader at each batch. The ranks' seeds differ."""
    accelerator = make_accelerator(**config)

    def build(seed):
        torch.manual_seed(seed + accelerator.process_index), random.seed(seed)
        return prepare(accelerator, plain(kind, 32, True, num_workers=workers))

    def rest(loader, states=None):
        for epoch in loader.epochs(2):
            for batch in loader:
                yield epoch, batch.tolist(), loader.position, loader.end_of_dataloader
                if states is not None:
                    states.append(loader.state_dict())

    states = []
    whole = list(rest(build(10), states))
    for done, state in list(enumerate(states, 1))[:: 3 if workers else 1]:
        loader = build(10 if config.get("use_seedable_sampler") else 20)
        loader.load_state_dict(state)
        assert list(rest(loader)) == whole[done:], done
    assert list(rest(build(30))) != whole
    return [[row for at, batch, *_ in whole if at == epoch for row in batch] for epoch in (0, 1)]


def all_shuffled_epochs():
    cases = [(kind, config, 0) for kind in ("map", "stream") for config in configs()]
    cases += [("map", {"use_seedable_sampler": True}, 0), ("stream", {}, 2)]
    return {str(case): shuffled_epochs(*case) for case in cases}


def seedable_orders():
    accelerator = make_accelerator(use_seedable_sampler=True, data_seed=7)
    stock = accelerator.prepare(plain("map", 32, True))
    ours = prepare_loader(accelerator, accelerator.prepare(plain("map", 32, True)), seed=1)
    orders = []
    for loader in stock, ours:
        loader.set_epoch(3)
        orders.append([[batch.tolist() for batch in loader] for _ in range(2)])
    return orders


def taken_and_tracked():
    def two_ahead(batches):
        held = []
        for batch in batches:
            held.append(batch)
            if len(held) > 2:
                yield held.pop(0)
        yield from held

    accelerator, found = make_accelerator(), {}
    for kind in "map", "stream":
        loader = prepare(accelerator, plain(kind, 64))
        ends = [loader.end_of_dataloader for _ in loader.take(3)]
        epoch, is_reading = loader.epoch, accelerator.gradient_state.in_dataloader
        positions = [loader.position for _ in loader.track(two_ahead(loader))]
        found[kind] = ends, epoch, is_reading, positions[:3]
    return found


def ends_after_peeks():
    """Accelerate's own loader would stay the active one after the break."""
    accelerator = make_accelerator()
    train, other = prepare(accelerator, plain("map", 12), plain("map", 12))
    ends = []
    for _ in train:
        for _ in other:
            break
        ends.append(accelerator.gradient_state.end_of_dataloader)
    return ends


def kept_settings():
    accelerator, states = make_accelerator(), []
    for seed in 1, 2:
        torch.manual_seed(seed)
        given = safeckpt.DataLoader(range(32), 4, True, seed=5, fingerprint=False)
        loader = prepare(accelerator, given)
        assert accelerator.prepare(loader) is prepare(accelerator, loader) is loader
        states.append(([batch.tolist() for batch in loader], loader.state_dict()["fingerprint"]))
    return states
