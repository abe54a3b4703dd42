"""Training scripts for optimizers, schedulers, scalers and gradients."""

from collections import deque
from functools import partial

import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils

from tests.state.jobs import loss_of, mlp, train

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def subclasses(base, *modules):
    found = {name: value for module in modules for name, value in vars(module).items()}
    return {
        name: kind
        for name, kind in found.items()
        if isinstance(kind, type) and issubclass(kind, base) and kind is not base
        if not name.startswith("_")
    }


def with_optimizer(kind, options, job):
    sparse = kind is optim.SparseAdam or options.pop("sparse", False)
    if sparse:
        model = nn.Embedding(20, 3, sparse=True)
    else:  # matrices alone, as Muon wants
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 2, bias=False))
    optimizer = kind(model.parameters(), **options)
    job.start(model=model, optimizer=optimizer)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.randint(20, (5,))).square().sum() if sparse else loss_of(model)
        loss.backward()
        return loss

    for _ in job.steps():
        optimizer.step(closure)


OPTIMIZERS = subclasses(optim.Optimizer, optim)
_NEEDS = {
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "AdamW": {"amsgrad": True},
    "LBFGS": {"lr": 0.05, "max_iter": 2, "history_size": 3},
}
for name, kind in OPTIMIZERS.items():
    variants = {name: {}}
    for flag in {"foreach", "fused"}.intersection(kind.__init__.__code__.co_varnames):
        variants[f"{name}-{flag}"] = {flag: True}
    if name in ("SGD", "Adagrad"):
        variants[f"{name}-sparse"] = {"sparse": True}
    for label, options in sorted(variants.items()):
        options = {**_NEEDS.get(name, {}), **options}
        SCRIPTS[label] = lambda job, k=kind, o=options: with_optimizer(k, dict(o), job)


class Decay:
    """An lr_lambda with state of its own."""

    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 0.9**self.calls


SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, [Decay(), lambda step: 1 / (1 + step)]),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: lr.StepLR(o, 2, 0.5),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 5, 5, 7], 0.5),
    "ConstantLR": lambda o: lr.ConstantLR(o, 0.3, 5),
    "LinearLR": lambda o: lr.LinearLR(o, 0.1, 1, 6),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 10, 2),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 10),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.001, [0.01, 0.02], 3, mode="exp_range", gamma=0.9),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, [0.01, 0.02], total_steps=12),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=1, cooldown=1, factor=0.5),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.002, 6),
    "ChainedScheduler": lambda o: lr.ChainedScheduler(
        [lr.ConstantLR(o, 0.5, 3), lr.ChainedScheduler([lr.ExponentialLR(o, 0.9)])]
    ),
    "SequentialLR": lambda o: lr.SequentialLR(
        o,
        [
            lr.LambdaLR(o, lambda step: step / 2),
            lr.MultiStepLR(o, [1]),
            lr.CosineAnnealingLR(o, 5),
        ],
        [2, 5],
    ),
}


def two_groups(model, rate=lambda value: value):
    groups = [{"params": model[0].parameters()}, {"params": model[1:].parameters()}]
    groups[1]["lr"] = rate(0.02)
    return optim.Adam(groups, lr=rate(0.01))


def with_scheduler(build, rate, job):
    model = mlp()
    optimizer = two_groups(model, rate)
    scheduler = build(optimizer)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in job.steps():
        train(model, optimizer)
        scheduler.step(*[abs(step - 1)] * isinstance(scheduler, lr.ReduceLROnPlateau))


class WarmupThen(lr.LRScheduler):
    """As people write them: its state dict holds a function and another scheduler."""

    def __init__(self, optimizer):
        self.after, self.ramp = lr.StepLR(optimizer, 2, 0.5), lambda step: (step + 1) / 3
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.ramp(self.last_epoch) for rate in self.base_lrs]

    def step(self):
        self.after.step() if self.last_epoch >= 2 else super().step()


for name, build in {**SCHEDULERS, "WarmupThen": WarmupThen}.items():
    SCRIPTS[name] = partial(with_scheduler, build, float)
for name in ("LambdaLR", "StepLR", "SequentialLR", "OneCycleLR", "ReduceLROnPlateau"):
    SCRIPTS[f"{name}-tensor-rate"] = partial(with_scheduler, SCHEDULERS[name], torch.tensor)


@script
def layers_declared_in_another_order(job):
    names = "ba" if job.resumed else "ab"
    model = nn.ModuleDict([(name, nn.Linear(4, 4)) for name in names])
    optimizer = optim.Adam(model.parameters())
    job.start(model=model, optimizer=optimizer)
    for _ in job.steps():
        train(nn.Sequential(model["a"], model["b"]), optimizer)
    return [(p, optimizer.state[p]) for name in "ab" for p in model[name].parameters()]


@script
def groups_declared_in_another_order(job):
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1:].parameters()}]
    turn = -1 if job.resumed else 1
    optimizer = optim.Adam(groups[::turn], lr=0.01)
    shapes = [partial(pow, exp=-1), partial(pow, exp=-2)]
    scheduler = lr.CyclicLR(optimizer, [0.01, 0.001][::turn], [0.1, 0.05][::turn], 3)
    slower = lr.MultiplicativeLR(optimizer, shapes[::turn])
    job.start(model=model, optimizer=optimizer, scheduler=scheduler, slower=slower)
    for _ in job.steps():
        train(model, optimizer, scheduler)
        slower.step()
    return model


class PreciseMomentum(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state |= {"moment": torch.zeros_like(parameter, dtype=torch.float32)}
                state |= {"mode": "heavy", "seen": torch.tensor(0), "norms": deque(maxlen=2)}
            state["seen"] += 1
            state["moment"].mul_(0.9).add_(parameter.grad)
            state["norms"].append(state["moment"].norm())
            parameter.sub_(state["moment"] / sum(state["norms"]), alpha=0.05)


@script
def bf16_parameters_with_fp32_moments(job):
    model = nn.Linear(4, 2).bfloat16()
    optimizer = PreciseMomentum(model.parameters())
    job.start(model=model, optimizer=optimizer)
    for _ in job.steps():
        train(model, optimizer)


@script
def parameters_without_gradients_and_outside_modules(job):
    model = nn.ModuleDict({"used": mlp(), "late": nn.Linear(4, 2), "never": nn.Linear(1, 1)})
    loose, named = nn.Parameter(torch.randn(())), torch.randn(2, requires_grad=True)
    optimizer = optim.AdamW([loose, *model.parameters(), named], lr=0.01)
    job.start(model=model, optimizer=optimizer, named=named)
    for step in job.steps():
        optimizer.zero_grad()
        loss = loss_of(model["late" if step > 4 else "used"]) * loose.exp() + named.square().sum()
        loss.backward()
        optimizer.step()
        if step == 2:
            loose.requires_grad = named.requires_grad = False
    return model, optimizer, loose, named


def unfreezing(build, job):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = optim.AdamW(list(model[1:].named_parameters()), lr=0.01)
    scheduler = build(optimizer)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in job.steps():
        if step == 2:
            unfreeze(model[0], optimizer, scheduler)
        train(model, optimizer, scheduler)


def unfreeze(layer, optimizer, scheduler):
    layer.requires_grad_(True)
    group = {"params": list(layer.named_parameters()), "lr": 0.003, "initial_lr": 0.003}
    optimizer.add_param_group(group)
    scheduler.base_lrs.append(0.003)
    if isinstance(scheduler, lr.LambdaLR):
        scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])


SCRIPTS["group_added_under_StepLR"] = partial(unfreezing, SCHEDULERS["StepLR"])
SCRIPTS["group_added_under_LambdaLR"] = partial(
    unfreezing, lambda optimizer: lr.LambdaLR(optimizer, lambda step: 0.9**step)
)


def scaled(fused, job):
    model = mlp()
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)
    job.start(model=model, optimizer=optimizer, scaler=scaler)
    for step in job.steps(10):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model) * (1e30 if step in (1, 2, 3) else 1)  # infinite gradients
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


SCRIPTS["scaler"], SCRIPTS["scaler-fused"] = partial(scaled, False), partial(scaled, True)


def accumulating(sparse, set_to_none, job):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 2))
    bias = nn.Parameter(torch.randn(2))
    optimizer = optim.SGD([*model.parameters(), bias], lr=0.1, momentum=0.9)
    job.start(model=model, optimizer=optimizer)
    for step in job.steps(9):
        (model(torch.randint(9, (6,))) + bias).square().mean().backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    return model, optimizer, bias


SCRIPTS["accumulation"] = partial(accumulating, False, True)
SCRIPTS["accumulation-sparse"] = partial(accumulating, True, True)
SCRIPTS["accumulation-zeroed-in-place"] = partial(accumulating, False, False)


@script
def experts_whose_gradients_are_zeroed_in_place(job):
    """An expert that sits a step out is still moved by its momentum and its weight decay."""
    model = nn.ModuleList([nn.Linear(4, 2) for _ in range(3)])
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    job.start(model=model, optimizer=optimizer)
    for step in job.steps():
        optimizer.zero_grad(set_to_none=False)
        loss_of(model[[0, 0, 1, 0, 2, 0, 0, 0][step]]).backward()
        optimizer.step()


@script
def gan(job):
    generator, critic = nn.Sequential(mlp(), nn.Linear(2, 4)), mlp()
    nn.utils.parametrizations.spectral_norm(critic[0])
    optimizers = [optim.Adam(net.parameters(), 0.01, (0.5, 0.9)) for net in (generator, critic)]
    schedulers = [lr.StepLR(optimizer, 3) for optimizer in optimizers]
    nets = {"generator": generator, "critic": critic}
    job.start(nets=nets, optimizers=optimizers, schedulers=schedulers, seen=torch.randn(3, 4))
    for _ in job.steps():
        fake = generator(torch.randn(8, 4))
        losses = {
            0: lambda fake=fake: -critic(fake).mean(),
            1: lambda fake=fake: (critic(fake.detach()) - critic(torch.rand(8, 4))).mean(),
        }
        for at in (1, 0):
            optimizers[at].zero_grad()
            losses[at]().backward()
            optimizers[at].step()
            schedulers[at].step()


class Lookahead(optim.Optimizer):
    """As it is usually written: it never calls the base class's constructor."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.slow = [p.detach().clone() for p in optimizer.param_groups[0]["params"]]

    def zero_grad(self):
        self.optimizer.zero_grad()

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        self.count += 1
        pairs = zip(self.slow, self.optimizer.param_groups[0]["params"], strict=True)
        for slow, fast in pairs if self.count % 2 == 0 else ():
            fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return {"fast": self.optimizer.state_dict(), "slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["fast"])
        self.slow, self.count = state["slow"], state["count"]


@script
def lookahead(job):
    model = mlp()
    optimizer = Lookahead(optim.Adam(model.parameters()))
    job.start(model=model, optimizer=optimizer)
    for _ in job.steps():
        train(model, optimizer)


class SharpnessAware(optim.Optimizer):
    """It shares its groups and its state with an optimizer inside it."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "rho": 0.05})
        self.base = optim.Adam(self.param_groups)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def step(self):
        self.base.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups, self.base.state = self.param_groups, self.state


@script
def optimizer_around_another(job):
    model = mlp()
    optimizer = SharpnessAware(model.parameters())
    scheduler = lr.ExponentialLR(optimizer, 0.8)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in job.steps():
        train(model, optimizer, scheduler)
