"""A loop under Accelerate, and the ways to stop it. An epoch has 7 batches."""

import contextlib
import os
import signal
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import safeckpt
from safeckpt.integrations.accelerate import prepare
from tests.distributed.training import rank, seed_all
from tests.integrations.accelerate.loaders import make_accelerator
from tests.integrations.data import READ, Points, Stream
from tests.state.jobs import bits


class Count:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def train(
    folder, *, seed=0, stream=False, workers=0, accumulation=1, fault=None, warns=None, **config
):
    """``seed`` is that of the start, which a resume must replace."""
    seed_all(seed + rank())
    accelerator = make_accelerator(accumulation, **config)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    loader = DataLoader(Stream() if stream else Points(), 4, not stream, num_workers=workers)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    model, optimizer, loader, scheduler = prepare(accelerator, model, optimizer, loader, scheduler)
    accelerator.register_for_checkpointing(count := Count())
    objects, seen = {"accelerator": accelerator}, []
    with (
        pytest.warns(safeckpt.CheckpointWarning, match=warns)
        if warns
        else warnings.catch_warnings(),
        safeckpt.CheckpointManager(
            folder, model=model, optimizer=optimizer, loader=loader, objects=objects, save_every=1
        ) as ckpt,
    ):
        ckpt.restore()
        for _ in loader.epochs(3):
            for x, y, index in loader:
                if fault and fault[0] == ckpt.global_step:
                    strike(*fault[1:])
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.mse_loss(model(x), y))
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                count.value += accelerator.sync_gradients
                seen.append(accelerator.gather_for_metrics(index).tolist())
                ckpt.step()
    outcome = bits([dict(model.state_dict()), optimizer.state_dict(), count.value])
    return SimpleNamespace(outcome=outcome, seen=seen, read=READ)


def evaluate_and_crash(folder, crash_at=None):
    """The loader of the evaluation draws, and is not registered."""
    seed_all(0)
    accelerator, model, scores = make_accelerator(2), nn.Linear(4, 1), []
    loaders = DataLoader(Points(), 4, True), DataLoader(Points(8), 4)
    model, optimizer, loader, held_out = prepare(
        accelerator, model, torch.optim.AdamW(model.parameters()), *loaders
    )
    objects = {"accelerator": accelerator, "scores": scores}
    manager = safeckpt.CheckpointManager(
        folder, model=model, optimizer=optimizer, loader=loader, objects=objects, save_on_error=True
    )
    with contextlib.suppress(MemoryError), manager as ckpt:
        ckpt.restore()
        first = ckpt.global_step
        for _ in loader.epochs(3):
            for x, y, _ in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.mse_loss(model(x), y))
                    if ckpt.global_step == crash_at:
                        raise MemoryError
                    optimizer.step(), optimizer.zero_grad()
                ckpt.step()
            with torch.no_grad():
                scores.append(sum(float(model(x).sum()) for x, *_ in held_out))
    return first, scores


def strike(name="SIGKILL", only=None):
    if name == "fsync":
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    elif only in (None, rank()):
        os.kill(os.getpid(), signal.Signals[name])


def register_its_own_loader(folder):
    loader = make_accelerator().prepare(DataLoader(Points(), 4))
    with pytest.raises(
        safeckpt.UnsupportedTypeError, match=r"integrations\.accelerate import prepare"
    ):
        safeckpt.CheckpointManager(folder, loader=loader)


def distil(folder, stop=None):
    """Only the student is registered, as it was before ``prepare``, and not the accelerator."""
    seed_all(0)
    accelerator, student = make_accelerator(4), nn.Linear(4, 1)
    optimizer, teacher = torch.optim.AdamW(student.parameters(), 0.1), nn.Linear(4, 1)
    model, teacher, optimizer, loader = prepare(
        accelerator, student, teacher.requires_grad_(False), optimizer, DataLoader(Points(), 4)
    )
    with safeckpt.CheckpointManager(
        folder, model=student, optimizer=optimizer, loader=loader
    ) as ckpt:
        ckpt.restore()
        for x, *_ in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(x), teacher(x)))
                optimizer.step(), optimizer.zero_grad()
            teacher.weight.lerp_(student.weight.detach(), 0.1)
            if ckpt.global_step == stop:
                strike("SIGTERM")
            ckpt.step()
    return bits(dict(student.state_dict()))


def leave_things_out(folder):
    accelerator, model = make_accelerator(2), nn.Linear(4, 1)
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))
    with pytest.warns(safeckpt.CheckpointWarning, match="accumulates gradients and is not reg"):
        safeckpt.CheckpointManager(folder, model=model, optimizer=optimizer)
    ckpt = safeckpt.CheckpointManager(folder, model=model, objects={"accelerator": accelerator})
    accelerator.prepare(model)
    ckpt.save()
    accelerator.prepare(nn.Embedding(1, 1))
    with pytest.warns(safeckpt.CheckpointWarning, match="Embedding was prepared after"):
        ckpt.save()


def step_on_uneven_batches(folder):
    """First at each optimizer step, with 4 batches on one rank and 3 on the other."""
    accelerator = make_accelerator(2, even_batches=False)
    loader = prepare(accelerator, DataLoader(Points(), 4))
    with safeckpt.CheckpointManager(folder, loader=loader, save_every=1) as ckpt:
        for _ in loader:
            with accelerator.accumulate():
                accelerator.sync_gradients and ckpt.step()
        with pytest.warns(safeckpt.CheckpointWarning, match="more batches than another"):
            for _ in loader.take(2):
                with accelerator.accumulate():
                    ckpt.step()
