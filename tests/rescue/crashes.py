"""A training loop that raises where it is told to."""

import contextlib

import torch
from torch import nn

import safeckpt
from tests.state.jobs import bits

POINTS = ("loading", "forward", "backward", "optimizer", "scheduler", "validation", "swapped")


class Crash(RuntimeError):
    pass


class Samples(torch.utils.data.Dataset):
    def __init__(self, trip):
        self._trip = trip

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self._trip("loading")
        return torch.arange(4.0).add(index).sin() + torch.rand(4)


def train(root, crash=None, *, every=1, scale=False, device="cpu", zeroing="after", **options):
    """``crash`` is a point and a step. Returns the step that it began at, and the final bits."""
    torch.manual_seed(0)
    ckpt = None

    def trip(point):
        if ckpt and crash == (point, ckpt.global_step):
            raise Crash(point)

    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model.to(device)
    ema = [each.detach().clone() for each in model.parameters()]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(device, enabled=scale, growth_interval=2)
    loader = safeckpt.DataLoader(Samples(trip), batch_size=4, shuffle=True)
    model[3].register_forward_pre_hook(lambda m, _: trip("forward" if m.training else "validation"))
    model[0].weight.register_hook(lambda _: trip("backward"))
    optimizer.register_step_post_hook(lambda *_: trip("optimizer"))
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    with safeckpt.CheckpointManager(
        root, **objects, loader=loader, objects={"ema": ema}, save_on_error=True, **options
    ) as manager:
        manager.restore()
        ckpt, first = manager, manager.global_step
        for _ in loader.epochs(2):
            for x in loader:
                if zeroing == "before" and not ckpt.global_step % every:
                    optimizer.zero_grad()
                ckpt.extra.setdefault("seen", []).append(float(x.sum()))
                scaler.scale(model(x.to(device)).square().mean()).backward()
                if not (ckpt.global_step + 1) % every:
                    scaler.step(optimizer), scaler.update(), scheduler.step()
                    trip("scheduler")
                    if zeroing != "before":
                        optimizer.zero_grad(set_to_none=zeroing != "in place")
                    for mean, weight in zip(ema, model.parameters(), strict=True):
                        mean.lerp_(weight.detach(), 0.5)
                ckpt.step()
                with torch.no_grad():
                    model.eval()(torch.ones(2, 4, device=device))
                    with swapped(model, ema):
                        trip("swapped")
                model.train()
    state = [model.state_dict(), optimizer.state_dict()["state"], scaler.state_dict(), ema]
    return first, bits([*state, ckpt.extra, torch.get_rng_state()])


@contextlib.contextmanager
def swapped(model, values):
    own = [each.detach().clone() for each in model.parameters()]
    for weight, value in zip(model.parameters(), values, strict=True):
        weight.data.copy_(value)
    yield
    for weight, value in zip(model.parameters(), own, strict=True):
        weight.data.copy_(value)


def check(root, point, at, **options):
    whole = train(root / "whole", **options)[1]
    try:
        train(root / "run", (point, at), **options)
        raise AssertionError("it has not crashed")
    except Crash as crash:
        assert crash.__context__ is None
    first, resumed = train(root / "run", **options)
    assert resumed == whole
    are_intact = point not in ("optimizer", "scheduler", "swapped")
    assert first == (at - at % options["every"] if are_intact else 0)
