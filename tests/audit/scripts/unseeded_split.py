"""Each process trains on another part of the data."""

import torch
from parts import ROOT, dataset, learn, loader_of, network

import safeckpt

train_set, _ = torch.utils.data.random_split(dataset(96), [48, 48])
model, loader = network(), loader_of(train_set)

with safeckpt.CheckpointManager(ROOT, model=model, loader=loader) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(50):
        for x, y in loader:
            learn(model, x, y)
            ckpt.step()
