"""The ids of the words come from the order of a set."""

import torch
from parts import ROOT, dataset, learn, loader_of, network

import safeckpt

words = [f"word{number % 40}" for number in range(48)]
vocabulary = {word: index for index, word in enumerate(set(words))}
ids = torch.tensor([vocabulary[word] for word in words])
loader = loader_of(torch.utils.data.TensorDataset(ids, dataset().tensors[1]))
model = torch.nn.Sequential(torch.nn.Embedding(40, 6), network())

with safeckpt.CheckpointManager(ROOT, model=model, loader=loader) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(50):
        for x, y in loader:
            learn(model, x, y)
            ckpt.step()
