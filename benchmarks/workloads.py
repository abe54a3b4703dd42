"""What is saved."""

from dataclasses import dataclass

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer | None = None

    def state(self):
        state = {"model": self.model.state_dict()}
        return state | ({"optimizer": self.optimizer.state_dict()} if self.optimizer else {})

    def load(self, state):
        self.model.load_state_dict(state["model"])
        if self.optimizer:
            self.optimizer.load_state_dict(state["optimizer"])

    def flat(self):
        tensors = dict(self.model.state_dict())
        for index, values in self.state().get("optimizer", {"state": {}})["state"].items():
            tensors |= {f"{index}.{key}": value for key, value in values.items()}
        return tensors

    def load_flat(self, tensors):
        state = self.state()
        state["model"] = {key: tensors[key] for key in state["model"]}
        if self.optimizer:
            state["optimizer"]["state"] = {
                index: {key: tensors[f"{index}.{key}"] for key in values}
                for index, values in state["optimizer"]["state"].items()
            }
        self.load(state)


def _transformer(width):
    """GPT-2 small's tensors, at a width of 768."""

    def block():
        sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        norms = [nn.LayerNorm(width), nn.LayerNorm(width)]
        return nn.ModuleList([*norms, *(nn.Linear(*size) for size in sizes)])

    embeddings = [nn.Embedding(50257 * width // 768, width), nn.Embedding(1024, width)]
    blocks = [block() for _ in range(12)]
    return nn.ModuleList([*embeddings, *blocks, nn.LayerNorm(width)]).to(DEVICE)


def _trained(model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return Workload(model, optimizer)


def gpt2():
    return _trained(_transformer(768))


def tenth():
    return _trained(_transformer(242))


def small_tensors(count=10_000):
    """In blocks, as ``load_state_dict`` takes time in the square of the number of siblings."""
    blocks = (nn.ModuleList(nn.Linear(16, 16) for _ in range(50)) for _ in range(count // 100))
    return Workload(nn.ModuleList(blocks).to(DEVICE))


def frozen():
    """GPT-2 small, frozen, and a head with 1% of the parameters. Plain SGD has no state."""
    base = _transformer(768).requires_grad_(False)
    model = nn.ModuleList([base, nn.Linear(768, 1635, device=DEVICE)])
    return Workload(model, torch.optim.SGD(model[1].parameters()))
