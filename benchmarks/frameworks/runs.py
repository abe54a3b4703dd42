"""One job for each framework, with its own checkpoints or with safeckpt's."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import safeckpt
from safeckpt.integrations.accelerate import prepare
from safeckpt.integrations.lightning import SafeCheckpoint
from safeckpt.integrations.transformers import Trainer
from tests.integrations.data import Points
from tests.state.jobs import bits

EPOCHS = 3


@dataclass
class Job:
    folder: Path
    is_safe: bool
    augment: bool = False
    workers: int = 0
    accumulation: int = 1
    #: The optimizer step at which it saves, and the signal that it gets in the next.
    save_at: int = 10**9
    stop_with: int | None = None
    width: int = 8
    samples: int = 32
    batch: int = 4

    def __post_init__(self):
        self.times, self.has_struck = [], False

    def loader(self):
        points = Points(self.samples, self.augment)
        return DataLoader(points, self.batch, shuffle=True, num_workers=self.workers)

    def tick(self, step, after):
        """In each training batch."""
        self.times.append(time.perf_counter())
        if self.stop_with and step >= after and not self.has_struck:
            self.has_struck = True
            os.kill(os.getpid(), self.stop_with)


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = nn.Linear(4, width), nn.Dropout(0.1), nn.Linear(width, width), nn.Linear(width, 1)
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def trainer(job, after):
    def collate(samples):
        x, y, _ = torch.utils.data.default_collate(samples)
        return {"x": x, "labels": y}

    model = Net(job.width)
    args = transformers.TrainingArguments(
        str(job.folder),
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=job.batch,
        gradient_accumulation_steps=job.accumulation,
        dataloader_num_workers=job.workers,
        save_steps=job.save_at,
        use_cpu=True,
        disable_tqdm=True,
    )
    kind = Trainer if job.is_safe else transformers.Trainer
    run = kind(model, args, collate, Points(job.samples, job.augment))
    model.register_forward_pre_hook(lambda *_: job.tick(run.state.global_step, after))
    run.train(None if job.is_safe else any(job.folder.glob("checkpoint-*")) or None)
    return model


def accelerate(job, after):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=job.accumulation)
    model = Net(job.width)
    objects = model, torch.optim.AdamW(model.parameters()), job.loader()
    model, optimizer, loader = (
        prepare(accelerator, *objects) if job.is_safe else accelerator.prepare(*objects)
    )

    def train_on(batch, done):
        job.tick(done // job.accumulation, after)
        with accelerator.accumulate(model):
            accelerator.backward(model(*batch[:2])["loss"])
            optimizer.step()
            optimizer.zero_grad()

    every = job.save_at * job.accumulation
    if job.is_safe:
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        with safeckpt.CheckpointManager(
            job.folder, **state, objects={"a": accelerator}, save_every=every
        ) as ckpt:
            ckpt.restore()
            for _ in loader.epochs(EPOCHS):
                for batch in loader:
                    train_on(batch, ckpt.global_step)
                    ckpt.step()
        return model
    # As in Accelerate's own example of checkpointing.
    done = max((int(each.name) for each in job.folder.glob("[0-9]*")), default=0)
    if done:
        accelerator.load_state(job.folder / str(done))
    for epoch in range(done // len(loader), EPOCHS):
        loader.set_epoch(epoch)
        skipped = done % len(loader)
        for batch in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
            train_on(batch, done)
            if (done := done + 1) % every == 0:
                accelerator.save_state(job.folder / str(done))
    return model


def lightning(job, after):
    class Module(L.LightningModule):
        def training_step(self, batch):
            job.tick(self.global_step, after)
            return self.net(*batch[:2])["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.net = Net(job.width)
    if job.is_safe:
        saver = SafeCheckpoint(job.folder, save_every=job.save_at)
    else:
        saver = L.pytorch.callbacks.ModelCheckpoint(job.folder, every_n_train_steps=job.save_at)
    L.Trainer(
        max_epochs=EPOCHS,
        accumulate_grad_batches=job.accumulation,
        callbacks=[saver],
        logger=False,
        enable_checkpointing=not job.is_safe,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, job.loader(), ckpt_path=next(job.folder.glob("*.ckpt"), None))
    return module


FRAMEWORKS = {"Trainer": trainer, "Accelerate": accelerate, "Lightning": lightning}


def run(name, job, after=0):
    """The final weights' checksums, and when each batch began."""
    transformers.set_seed(0)
    return bits(dict(FRAMEWORKS[name](job, after).state_dict())), job.times
