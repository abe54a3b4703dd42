"""The programs that the tests send signals to. Each runs in a directory of its own."""

import atexit
import gc
import hashlib
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import safeckpt
from safeckpt.signals import workers
from tests.signals.launcher import PATIENCE, pause, say, until

ROOT = "../run"
EPOCHS, BATCHES = 3, 8


def warm_up():
    """Import once what every job needs."""
    torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
    assert safeckpt.CheckpointManager and safeckpt.DataLoader
    gc.freeze()  # or each job spends most of its time collecting torch at exit


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * BATCHES

    def __getitem__(self, index):
        return torch.randn(4) + index / 10 + random.random()


class Pids(torch.utils.data.Dataset):
    """Tells who read it. A worker sticks for good at one index."""

    def __init__(self, stick_at=None):
        self.stick_at = stick_at

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == self.stick_at and torch.utils.data.get_worker_info():
            say("stuck")
            time.sleep(10 * PATIENCE)
        return os.getpid()


class Gate:
    """Holds the first save up in its middle."""

    armed = False

    def state_dict(self):
        if self.armed:
            self.armed = False
            pause("saving")
        return {}

    def load_state_dict(self, state):
        pass


def manager(**options):
    return safeckpt.CheckpointManager(ROOT, model=nn.Linear(2, 2), **options)


def pid_loader(kind="safeckpt", *, stick_at=None, num_workers=2, **options):
    arguments = {"batch_size": None, "num_workers": num_workers, **options}
    if kind == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Pids(stick_at), **arguments)
    if kind == "torch":
        return torch.utils.data.DataLoader(Pids(stick_at), **arguments)
    return safeckpt.DataLoader(Pids(stick_at), fingerprint=False, **arguments)


def train(pause_at=None, gated=False, seed=0, loading=None, root=ROOT, **options):
    """Pauses inside step number ``pause_at``, and in the save after it if ``gated``."""
    torch.manual_seed(seed)
    random.seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loading = {"num_workers": 2, **(loading or {})}
    loader = safeckpt.DataLoader(Noisy(), batch_size=2, shuffle=True, **loading)
    gate = Gate()
    with safeckpt.CheckpointManager(
        root,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        loader=loader,
        objects={"gate": gate},
        **options,
    ) as ckpt:
        ckpt.restore()
        say("restored")
        for _ in loader.epochs(EPOCHS):
            for x in loader:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                if ckpt.global_step + 1 == pause_at:
                    pause("mid-step")
                    gate.armed = gated
                optimizer.step()
                say("step", ckpt.global_step + 1)
                ckpt.step()
            scheduler.step()
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    say("weights", hashlib.sha256(weights).hexdigest())


def read_through_signals(kind, early=False, knows_sender=True, signals="auto", **loading):
    """Reads a whole pass, as a validation does, with two pauses. ``early`` workers predate it."""
    workers.KNOWS_SENDER = knows_sender
    warnings.filterwarnings("ignore", module="torchdata")
    loader = pid_loader(kind, **loading)
    if early:
        batches = iter(loader)
        first = next(batches)
    with manager(signals=signals) as ckpt:
        batches = itertools.chain([first], batches) if early else iter(loader)
        pause("starting")
        pids = list(itertools.islice(batches, 4))
        pause("reading")
        pids += batches
        say("read", [len(pids), os.getpid() in pids, ckpt.preempted])
        ckpt.step()


def hold_workers(kind="safeckpt", block="inside", **loading):
    """Pauses with live workers, inside a block, after one, or with none, and then drops them."""
    if block == "after":
        with manager():
            pass
    ckpt = manager()
    if block == "inside":
        ckpt.__enter__()
    batches = iter(pid_loader(kind, **loading))
    pids = [next(batches) for _ in range(loading.get("num_workers", 2))]
    pause("holding", pids)
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1  # the wait before torch's terminate()
    del batches
    pause("dropped")


def _clean_up_on_sigterm(worker_id):
    def clean_up(number, frame):
        say("cleaned up", worker_id)
        os._exit(0)

    signal.signal(signal.SIGTERM, clean_up)


def exit_with_workers_that_clean_up():
    global batches  # alive until multiprocessing terminates its children at exit
    batches = iter(pid_loader(worker_init_fn=_clean_up_on_sigterm))
    next(batches), next(batches)


def _terminate_a_subprocess(_=None):
    with subprocess.Popen(["sleep", str(PATIENCE // 4)]) as child:
        child.terminate()
    return child.returncode


def _idle():
    Path(f"idle-{os.getpid()}").touch()
    time.sleep(PATIENCE // 4)


def terminate_own_children(method):
    with manager():
        loader = pid_loader(
            num_workers=1, multiprocessing_context=method, collate_fn=_terminate_a_subprocess
        )
        say("status", next(iter(loader)))
        say("status", _terminate_a_subprocess())
        for at_once in (True, False) if method == "fork" else (False,):
            child = multiprocessing.get_context(method).Process(target=_idle)
            child.start()
            if not at_once:
                until(Path(f"idle-{child.pid}").exists, "the child to run")
            child.terminate()
            child.join()
            say("status", child.exitcode)
        say("mask", list(signal.pthread_sigmask(signal.SIG_BLOCK, ())))


def with_own_handler(status):
    def handler(number, frame):
        say("handler saw", [one.step for one in safeckpt.checkpoints(ROOT)])
        if status:
            sys.exit(status)

    signal.signal(signal.SIGTERM, handler)
    try:
        with manager() as ckpt:
            pause("mid-step")
            ckpt.step()
    finally:
        say("put back", signal.getsignal(signal.SIGTERM) is handler)


def after_the_last_step(then, **options):
    with manager(**options) as ckpt:
        ckpt.step()
        pause("validating")
        if then == "fail":
            raise ZeroDivisionError
        if then != "nothing":
            getattr(ckpt, then)(metrics={"loss": 0.5})
            say("went on")
    say("left the block")


def slow_to_exit():
    batches = iter(pid_loader())
    atexit.register(lambda: (pause("exiting"), say("readers", len(set(batches)))))
    with manager() as ckpt:
        try:
            pause("mid-step")
            ckpt.step()
        finally:
            pause("unwinding")


def nested():
    outer = safeckpt.CheckpointManager("../outer", model=nn.Linear(2, 2))
    with outer:
        with manager() as inner:
            inner.step()
        pause("between")
        outer.step()


def outside_the_block():
    with manager() as ckpt:
        ckpt.step()
    pause("outside")
