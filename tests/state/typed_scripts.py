"""Training scripts whose state holds instances of classes: torchao's, and their own."""

import collections
import dataclasses
from functools import partial

import numpy as np
import torch
from torch import nn, optim

import safeckpt
from tests.format.samples import Box, Level, Progress, Span, Stage, Transition, Word
from tests.state.jobs import loss_of, mlp, train


def wide():
    """torchao quantizes only a moment of 4096 values or more."""
    return nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.2), nn.Linear(64, 128), nn.Linear(128, 2))


def flat(value):
    """A subclass as what it holds, to be compared bit for bit."""
    if hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        return [type(value).__name__, repr(context), *(getattr(value, name) for name in names)]
    if isinstance(value, dict):
        return {key: flat(item) for key, item in value.items()}
    return value


def eagerly(script):
    """torchao compiles its steps, which takes minutes and needs a compiler."""

    def run(*args):
        with torch.compiler.set_stance("force_eager"):
            return script(*args)

    return run


@eagerly
def low_bit_adam(name, dtype, job):
    import torchao.optim

    model = wide().to(dtype)
    optimizer = getattr(torchao.optim, name)(model.parameters(), lr=0.01)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in job.steps(5):
        train(model, optimizer, scheduler)
    assert type(optimizer.state[model[2].weight]["exp_avg"]).__name__.startswith("OptimState")
    return model, flat(optimizer.state_dict()["state"])


@eagerly
def int8_weights(are_trained, job):
    from torchao.optim import _AdamW
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = wide()
    if are_trained:  # with stochastic rounding
        torch.serialization.add_safe_globals([_trained_int8()])
    quantize_(
        model[2], int8_weight_only_quantized_training() if are_trained else Int8WeightOnlyConfig()
    )
    assert hasattr(model[2].weight, "__tensor_flatten__")
    optimizer = _AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    job.start(model=model, optimizer=optimizer)
    for _ in job.steps(5):
        train(model, optimizer)
    return flat(dict(model.state_dict())), flat(optimizer.state_dict()["state"])


def _trained_int8():
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

    return Int8QuantizedTrainingLinearWeight


class Projector:
    """As GaLore's: a plain object in the optimizer's state, whose basis is renewed now and then."""

    def __init__(self, rank, gap):
        self.rank, self.gap, self.basis = rank, gap, None

    def project(self, gradient, step):
        if step % self.gap == 0:
            self.basis = torch.linalg.svd(gradient, full_matrices=False).Vh[: self.rank]
        return gradient @ self.basis.T


class LowRank(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.ndim == 2):
                state = self.state[p]
                projector = state.setdefault("projector", Projector(2, 3))
                small = projector.project(p.grad, state.get("step", 0))
                state["step"] = state.get("step", 0) + 1
                state["moment"] = 0.9 * state.get("moment", 0) + small
                p -= group["lr"] * state["moment"] @ projector.basis


def galore(job):
    safeckpt.register_type(Projector)
    model = mlp()
    optimizer = LowRank(model.parameters())
    job.start(model=model, optimizer=optimizer)
    for _ in job.steps():
        train(model, optimizer)
    return model, [vars(state["projector"]) for state in optimizer.state.values()]


class Typed(optim.Optimizer):
    """Its state holds what torch's own ``load_state_dict`` fails on."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "word": Word.YES, "span": Span(0.9, Box(0.1))})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            keep, take = group["span"].low, group["span"].high.content
            for p in group["params"]:
                state = self.state[p]
                old = state.get("moments", Span(0, 0))
                assert state.setdefault("word", Word.YES) is group["word"] is Word.YES
                state["moments"] = Span(keep * old.low + take * p.grad, old.high + 1)
                state["norms"] = np.append(state.get("norms", []), p.grad.norm())
                p -= group["lr"] * state["moments"].low / state["norms"].mean().clip(1)


class Phased(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.stage, self.progress = Stage.WARM, Progress()
        super().__init__(optimizer)

    def get_lr(self):
        self.progress.step += 1
        self.stage = Stage.FULL if self.progress.step == 2 else self.stage
        return [
            rate / self.progress.step / (self.stage is Stage.WARM or 2) for rate in self.base_lrs
        ]


def typed_optimizer_and_scheduler(job):
    model = mlp()
    optimizer = Typed(model.parameters())
    scheduler = Phased(optimizer)
    job.start(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in job.steps():
        train(model, optimizer, scheduler)
    return model, scheduler


@dataclasses.dataclass
class Curriculum:
    level: Level = Level.LOW
    seen: int = 0


class Growing(torch.utils.data.IterableDataset):
    def __init__(self):
        self.state = Curriculum()

    def __iter__(self):
        while self.state.seen < 3:
            self.state.seen += 1
            yield torch.rand(()) * self.state.level + self.state.seen
        self.state = Curriculum(Level.HIGH)

    def state_dict(self):
        return {"state": dataclasses.replace(self.state)}

    def load_state_dict(self, state):
        self.state = dataclasses.replace(state["state"])


class Meter:
    def __init__(self):
        self.progress = Progress()

    def state_dict(self):
        return self.progress

    def load_state_dict(self, state):
        self.progress = state


def instances_that_change_above_the_inner_loop(job):
    """The script holds on to them, and a resume runs the top of the epoch a second time."""
    loader, meter = safeckpt.DataLoader(Growing(), batch_size=None), Meter()
    held = {"progress": Progress(), "box": Box(torch.zeros(1)), "span": Span(torch.zeros(1))}
    progress, box, total = held["progress"], held["box"], held["span"].low
    job.start(loader=loader, meter=meter, held=held)
    for _ in loader.epochs(3):
        progress.step += 1
        meter.progress.step += 1
        box.lid = (box.lid or 0) + 1
        for value in loader:
            progress.history.append(float(value) * progress.step * meter.progress.step)
            box.content += value * box.lid
            total += value
            job.step()
    return vars(progress), vars(meter.progress), box.content, box.lid, total


def replay_buffer(job):
    model = mlp()
    ckpt = job.start(model=model)
    buffer = ckpt.extra.setdefault("buffer", collections.deque(maxlen=6000))
    for _ in job.steps(5):
        states = list(np.random.rand(3001, 4))
        buffer.extend(map(Transition, states, np.random.randint(4, size=3000).tolist(), states[1:]))
        ckpt.extra["loss"] = loss_of(model).item() + buffer[np.random.randint(len(buffer))].after[0]
    ckpt.extra["buffer"] = [np.array(column) for column in zip(*buffer, strict=True)]


SCRIPTS = {
    each.__name__: each
    for each in (
        *(galore, typed_optimizer_and_scheduler, instances_that_change_above_the_inner_loop),
        replay_buffer,
    )
}
for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8"):
    for dtype in (torch.float32, torch.bfloat16):
        SCRIPTS[f"{name}-{dtype}"] = partial(low_bit_adam, name, dtype)
SCRIPTS["int8-frozen"] = partial(int8_weights, False)
SCRIPTS["int8-trained"] = partial(int8_weights, True)
