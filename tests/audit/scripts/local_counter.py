"""A count of samples starts over on resume. Nothing that is registered depends on it."""

from parts import ROOT, learn, loader_of, network

import safeckpt

model, loader = network(), loader_of()
samples_seen = 0

with safeckpt.CheckpointManager(ROOT, model=model, loader=loader) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(50):
        for x, y in loader:
            learn(model, x, y)
            samples_seen += len(x)
            ckpt.step()
