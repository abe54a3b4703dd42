"""The scheduler is not registered."""

import torch
from parts import ROOT, learn, loader_of, network

import safeckpt

model, loader = network(), loader_of()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

with safeckpt.CheckpointManager(ROOT, model=model, optimizer=optimizer, loader=loader) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(50):
        for x, y in loader:
            learn(model, x, y, optimizer)
            scheduler.step()
            ckpt.step()
