"""``save_frozen=False`` under DDP and FSDP2: the base is checked whatever the sharding."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import safeckpt
from safeckpt import CheckpointManager, MismatchError
from tests.distributed.training import Net, bits, parallel, rank, same, seed_all, size, whole

FROZEN = [
    "head.weight",
    "embed.weight",
    "back.weight",
    "block.0.weight",
    "block.0.bias",
    "block.2.weight",
]


class Job:
    def __init__(self, root, layout, seed, edit=lambda net: None):
        seed_all(0)
        self.bare = Net()
        self.bare.norm = torch.nn.Identity()
        seed_all(seed)
        for name, parameter in self.bare.named_parameters():
            if parameter.requires_grad_(name not in FROZEN).requires_grad:
                parameter.data.normal_()
        edit(self.bare)
        self.model = parallel(self.bare, layout)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1, foreach=False)
        self.ckpt = CheckpointManager(
            root, model=self.model, optimizer=self.optimizer, save_frozen=False
        )

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.randn(4, 13)).square().mean().backward()
            self.optimizer.step()
            self.ckpt.step()

    def weights(self):
        return whole(dict(self.bare.state_dict()))


def save_in(root, layouts):
    states = {}
    for layout in layouts:
        job = Job(root / (name := f"{layout}-{size()}"), layout, 1)
        job.train(2)
        job.ckpt.save()
        job.ckpt.close()
        weights = job.weights()
        job.ckpt = CheckpointManager(root / "unused" / name)
        job.train(2)
        states[name] = weights, bits(job.bare.state_dict())
    return states


def nudge(net):
    net.block[2].weight.data[-1, -1] += 1e-6


def restore_into(root, layouts, saved):
    for layout in layouts:
        for name, (weights, end) in saved[min(rank(), len(saved) - 1)].items():
            job = Job(root / "unused" / f"{layout}-{size()}-{name}", layout, 2)
            job.ckpt.restore(root / name)
            same(job.weights(), weights)
            if name == f"{layout}-{size()}":
                job.train(2)
                assert bits(job.bare.state_dict()) == end
            job.ckpt.close()
        job = Job(root / name, layout, 3)
        safeckpt.load_weights(job.model, root / name)
        same(job.weights(), weights)
        job = Job(root / name, layout, 3, nudge)
        with pytest.raises(
            MismatchError, match=r"out:\n  model\.block\.2\.weight: other values\nB"
        ):
            job.ckpt.restore()
        with pytest.raises(MismatchError, match=r"out:\n  block\.2\.weight: other values\nB"):
            safeckpt.load_weights(job.model, root / name)
        job.ckpt.restore(skip="model.block.2.weight")
        same(job.weights()["block.2.bias"], weights["block.2.bias"])
        job.ckpt.close()


def test_every_layout_checks_the_base_that_any_other_left_out(run, tmp_path):
    two = run(2, save_in, tmp_path, ["ddp", "fsdp"])
    four = run(4, save_in, tmp_path, ["columns", "fsdp+tp", "hsdp"])
    saved = [two[at % 2] | four[at] for at in range(4)]
    for name in saved[0]:
        with pytest.warns(safeckpt.CheckpointWarning, match="left out"):
            assert not safeckpt.open_checkpoint(tmp_path / name).load("model").keys() & FROZEN
    for ranks, layouts in {0: ["plain"], 2: ["ddp", "fsdp"], 3: ["columns"], 4: ["hsdp"]}.items():
        run(ranks, restore_into, tmp_path, layouts, saved)


def change_on_one_rank(root):
    def changed(layout):
        job = Job(root / layout, layout, 1)
        weight = job.bare.block[0].weight.data
        if rank() == 1:
            (weight.to_local() if isinstance(weight, DTensor) else weight).add_(1)
        return job

    job = changed("fsdp")
    job.ckpt.save()
    job.ckpt.close()
    again = Job(root / "fsdp", "fsdp", 2)
    again.ckpt.restore()
    same(again.weights(), job.weights())
    with pytest.raises(MismatchError, match=r"block\.0\.weight: rank 1 differs"):
        changed("ddp").ckpt.save()
    dist.barrier()


def test_a_change_on_one_rank_is_stored_by_all_or_refused_as_drift(run, tmp_path):
    run(2, change_on_one_rank, tmp_path)
