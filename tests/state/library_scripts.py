"""Training scripts written with other libraries, which take seconds to import."""

from functools import partial

import lightning
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import optim
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.state.jobs import loss_of, mlp, train


def distilgpt2(job):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    assert model.lm_head.weight is model.transformer.wte.weight and model.config.resid_pdrop
    optimizer = optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, 5)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in job.steps(4):
        tokens = torch.randint(model.config.vocab_size, (1, 8))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model, scheduler, model.lm_head.weight is model.transformer.wte.weight


def adafactor_with_its_own_schedule(job):
    model = mlp()
    optimizer = transformers.Adafactor(model.parameters(), warmup_init=True)
    scheduler = transformers.optimization.get_adafactor_schedule(optimizer)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in job.steps():
        train(model, optimizer, scheduler)


def accelerate(job):
    try:
        accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), mlp()
        optimizer = optim.AdamW(model.parameters())
        scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 9)
        prepared = accelerator.prepare(model, optimizer, scheduler)
        job.start(**dict(zip(("model", "optimizer", "scheduler"), prepared, strict=True)))
        for _ in job.steps():
            train(*prepared)
        return model, optimizer, scheduler
    finally:
        AcceleratorState._reset_state(True)
        GradientState._reset_state()


def fabric(job):
    bare = mlp()
    inner = optim.Adam(bare.parameters())
    fabric = lightning.Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(bare, inner)
    job.start(model=model, optimizer=optimizer)
    for _ in job.steps():
        optimizer.zero_grad()
        fabric.backward(loss_of(model))
        optimizer.step()
    return bare, inner


def torchdata(count, workers, job):
    """The save falls inside a pass or on its last batch; with a count of 0, before the first."""
    loader = StatefulDataLoader(range(count or 3), shuffle=True, num_workers=workers)
    ckpt = job.start(loader=loader)
    for _ in job.steps(0 if count else 2):
        pass
    for epoch in range(ckpt.extra.get("epoch", 0), 2):
        ckpt.extra["epoch"] = epoch
        for batch in loader:
            ckpt.extra.setdefault("seen", []).append(batch + torch.rand(()))
            job.step()
    return []


SCRIPTS = {
    each.__name__: each
    for each in (distilgpt2, adafactor_with_its_own_schedule, accelerate, fabric)
}
for count, workers in [(0, 0), (2, 0), (4, 0), (4, 1)]:
    SCRIPTS[f"torchdata-{count}-{workers}"] = partial(torchdata, count, workers)
