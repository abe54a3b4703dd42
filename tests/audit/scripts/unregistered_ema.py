"""An average of the weights is not registered, and never feeds back into them."""

import copy

from parts import ROOT, learn, loader_of, network

import safeckpt

model, loader = network(), loader_of()
ema = copy.deepcopy(model).requires_grad_(False)

with safeckpt.CheckpointManager(ROOT, model=model, loader=loader) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(50):
        for x, y in loader:
            learn(model, x, y)
            for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
                average.lerp_(weight.detach(), 0.1)
            ckpt.step()
