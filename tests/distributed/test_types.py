"""Instances and tensor subclasses under FSDP2."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safeckpt
from tests.distributed.training import bits, rank, seed_all, size
from tests.format.samples import Progress, Span
from tests.state.typed_scripts import eagerly, flat


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            kept = self.state[p].setdefault("kept", Progress(0, [Span(torch.zeros_like(p))]))
            p -= 0.01 * kept.history[0].low.mul_(0.9).add_(p.grad)


def build(kind, seed):
    seed_all(seed)
    # On two ranks, torchao quantizes the moments of only one shard of the second layer.
    model = nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64), nn.Linear(64, 129))
    if kind == "int8":
        from torchao.prototype import quantized_training as int8
        from torchao.quantization import quantize_

        safeckpt.register_type(int8.Int8QuantizedTrainingLinearWeight)
        quantize_(model[:2], int8.int8_weight_only_quantized_training())
    fully_shard(model, mesh=init_device_mesh("cpu", (size(),)))
    if kind == "instances":
        return model, Momentum(model.parameters())
    import torchao.optim

    return model, getattr(torchao.optim, "_AdamW" if kind == "int8" else kind)(model.parameters())


def local(value):
    value = value.history[0].low if isinstance(value, Progress) else value
    value = value.to_local().detach() if hasattr(value, "to_local") else value
    return flat(value)


@eagerly
def train(root, kind, seed, stop):
    model, optimizer = build(kind, seed)
    with safeckpt.CheckpointManager(
        root, model=model, optimizer=optimizer, background=True
    ) as ckpt:
        average = Progress(0, [torch.zeros_like(model[2].bias.detach())])
        ckpt.extra["average"] = average
        seed_all(10 * seed + rank())
        ckpt.restore()
        while ckpt.global_step < stop:
            model(torch.randn(4, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            average.history[0] += model[2].bias.detach()
            ckpt.step()
    moments = [each for state in optimizer.state.values() for each in state.values()]
    return bits([local(each) for each in (*model.parameters(), *moments, *average.history)])


KINDS = ("instances", "AdamW8bit", "AdamW4bit", "AdamWFp8", "int8")


def begin(root):
    for kind in KINDS:
        train(root / kind, kind, 0, 2)
    return [train(root / f"whole-{kind}", kind, 0, 4) for kind in KINDS]


def resume(root):
    return [train(root / kind, kind, 1, 4) for kind in KINDS]


def resize(root):
    train(root / "instances", "instances", 1, 5)
    model, optimizer = build("AdamW8bit", 1)
    ckpt = safeckpt.CheckpointManager(root / "AdamW8bit", model=model, optimizer=optimizer)
    with pytest.raises(safeckpt.MismatchError, match="as many ranks"):
        ckpt.restore()
    assert ckpt.restore(skip=["optimizer"]).step == 4
    ckpt.close()
    train(root / "alone", "AdamW8bit", 0, 1)  # one rank's shard is the whole, which anyone can read
    state = safeckpt.open_checkpoint(root / "alone").load("optimizer")["state"]
    assert state["model.0.weight"]["exp_avg"].codes.shape == (256, 64)
    assert train(root / "alone", "AdamW8bit", 1, 2) == train(root / "straight", "AdamW8bit", 0, 2)


def test_a_resume_is_exact_and_only_subclasses_need_the_same_ranks(run, tmp_path):
    from safeckpt.cli import main

    assert run(2, begin, tmp_path) == run(2, resume, tmp_path)
    run(1, resize, tmp_path)
    assert (
        safeckpt.open_checkpoint(tmp_path / "AdamW8bit").load("model")["0.weight"].shape[0] == 256
    )
    with pytest.raises(safeckpt.MismatchError, match="cannot be joined"):
        safeckpt.open_checkpoint(tmp_path / "int8").load("model")
    assert main(["verify", str(tmp_path / "int8")]) == main(["show", str(tmp_path / "int8")]) == 0
    assert main(["export", str(tmp_path / "int8"), str(tmp_path / "a.safetensors")]) == 2
