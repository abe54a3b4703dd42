"""What exactness costs: safeckpt's loader beside torch's, as ratios of interleaved runs.

    python benchmarks/loader.py [--rounds 9] [--samples 25600]

The exit status is 1 if a median misses its target.
"""

import argparse
import itertools
import statistics
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import safeckpt

BATCH = 128
RESUME_AT = 3_000_000


class Images(Dataset):
    """32 by 32 colour images in memory, converted and flipped at random as they are read."""

    def __init__(self, length):
        self.length = length
        self.pixels = torch.randint(256, (4096, 3, 32, 32), dtype=torch.uint8)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = self.pixels[index % len(self.pixels)].float().div_(255)
        return image.flip(-1) if torch.rand(()) < 0.5 else image, index % 10


class Bare(Images):
    """The same images as they are: the cheapest dataset, so the worst case for a loader."""

    def __getitem__(self, index):
        return self.pixels[index % len(self.pixels)], index % 10


def seconds(work):
    start = time.perf_counter()
    keep = work()  # so that closing workers is not timed with a first batch
    elapsed = time.perf_counter() - start
    del keep
    return elapsed


def compare(name, ours, theirs, target, rounds):
    ours(), theirs()
    pairs = []
    for number in range(rounds):
        order = [ours, theirs] if number % 2 else [theirs, ours]
        times = {work: seconds(work) for work in order}
        pairs.append((times[ours], times[theirs]))
    ratios = [a / b for a, b in pairs]
    ratio, (a, b) = statistics.median(ratios), map(statistics.median, zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {name} | {a:.3f} | {b:.3f} | {ratio:.2f} ({spread}) | {target} |", flush=True)
    return ratio <= target


def one_ahead(batches):
    waiting = []
    for batch in batches:
        yield from waiting
        waiting = [batch]
    yield from waiting


def epoch(kind, dataset, workers, prefetch):
    loader = kind(dataset, BATCH, shuffle=True, num_workers=workers)
    track = getattr(loader, "track", iter)
    return lambda: sum(1 for _ in (track(one_ahead(loader)) if prefetch else loader))


def with_states(kind, dataset):
    loader = kind(dataset, BATCH, shuffle=True)
    epochs = getattr(loader, "epochs", None)
    passes = itertools.count(1)

    def work():
        for _ in epochs(next(passes)) if epochs else [0]:
            for _ in loader:
                loader.state_dict()

    return work


def first_batch(dataset, workers, state=None):
    def work():
        loader = safeckpt.DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
        if state is not None:
            loader.load_state_dict(state)
        batches = iter(loader)
        next(batches)
        return batches

    return work


def state_far_into(length):
    """A real state: a loader is run that far, with samples and batches that cost nothing."""
    size = BATCH * 100
    loader = safeckpt.DataLoader(
        range(length), size, shuffle=True, collate_fn=len, fingerprint=False
    )
    batches = iter(loader)
    while loader.position * size < RESUME_AT:
        next(batches)
    return loader.state_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--samples", type=int, default=25_600, help="in an epoch")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| what | seconds | baseline | ratio (spread) | target |\n" + "| --- " * 5 + "|")
    met = []
    for dataset in Images(args.samples), Bare(args.samples):
        for workers, prefetch in itertools.product((0, 2), (False, True)):
            how = f"{workers} workers{', through track' * prefetch}"
            name = f"an epoch of {type(dataset).__name__}, {how}, against torch"
            runs = (epoch(k, dataset, workers, prefetch) for k in (safeckpt.DataLoader, DataLoader))
            met.append(compare(name, *runs, 1.10, args.rounds))
    name = "an epoch of Images with state_dict() at every batch, against torchdata"
    runs = (with_states(k, Images(args.samples)) for k in (safeckpt.DataLoader, StatefulDataLoader))
    met.append(compare(name, *runs, 1.10, args.rounds))
    large = Images(4_000_000)
    state = state_far_into(len(large))
    for workers in 0, 2:
        name = f"the first batch at sample {RESUME_AT:,}, {workers} workers, against a fresh start"
        runs = first_batch(large, workers, state), first_batch(large, workers)
        met.append(compare(name, *runs, 2, args.rounds))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
