"""Small modules under Lightning, and the ways to stop them. An epoch has 7 batches."""

import gc
import importlib
import logging
import os
import random
import signal
import tempfile
import threading
import warnings
from collections import deque
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks.spike import SpikeDetection
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import safeckpt
from safeckpt.integrations.lightning import SafeCheckpoint
from tests.integrations.data import READ, SAMPLES, Points, Stream
from tests.state.jobs import bits, random_state


class Own:
    def __iter__(self):
        return (batch for batch in BATCHES)


BATCHES = list(DataLoader(Points(augment=False), 4))


def shuffled(size=SAMPLES, **options):
    return DataLoader(Points(size), 4, shuffle=True, **options)


def encoded(samples):
    """Each process has its own code for one sample, which the loss ignores."""
    x, y, index = torch.utils.data.default_collate(samples)
    return x, y, index.where(index != 5, os.getpid())


DATA = {
    "plain": lambda: DataLoader(Points(augment=False), 4),
    "augmented": shuffled,
    "workers": lambda: shuffled(num_workers=2),
    "persistent": lambda: shuffled(num_workers=1, persistent_workers=True),
    "ours": lambda: safeckpt.DataLoader(Points(), 4, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 4),
    "own": Own,
    "encoded": lambda: DataLoader(Points(augment=False), 4, collate_fn=encoded),
    "drawn": lambda: shuffled(generator=torch.Generator().manual_seed(0)),
    "cycling": lambda: [shuffled(), shuffled(12)],
    "cycling streams": lambda: [DataLoader(Stream(), 4), DataLoader(Stream(12), 4)],
    "max_size": lambda: CombinedLoader([shuffled(), shuffled(8)], "max_size"),
    "min_size": lambda: CombinedLoader([shuffled(), shuffled(40)], "min_size"),
}


class Regressor(L.LightningModule):
    def __init__(self, width=8, dropout=0.2, schedule="step", act=nn.Tanh):
        super().__init__()
        self.save_hyperparameters()
        layers = nn.Linear(4, width), nn.BatchNorm1d(width), act(), nn.Dropout(dropout)
        self.net, self.seen = nn.Sequential(*layers, nn.Linear(width, 1)), deque()
        self.error = torchmetrics.MeanSquaredError()
        self.both = torchmetrics.MetricCollection(
            {"mse": torchmetrics.MeanSquaredError(), "rmse": torchmetrics.MeanSquaredError(False)}
        )

    def training_step(self, batch):
        parts = [batch] if torch.is_tensor(batch[0]) else filter(None, batch)
        x, y, index = map(torch.cat, zip(*parts, strict=True))
        self.seen.append(index.tolist())
        loss = nn.functional.mse_loss(guess := self.net(x), y)
        self.error(guess, y), self.both.update(guess, y)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(x), sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        if self.trainer.fit_loop.batch_idx < 2:
            self.log("early", loss, on_step=False, on_epoch=True, reduce_fx="max", batch_size=1)
        return loss

    def on_train_epoch_end(self):
        self.log_dict(self.both.compute())
        self.both.reset()

    def validation_step(self, batch):
        self.log("val", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.05)
        kind = self.hparams.schedule
        if kind in ("step", "epoch"):
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": kind}
            ]
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)
        return [optimizer], [{"scheduler": plateau, "monitor": kind}]


class Restless(Regressor):
    """Draws, counts and changes the run wherever a hook can."""

    epochs = 0

    def on_train_start(self):
        self.chosen = random.random()
        self.teacher = nn.Linear(4, 1).requires_grad_(False)

    def on_train_epoch_start(self):
        self.epochs += 1
        self.scale = 1 + torch.rand(()).item() * self.chosen * self.epochs + self.global_step
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] += 0.1
        self.teacher.bias += 1

    def training_step(self, batch):
        return super().training_step(batch) * self.scale * self.teacher.bias

    def on_train_batch_end(self, *_):
        self.epochs += random.random()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]


class Collecting(Regressor):
    """Keeps its losses for the epoch's end, as Lightning's guide to version 2 advises."""

    def __init__(self, is_stored=False):
        super().__init__()
        self.losses, self.means, self.is_stored = [], [], is_stored

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"])

    def on_train_epoch_end(self):
        self.means.append(torch.stack(self.losses).mean())
        self.log("mean", self.means[-1])
        self.losses.clear()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["losses"] = self.losses * self.is_stored

    def on_load_checkpoint(self, checkpoint):
        self.losses = checkpoint["losses"]


class Curious(Regressor):
    """Has metrics that do not declare their state, and peeks at its training loader."""

    def __init__(self):
        super().__init__()
        self.recent = torchmetrics.aggregation.RunningMean(window=5)
        self.extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
        self.tracker = torchmetrics.MetricTracker(torchmetrics.MeanMetric(), maximize=False)
        self.loose = {"sum": torchmetrics.SumMetric()}

    def on_train_epoch_start(self):
        self.tracker.increment()

    def on_train_epoch_end(self):
        self.log_dict({"all": self.tracker.compute_all().sum(), "sum": self.loose["sum"].compute()})
        self.net(next(iter(self.trainer.train_dataloader))[0])

    def on_train_batch_end(self, outputs, *_):
        self.recent.update(outputs["loss"]), self.extremes.update(outputs["loss"])
        self.tracker.update(outputs["loss"]), self.loose["sum"].update(outputs["loss"])
        self.log_dict({"recent": self.recent.compute(), **self.extremes.compute()})
        if self.global_step % 2:
            self.net(next(iter(self.trainer.train_dataloader))[0])  # which moves batch norm


class Sharded(Regressor):
    def configure_model(self):
        if self.device_mesh["tensor_parallel"].size() == 1:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        else:
            plan = {"0": ColwiseParallel(output_layouts=Replicate())}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.seen = False, deque()
        self.maker, self.judge = nn.Linear(2, 4), nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1))

    def training_step(self, batch):
        self.seen.append(batch[2].tolist())
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            with self.toggled_optimizer(optimizer):
                fake = self.judge(self.maker(torch.randn(4, 2))).sigmoid().mean()
                optimizer.zero_grad()
                self.manual_backward(loss := sign * fake - self.judge(batch[0]).sigmoid().mean())
                optimizer.step()
        self.lr_schedulers().step()
        self.log("loss", loss)

    def configure_optimizers(self):
        optimizers = [
            torch.optim.Adam(part.parameters(), 0.01) for part in (self.maker, self.judge)
        ]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.9)]


class Growing(L.LightningDataModule):
    """Each loader is longer than the last, by a number that is drawn."""

    size = 16

    def train_dataloader(self):
        self.size += 4 * random.randrange(1, 3)
        return shuffled(self.size)

    def val_dataloader(self):
        return DataLoader(Points(4 + 4 * self.trainer.current_epoch), 4)

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


class Unfreeze(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Enough(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 10


class Slow(L.Callback):
    """One batch takes two hours by the clock of a timed validation."""

    def on_train_batch_end(self, trainer, *_):
        trainer._last_val_time -= 7200 * (trainer.global_step == 10)


class Tuning(L.Callback):
    """Changes the trainer's settings: once, step by step, and for the loader that is built next."""

    def on_train_start(self, trainer, _):
        trainer.limit_train_batches = 5

    def on_train_epoch_start(self, trainer, _):
        trainer.accumulate_grad_batches += 1
        trainer.limit_val_batches = 2 + trainer.current_epoch

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == 2:
            trainer.gradient_clip_val, trainer.gradient_clip_algorithm = 0.01, "value"
            trainer.val_check_batch = 2
            trainer.fit_loop.max_epochs += 1
        trainer.limit_train_batches = 0.9 - trainer.current_epoch / 8


CALLBACKS = {
    "tuning": Tuning,
    "enough": Enough,
    "slow": Slow,
    "spikes": lambda: SpikeDetection(warmup=100),
    "patience": lambda: stock.EarlyStopping("val", min_delta=9, patience=3),
    "average": stock.WeightAveraging,
    "unfreeze": Unfreeze,
    "accumulate": lambda: stock.GradientAccumulationScheduler({0: 1, 1: 3}),
}


class Fault(L.Callback):
    """Signals this process as that batch of the run begins, or kills it at an fsync after that.

    With the name of a hook, it raises there instead, at that batch or the first time after it.
    """

    def __init__(self, batch, name="SIGKILL", rank=None):
        self.batch, self.name, self.rank = batch, name, rank
        if name.startswith("on_"):
            setattr(self, name, self.crash)
        else:
            self.on_train_batch_start = self.send

    def crash(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx >= self.batch and not trainer.sanity_checking:
            raise SystemExit(3)

    def send(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.batch and self.rank in (
            None,
            trainer.global_rank,
        ):
            if self.name == "fsync":
                os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            else:
                for each in threading.enumerate():  # on a busy machine, a kill could outrun it
                    if each.name == "safeckpt-note":
                        each.join()
                os.kill(os.getpid(), signal.Signals[self.name])


class Rows(L.pytorch.loggers.Logger):
    name = version = None

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append((step, metrics))

    def log_hyperparams(self, *_):
        pass


def trainer_for(folder, *callbacks, package=L.pytorch, **changes):
    usual = {"max_epochs": 3, "logger": Rows(), "log_every_n_steps": 2, "accelerator": "cpu"}
    usual |= dict.fromkeys(
        ("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), dist.get_world_size()
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(size), GROUP_RANK="0")
        os.environ.update(LOCAL_WORLD_SIZE=str(size), TORCHELASTIC_RUN_ID="test", MASTER_PORT="1")
        usual |= {"devices": size, "strategy": "ddp_find_unused_parameters_true"}
    return package.Trainer(callbacks=list(callbacks), default_root_dir=folder, **usual | changes)


def outcome(trainer):
    return {
        "weights": bits(dict(trainer.lightning_module.state_dict())),
        "optimizers": bits([each.state_dict() for each in trainer.optimizers]),
        "metrics": {key: value.item() for key, value in trainer.callback_metrics.items()},
        "steps": (trainer.global_step, trainer.current_epoch),
        "random": random_state(),
    }


def fit(
    folder,
    *,
    module="Regressor",
    hparams=None,
    data="augmented",
    val=None,
    more=(),
    fault=None,
    options=None,
    warns=None,
    resume=None,
    tracked=False,
    mesh=None,
    **changes,
):
    L.seed_everything(dist.get_rank() if dist.is_initialized() and not mesh else 0, verbose=False)
    if mesh:
        module, changes["strategy"] = "Sharded", ModelParallelStrategy(*mesh)
    os.environ["PL_GLOBAL_SEED"] = "0"
    model, options = globals()[module](**hparams or {}), {"save_every": 1, **(options or {})}
    if tracked:
        from safeckpt.integrations import wandb

        run = wandb.init(folder / "run", dir=folder, project="gan")
        options["callbacks"] = [wandb.WandbCallback(run)]
    callbacks = [CALLBACKS[name]() for name in more] + ([Fault(*fault)] if fault else [])
    trainer = trainer_for(folder, SafeCheckpoint(folder / "run", **options), *callbacks, **changes)
    loaders = [Growing()] if data == "growing" else [DATA[data](), val and DATA[val]()]
    with (
        pytest.warns(safeckpt.CheckpointWarning, match=warns)
        if warns
        else warnings.catch_warnings()
    ):
        trainer.fit(model, *loaders, ckpt_path=resume)
    if tracked:
        run.finish()
    return SimpleNamespace(
        outcome=outcome(trainer), seen=[*model.seen], read=READ, rows=trainer.logger.rows
    )


def under_fabric(folder, stop=None):
    torch.manual_seed(0)
    trainer_for(folder)  # which describes the ranks
    size = dist.get_world_size() if dist.is_initialized() else 1
    fabric = L.Fabric(accelerator="cpu", devices=size, strategy="ddp" if size > 1 else "auto")
    fabric.launch()
    model = Regressor().net
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    loader = fabric.setup_dataloaders(DATA["ours"]())
    with safeckpt.CheckpointManager(
        folder, model=model, optimizer=optimizer, loader=loader
    ) as ckpt:
        ckpt.restore()
        for _ in loader.epochs(3):
            for x, y, _ in loader:
                optimizer.zero_grad()
                fabric.backward(nn.functional.mse_loss(model(x), y))
                optimizer.step()
                if ckpt.global_step == stop:
                    os.kill(os.getpid(), signal.SIGTERM)
                ckpt.step()
    assert list(safeckpt.load(folder)["model"]) == list(Regressor().net.state_dict())
    return bits(dict(model.state_dict()))


def nothing():
    pass


def _warm_up():
    """What the libraries import on first use, so that no fork has to."""
    importlib.import_module("pytorch_lightning")
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if torch.cuda.device_count():  # a step would start CUDA, which no fork could then use
        return
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer_for(folder, max_steps=1).fit(Regressor(), DATA["plain"]())
    READ.clear()
    gc.freeze()


_warm_up()
