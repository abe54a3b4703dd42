"""What ``save_on_error`` and the resume check cost: ``python -m benchmarks.rescue``."""

import statistics
import tempfile
import time

import torch
from torch import nn

import safeckpt
from safeckpt.engine.resume_check import STEPS

ROUNDS = 30


def job(root, **options):
    """As many parameters and buffers as ResNet-50, in as many tensors."""
    widths = [64] * 10 + [128] * 10 + [256] * 17 + [336] * 16
    layers = (
        nn.Sequential(nn.Conv2d(width, width, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        for width in widths
    )
    model = nn.Sequential(*layers, nn.Linear(336, 1000))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    images = torch.zeros(1, 3, 224, 224).expand(100_000, -1, -1, -1)
    loader = safeckpt.DataLoader(images, batch_size=32, shuffle=True)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    return safeckpt.CheckpointManager(root, **objects, keep_last=1, **options), objects


def step_times(ckpt, objects, count):
    """Of ``step()``, in ms. An optimizer's step comes between, and empties the caches."""
    batches, times = iter(objects["loader"]), []
    for _ in range(count):
        next(batches)
        for weight in objects["model"].parameters():
            weight.grad = torch.full_like(weight, 1e-3)
        objects["optimizer"].step(), objects["optimizer"].zero_grad(), objects["scheduler"].step()
        started = time.perf_counter()
        ckpt.step()
        times.append(1000 * (time.perf_counter() - started))
    return times


def keeping(root):
    ckpt, objects = job(root, save_on_error=True)
    with ckpt:
        return statistics.median(step_times(ckpt, objects, 10 + 3 * ROUNDS)[10:])


def checking(root):
    """All that the check does for one save, with the note's writing."""
    ckpt, objects = job(root)
    step_times(ckpt, objects, 10)
    check, batch, times = ckpt._check, next(iter(objects["loader"])), []
    ckpt.save()
    for _ in range(ROUNDS):
        started = time.perf_counter()
        check.record(), check.saved()
        for _ in range(STEPS):
            objects["loader"]._tell(batch), check.step()
        check.wait()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        print(f"save_on_error: {keeping(one):.2f} ms a step")
        print(f"the resume check: {checking(other):.1f} ms a save")
