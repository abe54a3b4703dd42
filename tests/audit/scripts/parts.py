"""What the scripts here have in common. The data is fixed; nothing else is seeded."""

import sys

import torch
from torch import nn

import safeckpt

ROOT = sys.argv[1]


def dataset(size=48):
    generator = torch.Generator().manual_seed(0)
    inputs, targets = (torch.randn(size, width, generator=generator) for width in (6, 1))
    return torch.utils.data.TensorDataset(inputs, targets)


def loader_of(data=None, **options):
    return safeckpt.DataLoader(data or dataset(), batch_size=4, shuffle=True, **options)


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))


def learn(model, x, y, optimizer=None):
    """Most scripts descend by hand: building an optimizer doubles the time that they take."""
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    if optimizer:
        optimizer.step()
    else:
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad
    model.zero_grad()
    return loss
