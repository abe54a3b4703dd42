"""Under torchrun. Only rank 1 has a fault: it adds noise from an unregistered generator."""

import random

import torch
import torch.distributed as dist
from parts import ROOT, dataset, learn, network

import safeckpt

dist.init_process_group("gloo")
data = dataset()
sampler = torch.utils.data.DistributedSampler(data)
loader = safeckpt.DataLoader(data, batch_size=4, sampler=sampler)
model = torch.nn.parallel.DistributedDataParallel(network())
noise = random.Random(0)

with safeckpt.CheckpointManager(ROOT, model=model, loader=loader) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(50):
        for x, y in loader:
            ckpt.extra["noise"] = noise.random() if dist.get_rank() == 1 else 0.0
            learn(model, x, y + ckpt.extra["noise"])
            ckpt.step()
