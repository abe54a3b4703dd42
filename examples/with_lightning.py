"""A module under Lightning. Stop it at any point, and run it again."""

import lightning as L
import torch

from safeckpt.integrations.lightning import SafeCheckpoint, load_from_checkpoint


class Regressor(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


points = torch.linspace(0, 1, 1280).view(256, 5)
data = torch.utils.data.TensorDataset(points[:, :4], points[:, 4:])
loaders = [torch.utils.data.DataLoader(data, 8, shuffle) for shuffle in (True, False)]
safe = SafeCheckpoint("runs/lightning", save_every=20, keep_best=1, monitor="val_loss", mode="min")
trainer = L.Trainer(max_epochs=3, callbacks=[safe], enable_checkpointing=False, logger=False)
trainer.fit(Regressor(16), *loaders)
print(load_from_checkpoint(Regressor, "runs/lightning@best"))
