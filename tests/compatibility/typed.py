"""What the checkpoints of format version 2 hold. Their arithmetic is exact on any machine.

``python -m tests.compatibility.typed DIRECTORY`` wrote them. They are never written again.
"""

import collections
import json
import sys
from pathlib import Path

import torch

import safeckpt
from tests.compatibility.run import linear
from tests.format import samples
from tests.format.samples import Box, Level, Progress, Span

STOP = 2


def values():
    return {
        "instances": samples.instances(),
        "columns": collections.deque((row[:-1] for row in samples.rows(640)), 1000),
        "mapping": dict.fromkeys(range(17_000), True),
    }


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"level": Level.HIGH})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            kept = self.state[p].setdefault("kept", Span(Box(torch.zeros_like(p))))
            p -= kept.low.content.div_(int(group["level"])).add_(p.grad)


def train(root, stop=None):
    model = linear()
    model.table = torch.nn.Parameter(samples.scaled(), requires_grad=False)
    optimizer = Momentum([model.weight, model.bias])
    manager = safeckpt.CheckpointManager(root, model=model, optimizer=optimizer)
    progress = manager.extra["progress"] = Progress(0, [0] * 17_000)
    manager.restore()
    while progress.step < 4:
        progress.step += 1
        model.table.codes += progress.step
        model(model.table.codes[:, 0].float()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.history.append(int(model.table.codes.sum()))
        if progress.step == stop:
            manager.save(stop)
    manager.close()
    return [model.weight.tolist(), progress.history[-5:]]


def shards(root, *, saving=False):
    """On two ranks, a DTensor whose shards are of a subclass. Returns this rank's codes."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, zeros

    from safeckpt.torch_private.dtensor import local, with_shard

    like = zeros(4, 3, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    held = [with_shard(samples.scaled(torch.distributed.get_rank() + 1 if saving else 0), like)]
    with safeckpt.CheckpointManager(root, objects={"held": held}) as manager:
        manager.save(1) if saving else manager.restore()
    return local(held[0]).codes.unique().tolist()


def write(directory):
    from tests.distributed.launcher import Launcher

    (directory / "ending.json").write_text(f"{json.dumps(train(directory / 'root', STOP))}\n")
    safeckpt.save(values(), directory / "values.safetensors")
    launcher = Launcher()
    launcher.run(2, shards, directory / "sharded", saving=True)
    launcher.close()


if __name__ == "__main__":
    from tests.compatibility import typed  # by this name, which the ranks can import

    typed.write(Path(sys.argv[1]).absolute())
