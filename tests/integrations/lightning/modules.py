"""Lightning modules and a quiet trainer."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from safeckpt.integrations.lightning import SafeCheckpointIO


def trainer(home, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "plugins": [SafeCheckpointIO()], "num_sanity_val_steps": 0}
    return L.Trainer(default_root_dir=home, **{**quiet, **defaults, **options})


def dataset():
    return TensorDataset(torch.randn(16, 4, generator=torch.Generator().manual_seed(0)))


def loader():
    return DataLoader(dataset(), batch_size=4)


def fit(home, epochs, *hooks, resume=None, model=None, data=None, **options):
    torch.manual_seed(1 if resume else 0)
    model = model or Regressor()
    run = trainer(home, max_epochs=epochs, callbacks=list(hooks), **options)
    run.fit(model, loader() if data is None else data, ckpt_path=resume)
    return run


def same(a, b):
    a, b = (getattr(x, "lightning_module", x).state_dict() for x in (a, b))
    return a.keys() == b.keys() and all(a[key].equal(b[key]) for key in a)


class Regressor(L.LightningModule):
    """Its score is best in the second epoch."""

    def __init__(self, width=8, dropout=0.0, options=None):
        super().__init__()
        self.save_hyperparameters()
        layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(dropout)
        self.net = nn.Sequential(*layers, nn.Linear(width, 1))
        self.register_buffer("mask", torch.full((2, 2), -torch.inf))

    def training_step(self, batch):
        self.log("score", abs(self.current_epoch - 1.0), on_step=False, on_epoch=True)
        return (self.net(batch[0]) - batch[0].sum(1, keepdim=True)).square().mean()

    def validation_step(self, batch):
        self.log("mean", self.net(batch[0]).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Gan(L.LightningModule):
    def __init__(self, drift=False):
        super().__init__()
        self.automatic_optimization, self.drift = False, drift
        self.generator = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
        self.critic = nn.Linear(4, 1)

    def on_train_batch_start(self, batch, batch_idx):
        torch.manual_seed(self.global_step * self.trainer.world_size + self.global_rank)

    def training_step(self, batch):
        fake = self.generator(torch.randn(len(batch[0]), 2))
        losses = (
            lambda: nn.functional.softplus(-self.critic(fake)).mean(),
            lambda: (self.critic(fake.detach()) - self.critic(batch[0])).tanh().mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
        if self.drift and self.current_epoch and self.global_rank:
            self.critic.bias.data += 1

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 0.01) for net in (self.generator, self.critic)]
