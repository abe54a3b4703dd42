"""Runs small training scripts undisturbed, saving, and resumed in a new process.

A script is a function of a ``Job``. ``python -m tests.state.jobs MODULE DIRECTORY`` resumes every
script in that module's ``SCRIPTS`` from each of its checkpoints, starting from other seeds.
"""

import hashlib
import importlib
import json
import random
import subprocess
import sys
import traceback
import warnings
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

import safeckpt
from safeckpt.errors import CheckpointWarning


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2))


def loss_of(model):
    """The loss of a batch that depends on each of the three global generators."""
    batch = torch.randn(8, 4) * (1 + random.random()) + np.random.normal()
    like = next(model.parameters())
    return (model(batch.to(like.device, like.dtype)).float() - 1).square().mean()


def train(model, optimizer, scheduler=None, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def bits(value):
    """Values and types as something to compare. It uses nothing of safeckpt's."""
    if nn.parameter.is_lazy(value):
        return "lazy"
    if hasattr(value, "to_local"):
        return bits(value.to_local())
    if isinstance(value, torch.Tensor):
        dense = value.int_repr() if value.is_quantized else value.detach().to_dense()
        data = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).flatten().view(torch.uint8)
        digest = hashlib.sha1(data.numpy()).hexdigest()
        return f"{value.device} {value.dtype} {value.layout} {tuple(value.shape)} {digest}"
    if isinstance(value, nn.Module):
        return {
            "state": bits(dict(value.state_dict())),
            "modes": [each.training for each in value.modules()],
            "trainable": [each.requires_grad for each in value.parameters()],
        }
    if isinstance(value, torch.optim.Optimizer) and "state" in vars(value):
        groups = [
            {**group, "params": [value.state.get(p, {}) for p in group["params"]]}
            for group in value.param_groups
        ]
        return bits(groups)
    if isinstance(value, safeckpt.DataLoader):
        return [value.epoch, value.position]
    if hasattr(value, "state_dict"):
        return bits(value.state_dict())
    if isinstance(value, dict):
        return {"type": type(value).__name__, **{repr(k): bits(v) for k, v in value.items()}}
    if isinstance(value, list | tuple | deque):
        return [type(value).__name__, getattr(value, "maxlen", None), *map(bits, value)]
    if isinstance(value, torch.Generator):
        return bits(value.get_state())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return bits(value.get_state(legacy=False))
    if isinstance(value, random.Random):
        return hashlib.sha1(repr(value.getstate()).encode()).hexdigest()
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {hashlib.sha1(value.tobytes()).hexdigest()}"
    return "code" if callable(value) else f"{type(value).__name__} {value!r}"


def random_state():
    return bits([torch.get_rng_state(), np.random.get_state(legacy=False), random._inst])


class Job:
    def __init__(self, root, *, saves=(), source=None):
        self._root, self._saves, self._source = root, saves, source
        self.resumed = source is not None

    def start(self, save_frozen=True, **objects):
        self._objects = objects
        self.ckpt = safeckpt.CheckpointManager(self._root, objects=objects, save_frozen=save_frozen)
        if self.resumed:
            self.ckpt.restore(self._source)
        return self.ckpt

    def step(self):
        self.ckpt.global_step += 1
        if self.ckpt.global_step in self._saves:
            self.ckpt.save()

    def steps(self, count=8):
        while self.ckpt.global_step < count:
            yield self.ckpt.global_step
            self.step()

    def run(self, script, seed):
        """What the script returns, or else all that it registered; or its traceback."""
        seed_all(seed)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", CheckpointWarning)
                result = script(self)
                self.ckpt.close()
                result = self._objects if result is None else result
                return bits([result, self.ckpt.extra, self.ckpt.global_step]) + random_state()
        except Exception:
            return traceback.format_exc()


class Outcomes:
    def __init__(self, module, directory, saves):
        self._directory, self._ends = directory, {}
        for name, script in module.SCRIPTS.items():
            self._ends[name] = (
                Job(directory / "unused").run(script, 0),
                Job(directory / name, saves=saves).run(script, 0),
            )
        command = [sys.executable, "-m", __name__, module.__name__, str(directory)]
        subprocess.run(command, check=True)
        self._resumed, self._saves = json.loads((directory / "ends.json").read_text()), saves

    def assert_exact(self, name):
        undisturbed, saving = self._ends[name]
        for end in (undisturbed, saving, *self._resumed[name].values()):
            assert not isinstance(end, str), end
        assert saving == undisturbed, "saving changed the run"
        assert list(self._resumed[name]) == list(map(str, self._saves))
        for step, end in self._resumed[name].items():
            assert end == undisturbed, f"the resume from step {step} ended otherwise"


def _resume_all(module, directory):
    ends = {}
    for name, script in importlib.import_module(module).SCRIPTS.items():
        ends[name] = {
            each.step: Job(directory / "unused", source=each).run(script, 100 + each.step)
            for each in safeckpt.checkpoints(directory / name)
        }
    (directory / "ends.json").write_text(json.dumps(ends))


if __name__ == "__main__":
    _resume_all(sys.argv[1], Path(sys.argv[2]))
