"""Noise that no seed decides stands in for a kernel that sums in any order."""

import secrets

from parts import ROOT, learn, loader_of, network

import safeckpt

model, loader = network(), loader_of()

with safeckpt.CheckpointManager(ROOT, model=model, loader=loader) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(50):
        for x, y in loader:
            learn(model, x, y + secrets.randbits(20) * 1e-9)
            ckpt.step()
