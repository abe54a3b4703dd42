"""Eight ways to be stopped, and whether each way of saving ends with the same bits.

    python benchmarks/exactness.py

Each cell is three new processes: a run that is never stopped, one that saves and exits in the
second epoch, and one that starts from other seeds, resumes and finishes.
"""

import hashlib
import multiprocessing
import random
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import safeckpt

EPOCHS, SAMPLES, BATCH = 3, 64, 8


@dataclass(frozen=True)
class Scenario:
    name: str
    stop: int | None = 12  # batches; None for the end of the second epoch
    workers: int = 0
    resumed_workers: int | None = None
    augment: bool = False
    persistent: bool = False
    accumulate: int = 1
    iterable: bool = False


SCENARIOS = [
    Scenario("an epoch boundary", stop=None),
    Scenario("mid-epoch"),
    Scenario("mid-epoch with workers", workers=2),
    Scenario("random augmentation from python, numpy and torch", workers=2, augment=True),
    Scenario("the same with persistent workers", workers=2, augment=True, persistent=True),
    Scenario("the same with another worker count", workers=2, resumed_workers=1, augment=True),
    Scenario("in the middle of gradient accumulation", stop=11, accumulate=4),
    Scenario("an IterableDataset with a shuffle buffer", workers=2, iterable=True),
]


class Points(Dataset):
    def __init__(self, augment):
        self.points = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(0))
        self.augment = augment

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        x, y = self.points[index].split(4)
        if self.augment:
            x = x + 0.1 * (random.random() + np.random.rand() + torch.rand(4))
        return x, y


class Buffered(IterableDataset):
    def __init__(self):
        self.points = Points(augment=False)

    def __iter__(self):
        info, buffer = get_worker_info(), []
        for index in range(info.id, SAMPLES, info.num_workers):
            buffer.append(index)
            if len(buffer) == 12:
                yield self.points[buffer.pop(random.randrange(12))]
        yield from (self.points[index] for index in buffer)


class Training:
    def __init__(self, scenario, kind, stops, resumed):
        self.scenario, self.stops = scenario, stops
        self.model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.loader = kind(
            Buffered() if scenario.iterable else Points(scenario.augment),
            BATCH,
            shuffle=not scenario.iterable,
            num_workers=(resumed and scenario.resumed_workers) or scenario.workers,
            persistent_workers=scenario.persistent,
            multiprocessing_context="fork" if scenario.workers else None,
        )

    def learn(self, batch, step):
        """Whether to stop after this step, which counts from 1."""
        nn.functional.mse_loss(self.model(batch[0]), batch[1]).backward()
        if step % self.scenario.accumulate == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.stops and step == self.scenario.stop

    def stops_after(self, epoch):
        return self.stops and self.scenario.stop is None and epoch == 1


def with_safeckpt(run, root):
    objects = {"model": run.model, "optimizer": run.optimizer, "loader": run.loader}
    with safeckpt.CheckpointManager(root, **objects) as ckpt:
        ckpt.restore()
        for epoch in run.loader.epochs(EPOCHS):
            for batch in run.loader:
                stop = run.learn(batch, ckpt.global_step + 1)
                ckpt.step()
                if stop:
                    return ckpt.save()
            if run.stops_after(epoch):
                return ckpt.save()
    return None


def with_torch_save(run, root):
    """The tutorial's recipe: the model, the optimizer and the epoch."""
    path, first, step = root / "state.pt", 0, 0

    def save(epoch):
        states = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
        torch.save({**states, "epoch": epoch, "step": step}, path)

    if path.exists():
        state = torch.load(path)
        run.model.load_state_dict(state["model"])
        run.optimizer.load_state_dict(state["optimizer"])
        first, step = state["epoch"], state["step"]
    for epoch in range(first, EPOCHS):
        for batch in run.loader:
            step += 1
            if run.learn(batch, step):
                return save(epoch)
        if run.stops_after(epoch):
            return save(epoch + 1)
    return None


def with_torchdata(run, root, careful=False):
    """The same and the loader's state. With ``careful``, also random states and gradients."""
    path, first, step, state = root / "state.pt", 0, 0, None

    def save(epoch, inside):
        state = {name: getattr(run, name).state_dict() for name in ("model", "optimizer", "loader")}
        state["random"] = random.getstate(), np.random.get_state(), torch.get_rng_state()
        state["gradients"] = [parameter.grad for parameter in run.model.parameters()]
        torch.save({**state, "epoch": epoch, "inside": inside, "step": step}, path)

    def restore_the_rest():
        random.setstate(state["random"][0])
        np.random.set_state(state["random"][1])
        torch.set_rng_state(state["random"][2])
        for parameter, gradient in zip(run.model.parameters(), state["gradients"], strict=True):
            parameter.grad = gradient

    if path.exists():
        state = torch.load(path, weights_only=False)
        for name in "model", "optimizer", "loader":
            getattr(run, name).load_state_dict(state[name])
        first, step = state["epoch"], state["step"]
    for epoch in range(first, EPOCHS):
        resuming = careful and state is not None and epoch == first
        if resuming and not state["inside"]:
            restore_the_rest()
        batches = iter(run.loader)  # which draws from the global generator
        if resuming and state["inside"]:
            restore_the_rest()
        for batch in batches:
            step += 1
            if run.learn(batch, step):
                return save(epoch, inside=True)
        if run.stops_after(epoch):
            return save(epoch + 1, inside=False)
    return None


def with_torchdata_carefully(run, root):
    return with_torchdata(run, root, careful=True)


WAYS = {
    "safeckpt": (with_safeckpt, safeckpt.DataLoader),
    "`torch.save` recipe": (with_torch_save, DataLoader),
    "StatefulDataLoader": (with_torchdata, StatefulDataLoader),
    "the same, with random states and gradients saved": (
        with_torchdata_carefully,
        StatefulDataLoader,
    ),
}


def train(way, scenario, root, stops, resumed):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torchdata")
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(int(resumed))
    loop, kind = WAYS[way]
    run = Training(scenario, kind, stops, resumed)
    try:
        loop(run, root / "run")
    except Exception as error:
        if not resumed:
            raise
        print(f"{way}, {scenario.name}: {type(error).__name__}", file=sys.stderr)
        return
    weights = b"".join(value.numpy().tobytes() for value in run.model.state_dict().values())
    (root / "result").write_text(hashlib.sha256(weights).hexdigest())


def outcome(way, scenario):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "safeckpt.manager", "torch._dynamo"])

    def result(root, stops=False, resumed=False):
        (root / "run").mkdir(parents=True, exist_ok=True)
        (root / "result").write_text("")
        process = context.Process(target=train, args=(way, scenario, root, stops, resumed))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{way} could not run {scenario.name}")
        return (root / "result").read_text()

    with tempfile.TemporaryDirectory() as scratch:
        whole = result(Path(scratch, "whole"))
        result(Path(scratch, "stopped"), stops=True)
        resumed = result(Path(scratch, "stopped"), resumed=True)
    return "exact" if resumed == whole else "differs" if resumed else "fails"


def main(ways):
    print("| stopped at | " + " | ".join(ways) + " |\n" + "| --- " * (len(ways) + 1) + "|")
    rows = []
    for scenario in SCENARIOS:
        rows.append([outcome(way, scenario) for way in ways])
        print(f"| {scenario.name} | " + " | ".join(rows[-1]) + " |", flush=True)
    counts = [f"{column.count('exact')} of {len(rows)}" for column in zip(*rows, strict=True)]
    print("| exact in | " + " | ".join(counts) + " |")


if __name__ == "__main__":
    main(sys.argv[1:] or list(WAYS))
