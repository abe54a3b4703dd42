"""Training scripts with code above the inner loop, which a mid-epoch resume runs again.

An epoch has two or four batches, so the saves fall inside epochs and on their last batches.
"""

import random
from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import safeckpt
from tests.state.jobs import mlp
from tests.state.module_scripts import Counting, Noisy
from tests.state.optimizer_scripts import SCHEDULERS, two_groups, unfreeze

SCRIPTS = {}


def script(function):
    SCRIPTS[f"epochs-{function.__name__}"] = function
    return function


def batches(count=4):
    data = torch.linspace(-1, 1, 16 * count).view(-1, 4).sin()
    return safeckpt.DataLoader(data, batch_size=4, shuffle=True)


def one_pass(job, loader, model, optimizer, weight=1.0):
    for batch in loader:
        optimizer.zero_grad()
        (weight * model(batch).square().mean()).backward()
        optimizer.step()
        job.step()


def stepping_above(name, job):
    model, loader = mlp(), batches()
    optimizer = two_groups(model)
    scheduler = SCHEDULERS[name](optimizer)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    for _ in loader.epochs(3):
        scheduler.step()
        one_pass(job, loader, model, optimizer, scheduler.get_last_lr()[0])


for name in ("LambdaLR", "ExponentialLR", "SequentialLR", "OneCycleLR"):
    SCRIPTS[f"epochs-{name}"] = partial(stepping_above, name)


def unfreezing_above(when, job):
    model, loader = mlp(), batches(2)
    model[0].requires_grad_(False)
    optimizer = optim.AdamW(list(model[1:].named_parameters()), lr=0.01)
    scheduler = lr.LambdaLR(optimizer, lambda step: 0.9**step)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    for epoch in loader.epochs(4):
        if when(epoch, model):
            unfreeze(model[0], optimizer, scheduler)
        one_pass(job, loader, model, optimizer)
        scheduler.step()


SCRIPTS["epochs-unfreezing"] = partial(unfreezing_above, lambda epoch, model: epoch == 1)
SCRIPTS["epochs-unfreezing-if-frozen"] = partial(
    unfreezing_above, lambda epoch, model: epoch >= 1 and not model[0].weight.requires_grad
)


@script
def zero_grad_above_an_accumulation(job):
    model, loader = mlp(), batches()
    optimizer = optim.Adam(model.parameters())
    job.start(model=model, optimizer=optimizer, loader=loader)
    for epoch in loader.epochs(3):
        optimizer.zero_grad(set_to_none=epoch == 0)
        for batch in loader:
            model(batch).square().mean().backward()
            job.step()
        optimizer.step()


@script
def modules_changed_above(job):
    model, loader = nn.Sequential(mlp(), nn.Linear(2, 4), Counting()), batches()
    model.register_buffer("in_place", torch.ones(()))
    model.register_buffer("replaced", torch.ones(()))
    optimizer = optim.Adam(model.parameters())
    job.start(model=model, optimizer=optimizer, loader=loader)
    for _ in loader.epochs(3):
        model.train()
        with torch.no_grad():
            model(torch.randn(4, 4))  # moves the batch-norm statistics and the extra state
            model[1].weight.mul_(0.9)
        model.in_place *= 0.5
        model.replaced = model.replaced * 0.5
        optimizer.param_groups[0]["lr"] *= 0.5
        one_pass(job, loader, model, optimizer)
        model.eval()


@script
def optimizer_reset_above(job):
    model, loader = mlp(), batches()
    optimizer = optim.Adam(model.parameters())
    job.start(model=model, optimizer=optimizer, loader=loader)
    for _ in loader.epochs(3):
        optimizer.state.clear()
        one_pass(job, loader, model, optimizer)


@script
def small_state_changed_above_and_read_there(job):
    model, loader = mlp(), batches()
    optimizer, noisy, heat = optim.Adam(model.parameters()), Noisy(), torch.ones(())
    generator, meters = np.random.default_rng(random.randrange(99)), {"sum": torch.zeros(())}
    small = {"noisy": noisy, "heat": heat, "generator": generator, "meters": meters}
    ckpt = job.start(model=model, optimizer=optimizer, loader=loader, **small)
    for _ in loader.epochs(3):
        noisy.total += 1
        heat *= 0.7
        meters["sum"].zero_()
        ckpt.extra["epochs"] = ckpt.extra.get("epochs", 0) + 1
        losses = ckpt.extra["losses"] = []
        weight = noisy.total * heat * ckpt.extra["epochs"] * generator.random() * torch.rand(())
        for batch in loader:
            optimizer.zero_grad()
            loss = weight * model(batch).square().mean()
            loss.backward()
            optimizer.step()
            meters["sum"] += loss.detach()
            losses.append(loss.item())
            job.step()
        ckpt.extra.setdefault("means", []).append((sum(losses), meters["sum"].item()))
