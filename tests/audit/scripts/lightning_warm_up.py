"""The module warms its loss up by a count that no checkpoint has."""

import sys

import lightning as L
import torch

from safeckpt.integrations.lightning import SafeCheckpoint


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(4, 1), 0

    def training_step(self, batch):
        self.seen += 1
        return self.layer(batch).square().mean() * min(1, self.seen / 10)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


callbacks = [SafeCheckpoint(sys.argv[1])]
trainer = L.Trainer(max_epochs=4, logger=False, enable_checkpointing=False, callbacks=callbacks)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.eye(4).repeat(4, 1), 4))
