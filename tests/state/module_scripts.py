"""Training scripts for modules, tensors, containers, generators and users' own objects."""

import copy
import random
from collections import Counter, defaultdict, deque
from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

from tests.state.jobs import loss_of, mlp, train

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def plainly(build, job):
    model = build()
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    job.start(model=model, optimizer=optimizer)
    for _ in job.steps():
        train(model, optimizer)


def changed(change):
    def build():
        model = mlp()
        change(model[0])
        return model

    return build


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def with_odd_tensors():
    model = mlp()
    model[0].weight = nn.Parameter(torch.randn(4, 6).t())
    model.register_buffer("expanded", torch.randn(3, 1).expand(3, 5))
    model.register_buffer("conjugate", torch.randn(3, dtype=torch.complex128).conj())
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    model.register_buffer("adjacency", torch.randn(4, 4).relu().to_sparse())
    model.register_buffer("view", torch.randn(1000)[5:9])
    model.register_buffer("nothing", None)
    model.empty, model.void = nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0))
    model.scalar = nn.Parameter(torch.randn(()))
    return model


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.seen = {0: (0, torch.zeros(2)), "names": {"a"}}

    def forward(self, x):
        count, total = self.seen[0]
        self.seen[0] = count + 1, total + x.detach().mean(0)[:2]
        return super().forward(x) + total / (count + 1)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def fake_quantized():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    model[1].unused = quantization.MinMaxObserver()
    return model


MODELS = {
    "tied": tied,
    "shared_layer": lambda: nn.Sequential(layer := nn.Linear(4, 4), nn.Tanh(), layer),
    "odd_tensors": with_odd_tensors,
    "extra_state": Counting,
    "fake_quantized": fake_quantized,
    "weight_norm": changed(parametrizations.weight_norm),
    "spectral_norm": changed(parametrizations.spectral_norm),
    "orthogonal": changed(parametrizations.orthogonal),
    "hook_weight_norm": changed(nn.utils.weight_norm),
    "hook_spectral_norm": changed(nn.utils.spectral_norm),
    "pruned": changed(lambda layer: prune.random_unstructured(layer, "weight", 0.3)),
    "frozen_layer": changed(lambda layer: layer.requires_grad_(False)),
    "scripted": lambda: torch.jit.script(mlp()),
    "traced": lambda: torch.jit.trace(nn.Linear(4, 2), torch.ones(1, 4)),
    "fx": lambda: torch.fx.symbolic_trace(mlp()),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
    "float64": lambda: mlp().double(),
    "bfloat16": lambda: mlp().bfloat16(),
}
SCRIPTS |= {name: partial(plainly, build) for name, build in MODELS.items()}


@script
def lazy_layer_first_used_late(job):
    model = nn.ModuleList([mlp(), nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())])
    optimizer = optim.Adam(model.parameters())
    job.start(model=model, optimizer=optimizer)
    for step in job.steps():
        train(model[step >= 4], optimizer)


@script
def channels_last_under_a_fused_optimizer(job):
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    optimizer = optim.Adam(model.parameters(), fused=True)
    job.start(model=model, optimizer=optimizer)
    for step in job.steps():
        model(torch.randn(2, 3, 4, 4)).square().mean().backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizer, model.weight.stride()


@script
def recurrent_and_complex(job):
    model = nn.ModuleList([nn.LSTM(4, 3, 2, dropout=0.2), nn.Linear(3, 2, dtype=torch.complex64)])
    optimizer, carry = optim.Adam(model.parameters()), {"hidden": None}
    job.start(model=model, optimizer=optimizer, carry=carry)
    for _ in job.steps():
        optimizer.zero_grad()
        output, hidden = model[0](torch.randn(5, 2, 4), carry["hidden"])
        model[1](output.to(torch.complex64)).abs().mean().backward()
        optimizer.step()
        carry["hidden"] = tuple(each.detach() for each in hidden)


def rewrapped(wraps_first, job):
    model = bare = mlp()
    layers = list(bare)
    if job.resumed != wraps_first:
        bare[0] = torch.compile(bare[0], backend="eager")
        bare[3] = torch.compile(checkpoint_wrapper(bare[3]), backend="eager")
        model = nn.DataParallel(bare)
    optimizer = optim.Adam(model.parameters())
    job.start(model=model, optimizer=optimizer)
    for step in job.steps():
        if step == 2:
            layers[1].eval()
        with torch.compiler.set_stance("force_eager"):  # tracing would take seconds
            train(bare, optimizer)
    return layers, optimizer


SCRIPTS["wrapped_then_bare"] = partial(rewrapped, True)
SCRIPTS["bare_then_wrapped"] = partial(rewrapped, False)


@script
def weight_averaging(job):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    swa, scheduler = swa_utils.AveragedModel(model), swa_utils.SWALR(optimizer, 0.01, 4)
    ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    teacher = copy.deepcopy(model).requires_grad_(False).eval()
    shadow = {name: value.clone() for name, value in model.state_dict().items()}
    averages = {"swa": swa, "ema": ema, "teacher": teacher, "shadow": shadow}
    job.start(model=model, optimizer=optimizer, scheduler=scheduler, **averages)
    for _ in job.steps():
        train(model, optimizer, scheduler)
        swa.update_parameters(model)
        ema.update_parameters(model)
        teacher[0].weight.lerp_(model[0].weight.detach(), 0.1)
        shadow["0.weight"].lerp_(model[0].weight.detach(), 0.1)


@script
def best_weights_that_start_as_views_of_the_model(job):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    best = {"weights": model.state_dict()}
    ckpt = job.start(model=model, optimizer=optimizer, best=best)
    for step in job.steps():
        train(model, optimizer)
        if step == 1:
            best["weights"] = copy.deepcopy(model.state_dict())
            ckpt.extra["best"] = copy.deepcopy(model.state_dict())


@script
def generators(job):
    seed = random.randrange(1000)
    held = {
        "torch": torch.Generator().manual_seed(seed),
        "legacy": np.random.RandomState(seed),
        "python": random.Random(seed),
    }
    kinds = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
    modern = [np.random.Generator(getattr(np.random, kind)(seed)) for kind in kinds]
    ckpt = job.start(**held, modern=modern)
    for _ in job.steps():  # each of these leaves half a draw cached
        draws = [torch.randn(1, generator=held["torch"]), held["legacy"].normal()]
        draws += [held["python"].gauss(0, 1), random.gauss(0, 1), np.random.normal()]
        draws += [torch.randn(1), *(each.integers(9, dtype=np.uint32) for each in modern)]
        ckpt.extra.setdefault("draws", []).append(draws)


@script
def containers_that_others_hold_parts_of(job):
    recent, counts, table, total = deque(maxlen=3), Counter(), np.zeros(3), torch.zeros(2)
    seen, curves, history = set(), defaultdict(list), []
    stats = {"recent": recent, 1: {"counts": counts}, "pair": (table, total), "seen": seen}
    job.start(stats=stats, curves=curves, history=history)
    for step in job.steps():
        recent.append(random.random())
        counts[step % 3] += 1
        table += np.random.rand(3)
        total += torch.rand(2)
        seen.add(step)
        curves[step % 2].append(np.float32(step))
        history.append({"loss": torch.rand(()), "nan": float("nan")})


class Noisy:
    """Reading or setting its state draws from every global generator."""

    def __init__(self):
        self.total = 0.0

    def state_dict(self):
        loss_of(nn.Linear(4, 1))
        return {"total": self.total}

    def load_state_dict(self, state):
        loss_of(nn.Linear(4, 1))
        self.total = state["total"]


@script
def state_dicts_that_draw_random_numbers(job):
    noisy = Noisy()
    job.start(noisy=noisy)
    for _ in job.steps():
        noisy.total += torch.rand(()).item() + random.random()
