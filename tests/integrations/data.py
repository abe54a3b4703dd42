"""Augmented samples that end in their index."""

import random

import numpy as np
import torch

SAMPLES, READ = 28, []


def sample(index, augment=True):
    x = torch.arange(4.0).mul(index + 1).sin()
    noise = random.random() + np.random.rand() + torch.rand(4) if augment else 0
    return x + 0.1 * noise, x.sum(0, keepdim=True), index


class Points(torch.utils.data.Dataset):
    def __init__(self, size=SAMPLES, augment=True):
        self.size, self.augment = size, augment

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        READ.append(index)
        return sample(index, self.augment)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size=SAMPLES):
        self.size = size

    def __iter__(self):
        return map(sample, random.sample(range(self.size), self.size))
