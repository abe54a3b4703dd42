"""Twenty-two short training loops, half of them with a fault: ``loops.py NAME ROOT``.

Each gives its result, and saves at every third step and wherever else it calls ``save()``.
"""

import contextlib
import itertools
import os
import sys

import numpy as np
import torch
from torch import nn

import safeckpt

#: The cause that the audit must give, and a part of its one suspect's name.
FAULTS = {
    "save_before_the_scheduler": ("early-save", "save() at"),
    "fetched_ahead": ("unregistered", "upcoming"),
    "library_generator": ("unregistered", "space._np_random"),
    "last_epoch_again": ("length", ""),
    "forgotten_scheduler": ("unregistered", "scheduler"),
    "forgotten_momentum": ("unregistered", "velocity"),
    "hidden_state": ("unregistered", "hidden"),
    "own_warm_up": ("unregistered", "count"),
    "sliced_epochs": ("loop", "loader"),
    "untracked_prefetcher": ("read-ahead", "loader"),
    "unseeded_split": ("data", "indices"),
}
SOUND = [f"sound_{name}" for name in FAULTS]
CALLBACKS = []


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 2))


def samples():
    return torch.arange(40.0).view(20, 2).sin()


def batches(data=None):
    data = samples() if data is None else data
    return safeckpt.DataLoader(data, batch_size=4, shuffle=True, fingerprint=False)


def learn(model, x, rate=0.1):
    model(x).square().mean().backward()
    for weight in model.parameters():
        weight.data -= rate * weight.grad
    model.zero_grad()


@contextlib.contextmanager
def resumed(root, **objects):
    with safeckpt.CheckpointManager(
        root, objects=objects, save_every=3, callbacks=CALLBACKS
    ) as ckpt:
        ckpt.restore()
        yield ckpt


def save_before_the_scheduler(root, model, is_sound):
    loader, optimizer = batches(), torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with resumed(root, model=model, loader=loader, opt=optimizer, scheduler=scheduler) as ckpt:
        for _ in loader.epochs(3):
            for x in loader:
                model(x).square().mean().backward()
                optimizer.step(), optimizer.zero_grad(), ckpt.step()
            if is_sound:
                scheduler.step()
            ckpt.save()
            if not is_sound:
                scheduler.step()


def fetched_ahead(root, model, is_sound):
    with resumed(root, model=model) as ckpt:
        upcoming = ckpt.extra["upcoming"] if ckpt.extra else torch.randn(4, 2)
        a_count_for_the_log = 0
        while ckpt.global_step < 14:
            learn(model, upcoming)
            upcoming = torch.randn(4, 2)
            a_count_for_the_log += 1
            ckpt.extra.update({"upcoming": upcoming} if is_sound else {})
            ckpt.step()


def library_generator(root, model, is_sound):
    import gymnasium

    space = gymnasium.spaces.Box(-1, 1, (4, 2), seed=0)
    with resumed(root, model=model, **({"draws": space.np_random} if is_sound else {})) as ckpt:
        while ckpt.global_step < 14:
            learn(model, torch.from_numpy(space.sample()))
            ckpt.step()


def last_epoch_again(root, model, is_sound):
    """Only the checkpoint of the end is at fault."""
    with resumed(root, model=model) as ckpt:
        while ckpt.extra.setdefault("left", 14):
            learn(model, torch.randn(4, 2))
            ckpt.extra["left"] -= 1
            ckpt.step()
        ckpt.extra["left"] = 0 if is_sound else 2


def forgotten_scheduler(root, model, is_sound):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    with resumed(
        root, model=model, opt=optimizer, **({"s": scheduler} if is_sound else {})
    ) as ckpt:
        while ckpt.global_step < 14:
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step(), ckpt.step()


def forgotten_momentum(root, model, is_sound):
    velocity = [torch.zeros_like(each) for each in model.parameters()]
    with resumed(root, model=model, **({"velocity": velocity} if is_sound else {})) as ckpt:
        while ckpt.global_step < 14:
            model(torch.randn(4, 2)).square().mean().backward()
            for at, weight in enumerate(model.parameters()):
                weight.data -= 0.1 * velocity[at].mul_(0.9).add_(weight.grad)
            model.zero_grad(), ckpt.step()


def hidden_state(root, model, is_sound):
    with resumed(root, model=model) as ckpt:
        hidden, losses = ckpt.extra.get("hidden", torch.zeros(4, 2)), []
        while ckpt.global_step < 14:
            hidden = (hidden + torch.randn(4, 2)).tanh()
            learn(model, hidden)
            losses.append(float(hidden.sum()))
            ckpt.extra.update({"hidden": hidden} if is_sound else {})
            ckpt.step()


def own_warm_up(root, model, is_sound):
    with resumed(root, model=model) as ckpt:
        log_count, batches_seen = ckpt.global_step * is_sound, 0
        while ckpt.global_step < 14:
            log_count, batches_seen = log_count + 1, batches_seen + 1
            learn(model, torch.randn(4, 2), 0.01 * log_count)
            ckpt.step()


def sliced_epochs(root, model, is_sound):
    loader = batches(samples().repeat(2, 1))
    with resumed(root, model=model, loader=loader) as ckpt:
        for _ in loader.epochs(4):
            for x in loader.take(5) if is_sound else itertools.islice(loader, 5):
                learn(model, x), ckpt.step()


def one_ahead(loader):
    rest = iter(loader)
    waiting = list(itertools.islice(rest, 1))
    for batch in rest:
        waiting.append(batch)
        yield waiting.pop(0)
    yield from waiting


def untracked_prefetcher(root, model, is_sound):
    loader = batches(samples().repeat(3, 1))
    with resumed(root, model=model, loader=loader) as ckpt:
        for _ in loader.epochs(2):
            for x in loader.track(one_ahead(loader)) if is_sound else one_ahead(loader):
                learn(model, x), ckpt.step()


def unseeded_split(root, model, is_sound):
    indices = np.random.default_rng(0 if is_sound else None).permutation(20)[:16].tolist()
    loader = batches(torch.utils.data.Subset(samples(), indices))
    with resumed(root, model=model, loader=loader) as ckpt:
        for _ in loader.epochs(4):
            for x in loader:
                learn(model, x), ckpt.step()


def train(name, root):
    model = network()
    globals()[name.removeprefix("sound_")](os.fspath(root), model, name in SOUND)
    return [each.tolist() for each in model.parameters()]


if __name__ == "__main__":
    train(*sys.argv[1:])
