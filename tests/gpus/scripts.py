"""Training scripts that need a GPU. Their dropout draws from its generator."""

from functools import partial

import torch
from torch import nn, optim

from tests.state.jobs import loss_of, mlp, train
from tests.state.module_scripts import Counting


def adam(job, **options):
    model = mlp().cuda()
    rate = torch.tensor(0.01, device="cuda") if options.get("capturable") else 0.01
    optimizer = optim.Adam(model.parameters(), lr=rate, **options)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in job.steps():
        train(model, optimizer, scheduler)


def scaler(job, fused):
    model = mlp().cuda()
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cuda", init_scale=2.0**10, growth_interval=3)
    job.start(model=model, optimizer=optimizer, scaler=scaler)
    for step in job.steps(12):
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(model) * (1e30 if step == 2 else 1)
        scaler.scale(loss).backward()
        if step % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def values_on_the_device(job):
    model = nn.Sequential(Counting()).cuda()
    model[0].seen[0] = 0, torch.zeros(2, device="cuda")
    optimizer, generator = optim.Adam(model.parameters()), torch.Generator("cuda")
    generator.manual_seed(torch.initial_seed())
    meters = {"sum": torch.zeros(2, device="cuda")}
    ckpt = job.start(model=model, optimizer=optimizer, generator=generator, meters=meters)
    for _ in job.steps():
        train(model, optimizer)
        meters["sum"] += torch.rand(2, device="cuda", generator=generator)
        ckpt.extra.setdefault("draws", []).append(torch.rand(2, device="cuda"))


def restored_before_cuda_starts(job):
    """The first that a new process runs, so its seed still waits for the device."""
    ckpt = job.start()
    for _ in job.steps():
        ckpt.extra.setdefault("draws", []).append(torch.rand(2, device="cuda").tolist())


SCRIPTS = {
    "restored_before_cuda_starts": restored_before_cuda_starts,
    "foreach": adam,
    "fused": partial(adam, fused=True),
    "capturable": partial(adam, capturable=True),
    "scaler": partial(scaler, fused=False),
    "scaler-fused": partial(scaler, fused=True),
    "values_on_the_device": values_on_the_device,
}
