"""A run with Adam whose weights follow from its step."""

import torch

import safeckpt
from tests.storage.jobs import Job

BEST = {"keep_best": 1, "monitor": "loss", "mode": "min"}


class Run(Job):
    def __init__(self, root, options=None, **arguments):
        self.model = torch.nn.Linear(30, 20)
        self.model.frozen = torch.nn.Parameter(torch.arange(5.0), requires_grad=False)
        self.table = torch.zeros(16)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.model(torch.ones(30)).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.manager = safeckpt.CheckpointManager(
            root,
            model=self.model,
            optimizer=self.optimizer,
            objects={"table": self.table},
            storage_options=options,
            **arguments,
        )


def found(root, options=None):
    return {each.step: each for each in safeckpt.checkpoints(root, storage_options=options)}


def shapes(root, options=None):
    """Such as "1s 2 3": the steps, with an s for each that is slim. Their weights are checked."""
    words = []
    for each in safeckpt.checkpoints(root, storage_options=options):
        each.verify()
        assert each.load("model")["weight"].unique().tolist() == [each.step]
        words.append(f"{each.step}{'s' * ('-slim-' in each.path)}")
    return " ".join(words)
