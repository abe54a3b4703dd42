"""A small training run, and ways to damage what it saved."""

import json
import math
from pathlib import Path

import torch
import xxhash
from torch import nn

import safeckpt
from safeckpt.format.manifest import FORMAT_VERSION

LOSSES = {2: 0.9, 4: 0.25, 6: math.nan, 8: 0.5}


def build():
    """A model whose first layer is frozen, its optimizer and its scheduler."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model[0].requires_grad_(False)
    groups = [{"params": model[2].parameters()}, {"params": model[1].parameters(), "lr": 0.02}]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])


def train(root, steps=8, **options):
    model, optimizer, scheduler = build()
    data = torch.utils.data.TensorDataset(torch.randn(20, 4))
    loader = safeckpt.DataLoader(data, batch_size=4, shuffle=True)
    with safeckpt.CheckpointManager(
        root,
        model=nn.DataParallel(model),
        optimizer=optimizer,
        scheduler=scheduler,
        loader=loader,
        config={"lr": 0.01, "data": {"name": "noise"}},
        monitor="loss",
        mode="min",
        **options,
    ) as ckpt:
        ckpt.restore()
        for _ in loader.epochs(100):
            for (x,) in loader:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                scheduler.step()
                ckpt.extra["seen"] = ckpt.extra.get("seen", 0) + len(x)
                ckpt.step()
                if ckpt.global_step in LOSSES:
                    ckpt.save(metrics={"loss": LOSSES[ckpt.global_step]})
                if ckpt.global_step == steps:
                    return model, optimizer
    raise AssertionError("the run ended early")


def save_objects(root, **objects):
    with safeckpt.CheckpointManager(root, objects=objects) as ckpt:
        return Path(ckpt.save(1).path)


def at(root, step):
    (found,) = Path(root).glob(f"step-{step:09d}-*")
    return found


def steps_in(root):
    return sorted(int(path.name.split("-")[1]) for path in Path(root).glob("step-*"))


def flip(file, offset=-1):
    data = bytearray(Path(file).read_bytes())
    data[offset] ^= 1
    Path(file).write_bytes(data)


def damage_weights(checkpoint):
    """Changes the last byte of the model's last tensor, which is ``2.bias``."""
    (file,) = checkpoint.glob("model-*.safetensors")
    flip(file)
    return file


def damage_manifest(checkpoint):
    flip(checkpoint / "manifest.json", 80)


def from_the_future(checkpoint):
    """Gives a checkpoint the next format version, with a sound checksum."""
    manifest = checkpoint / "manifest.json"
    _, summary, body = manifest.read_bytes().split(b"\n", 2)
    fields = json.loads(summary.removeprefix(b'"summary":').removesuffix(b","))
    head = json.dumps({**fields, "format_version": FORMAT_VERSION + 1}).encode()
    digest = xxhash.xxh3_128_hexdigest(head).encode()
    manifest.write_bytes(b'{"safeckpt":"%s",\n"summary":%s,\n%s' % (digest, head, body))


def contents_of(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
