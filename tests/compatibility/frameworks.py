"""The framework runs that are stored, each stopped in its second epoch. Their arithmetic is exact.

``python -m tests.compatibility.frameworks DIRECTORY`` wrote them. They are never written again.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import accelerate
import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

import safeckpt
from safeckpt.integrations.accelerate import prepare
from safeckpt.integrations.lightning import SafeCheckpoint
from safeckpt.integrations.transformers import Trainer
from tests.compatibility.run import Noisy, linear
from tests.distributed.training import seed_all

STOP = 7  # of 15 batches


class Net(L.LightningModule):
    def __init__(self, stop):
        super().__init__()
        self.layer, self.stop, self.batches = linear(), stop, 0

    def forward(self, x):
        self.batches += 1
        if self.batches == self.stop:
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": self.layer((x + torch.randint(4, ())).float()).sum()}

    def training_step(self, x):
        self.log("largest", x.max().float(), on_step=False, on_epoch=True, reduce_fx="sum")
        return self(x)

    def on_train_epoch_start(self):
        self.trainer.accumulate_grad_batches *= 2

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], gamma=0.5)]


def under_lightning(folder, net):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=[SafeCheckpoint(folder)], **quiet
    )
    trainer.fit(net, DataLoader(Noisy(), 2, shuffle=True))
    return trainer.callback_metrics["largest"].item()


def under_trainer(folder, net):
    (optimizer,), (scheduler,) = net.configure_optimizers()
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = Trainer(
        net,
        transformers.TrainingArguments(str(folder), max_grad_norm=0, **quiet, **sizes),
        data_collator=lambda samples: {"x": torch.stack(samples)},
        train_dataset=Noisy(),
        optimizers=(optimizer, scheduler),
    )
    trainer.train()
    return trainer.state.global_step


def under_accelerate(folder, net):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    (optimizer,), (scheduler,) = net.configure_optimizers()
    model, optimizer, scheduler, loader = prepare(
        accelerator, net, optimizer, scheduler, DataLoader(Noisy(), 2, shuffle=True)
    )
    objects = {"accelerator": accelerator}
    with safeckpt.CheckpointManager(folder, model=model, objects=objects) as ckpt:
        ckpt.restore()
        for _ in loader.epochs(3):
            for x in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(x)["loss"])
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                ckpt.step()
    return ckpt.global_step


RUNS = {"lightning": under_lightning, "trainer": under_trainer, "accelerate": under_accelerate}


def train(name, folder, stop=None):
    """What the run ends with, and the batches that this process has trained on."""
    seed_all(0)
    net = Net(stop)
    return [RUNS[name](folder, net), net.layer.weight.tolist()], net.batches


def write(directory):
    endings = {}
    for name in RUNS:
        with contextlib.suppress(safeckpt.Preempted):
            train(name, directory / name, STOP)
        with tempfile.TemporaryDirectory() as unbroken:
            endings[name] = train(name, unbroken)[0]
    (directory / "endings.json").write_text(json.dumps(endings) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
