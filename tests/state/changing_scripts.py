"""Training scripts whose modules grow in training, or write state dicts of their own."""

import random
from collections import deque
from functools import partial

import torch
from ema_pytorch import EMA
from torch import nn, optim

from tests.state.jobs import mlp, train

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


class Remembering(nn.Linear):
    """From its third batch on it changes ``memory``, which then bears on its output."""

    def __init__(self, build, change):
        super().__init__(4, 2)
        self.register_buffer("calls", torch.tensor(0))
        self.change = change
        build(self)

    def forward(self, x):
        self.calls += 1
        if self.calls > 2:
            self.change(self, x.detach())
        memory = getattr(self, "memory", None)
        return super().forward(x) + (0 if memory is None else memory.to_dense().float().sum() / 99)


def buffer(start):
    return lambda module: module.register_buffer("memory", start() if start else None)


def append(module, x):
    old = getattr(module, "memory", None)
    module.register_buffer("memory", x if old is None or not old.numel() else torch.cat([old, x]))


def assign(new):
    return lambda module, x: setattr(module, "memory", new(module, x))


def tied_buffers(module):
    module.register_buffer("other", torch.zeros(4))
    module.register_buffer("memory", module.other)


def first_batch(module, x):
    if module.memory is None:
        module.memory = nn.Parameter(x.mean(0), requires_grad=False)


def one_more_row(module, x):
    module.memory.data = torch.cat([module.memory.data, x[:1]])


def frozen(module):
    module.memory = nn.Parameter(torch.empty(0, 4), requires_grad=False)


GROWTH = {
    "a_none_buffer": (buffer(None), append),
    "an_empty_buffer": (buffer(lambda: torch.zeros(0)), append),
    "a_growing_buffer": (buffer(lambda: torch.zeros(1, 4)), append),
    "a_buffer_registered_late": (lambda module: None, append),
    "a_buffer_of_a_new_dtype": (
        buffer(lambda: torch.tensor(0)),
        assign(lambda m, x: m.memory + x.sum()),
    ),
    "a_buffer_that_becomes_none": (buffer(lambda: torch.ones(2)), assign(lambda m, x: None)),
    "a_buffer_that_becomes_sparse": (
        buffer(lambda: torch.ones(8, 4)),
        assign(lambda m, x: x.relu().to_sparse()),
    ),
    "an_expanded_buffer": (
        buffer(lambda: torch.ones(1).expand(4)),
        assign(lambda m, x: m.memory + x[0]),
    ),
    "buffers_that_come_untied": (tied_buffers, assign(lambda m, x: m.memory + x[0])),
    "a_none_parameter": (lambda module: module.register_parameter("memory", None), first_batch),
    "a_none_attribute": (lambda module: setattr(module, "memory", None), first_batch),
    "a_growing_parameter": (frozen, one_more_row),
}


def plainly(build, job):
    model = build()
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    job.start(model=model, optimizer=optimizer)
    for _ in job.steps():
        train(model, optimizer)
    return dict(model.named_parameters()), dict(sorted(model.named_buffers())), optimizer


SCRIPTS |= {name: partial(plainly, partial(Remembering, *GROWTH[name])) for name in GROWTH}


@script
def a_parameter_that_is_made_late_and_then_trained(job):
    model = Remembering(*GROWTH["a_none_parameter"])
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    job.start(model=model, optimizer=optimizer)
    for step in job.steps():
        train(model, optimizer)
        if step == 2:
            optimizer.add_param_group({"params": model.memory.requires_grad_()})


@script
def trained_parameters_that_grow_and_are_cast(job):
    model = nn.Linear(4, 2)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    job.start(model=model, optimizer=optimizer)
    for step in job.steps():
        if step == 2:
            for parameter in model.double().parameters():
                parameter.grad, parameter.data = None, torch.cat([parameter.data] * 2)
            optimizer.state.clear()
        train(model, optimizer)


def lazy_ema(build, include, job):
    model = build()
    optimizer = optim.Adam(model.parameters(), lr=0.05)
    options = {"update_after_step": 0, "update_every": 1, "include_online_model": include}
    ema = EMA(model, lazy_init_ema=True, **options)
    job.start(ema=ema, model=model, optimizer=optimizer)
    for step in job.steps():
        train(model, optimizer)
        if step >= 2:
            ema.update()
    return ema, model, optimizer, sorted(ema.parameter_names | ema.buffer_names)


SCRIPTS["lazy_ema"] = partial(lazy_ema, mlp, True)
SCRIPTS["lazy_ema_of_lazy_layers"] = partial(
    lazy_ema, lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), True
)
SCRIPTS["lazy_ema_of_a_late_buffer"] = partial(
    lazy_ema, lambda: Remembering(buffer(None), assign(lambda m, x: x)), False
)


class Adapted(nn.Module):
    """The same frozen base in every run, with batch statistics that move, and an adapter."""

    def __init__(self, give):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(5)
            self.base = mlp().requires_grad_(False)
            self.weight = nn.Parameter(torch.randn(2, 2), requires_grad=False)
        self.adapter, self.gate = nn.Linear(2, 2), nn.Parameter(torch.randn(()))
        self.state_dict = partial(give, self)

    def forward(self, x):
        return self.adapter(self.base(x) @ self.weight) * self.gate


def trainable(module):
    return {k: p.detach() for k, p in module.named_parameters() if p.requires_grad}


GIVING = {
    "its_trainable_parameters": trainable,
    "them_renamed": lambda m: {f"lora.{k}": v for k, v in trainable(m).items()},
    "renamed_copies": lambda m: {f"lora.{k}": v.clone() for k, v in trainable(m).items()},
    "rounded_copies": lambda m: {k: v.half() for k, v in trainable(m).items()},
    "a_rounded_base": lambda m: trainable(m) | {"weight": m.weight.half()},
    "a_merged_weight": lambda m: trainable(m) | {"weight": m.weight + m.gate.detach()},
    "another_tensor": lambda m: trainable(m) | {"adapter.weight": m.weight.detach()},
    "a_flat_copy": lambda m: {k: v.flatten().clone() for k, v in trainable(m).items()},
    "keys_that_name_its_base": lambda m: m.adapter.state_dict(),
    "a_nested_dict": lambda m: {"adapter": m.adapter.state_dict(), "rank": 2},
    "a_derived_key": lambda m: trainable(m) | {"merged": m.weight @ m.adapter.weight.detach()},
}
SCRIPTS |= {f"giving_{k}": partial(plainly, partial(Adapted, give)) for k, give in GIVING.items()}


@script
def giving_what_is_trainable_at_the_time(job):
    model = Adapted(trainable)
    optimizer = optim.Adam(model.parameters(), lr=0.05)
    job.start(model=model, optimizer=optimizer)
    for step in job.steps():
        if step == 2:
            model.base[3].requires_grad_()
            model.adapter.requires_grad_(False)
        train(model, optimizer)
    return dict(model.named_parameters()), optimizer


class Totalling(nn.Linear):
    """It writes a tensor of its own into the state dict, and does not read it."""

    def __init__(self):
        super().__init__(4, 2)
        self.total = torch.zeros(())

    def forward(self, x):
        self.total = self.total + x.mean()
        return super().forward(x) + self.total

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "total"] = self.total


SCRIPTS["a_key_that_is_not_read"] = partial(plainly, lambda: nn.Sequential(Totalling()))


@script
def a_deque(job):
    class Window(deque):
        pass

    replay, window = deque(maxlen=3), Window()
    job.start(replay=replay, window=window)
    for step in job.steps():
        replay.append((torch.rand(2), step))
        window.append(random.choice(replay)[0].sum())


@script
def a_frozen_base_and_an_average_of_it(job):
    model, average = (nn.Sequential(Adapted(trainable).base, nn.Linear(2, 2)) for _ in "ab")
    average.requires_grad_(False)[1].load_state_dict(
        {"weight": torch.eye(2), "bias": torch.ones(2)}
    )
    optimizer = optim.Adam(model.parameters(), lr=0.05)
    job.start(save_frozen=False, model=model, optimizer=optimizer, average=average)
    for step in job.steps():
        if step == 3:
            model[0][3].requires_grad_()
        if step == 5:
            model[0][3].requires_grad_(False)
        train(model, optimizer)
        if step >= 2:
            average[1].weight.data.lerp_(model[1].weight.data, 0.1)
