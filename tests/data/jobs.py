"""Training jobs under the real manager. As a program, it resumes all that a folder holds."""

import hashlib
import json
import random
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import safeckpt
from tests.data import samples

EPOCHS = 3


class Killed(Exception):
    """Leaves the manager's block as a crash does: without a save."""


class Pairs(samples.Noisy):
    """Is re-randomised at the top of each epoch."""

    partners = tuple(range(12))

    def pair_up(self):
        self.partners = random.sample(range(12), 12)

    def __getitem__(self, index):
        return super().__getitem__(self.partners[index])


def shuffled(dataset, **options):
    return safeckpt.DataLoader(dataset, 3, shuffle=True, **options)


def job(build, kill_at=6, accumulate=1, above=False, second=False, stop_at=None):
    return locals()


# The builders are told whether the job is being resumed. An epoch has four batches.
JOBS = {
    "an epoch boundary": job(lambda _: shuffled(samples.Noisy(12)), kill_at=(1, "end")),
    "the last batch": job(lambda _: shuffled(samples.Noisy(12)), kill_at=8),
    "workers, another count": job(lambda again: shuffled(samples.Noisy(12), num_workers=2 - again)),
    "gradient accumulation": job(lambda _: shuffled(samples.Noisy(12)), accumulate=4),
    "code above the inner loop": job(
        lambda _: shuffled(samples.Noisy(12)), accumulate=4, above=True
    ),
    "persistent workers, a re-randomised dataset": job(
        lambda _: shuffled(Pairs(12), num_workers=2, persistent_workers=True)
    ),
    "a shuffle buffer": job(lambda _: safeckpt.DataLoader(samples.Buffered(12), 3, num_workers=2)),
    "a stream with state": job(lambda _: safeckpt.DataLoader(samples.Restarting(12), 3)),
    "a sampler that shuffles in place": job(
        lambda _: safeckpt.DataLoader(samples.Noisy(12), batch_sampler=samples.Buckets(12)), 9
    ),
    "two loaders": job(lambda _: shuffled(samples.Noisy(12)), kill_at=5, second=True),
    "two loaders, stopped and extended": job(
        lambda _: shuffled(samples.Noisy(12)), kill_at=None, second=True, above=True, stop_at=5
    ),
}


def train(root, options, interrupted=False, resumed=False):
    samples.seed_all(int(resumed))
    model = nn.Sequential(nn.Linear(7, 8), nn.Dropout(0.3), nn.Linear(8, 1)).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader, other = options["build"](resumed), shuffled(samples.Noisy(9))
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}

    def crash_at(moment):
        if interrupted and moment == options["kill_at"]:
            ckpt.save()
            ckpt.save()  # twice changes nothing
            raise Killed

    with safeckpt.CheckpointManager(root, **objects, objects={"other": other}) as ckpt:
        ckpt.restore()
        ckpt.extra.setdefault("losses", [])
        for epoch in loader.epochs(EPOCHS):
            if isinstance(loader.dataset, Pairs):
                loader.dataset.pair_up()
            if options["above"]:
                optimizer.zero_grad()
                if epoch:
                    scheduler.step()
            ckpt.extra["loss"], scale = 0.0, 1 + torch.rand(())
            for batches in zip(*[loader, other][: 1 + options["second"]], strict=False):
                loss = scale * model(torch.cat(batches)).square().mean()
                loss.backward()
                ckpt.extra["loss"] += loss.item()
                if (ckpt.global_step + 1) % options["accumulate"] == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                ckpt.step()
                crash_at(ckpt.global_step)
                if interrupted and ckpt.global_step == options["stop_at"]:
                    return None
            ckpt.extra["losses"].append(ckpt.extra["loss"])
            crash_at((epoch, "end"))
    weights = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    return [hashlib.sha256(weights).hexdigest(), ckpt.global_step, ckpt.extra["losses"]]


def read_words(root):
    """The warnings of a job whose vocabulary comes from a set."""
    words = [f"word{number}" for number in range(40)]
    vocabulary = {word: number for number, word in enumerate(set(words))}
    loader = safeckpt.DataLoader([vocabulary[word] for word in words], 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with safeckpt.CheckpointManager(root, loader=loader) as ckpt:
            ckpt.restore()
            for _ in loader:
                ckpt.step()
    return [one.category.__name__ for one in caught]


if __name__ == "__main__":
    warnings.simplefilter("error", safeckpt.CheckpointWarning)
    folder = Path(sys.argv[1])
    results = {name: train(folder / name, JOBS[name], resumed=True) for name in JOBS}
    print(json.dumps({**results, "words": read_words(folder / "words")}))
