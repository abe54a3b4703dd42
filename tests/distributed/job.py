"""What torchrun runs. A launch is slow, so each does much, and leaves its results in files."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import safeckpt
from safeckpt.storage.local import LocalStore
from tests.distributed.launcher import until
from tests.distributed.training import (
    DDP,
    Run,
    bits,
    make_loader,
    rank,
    seed_all,
    size,
    train,
    whole,
)

STOP, STEPS = 3, 6


def train_gan(root, *, seed=0, stop=None, steps=STEPS):
    seed_all(seed)
    maker = DDP(nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 13)))
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(13, 11))
    critic = DDP(nn.Sequential(first, nn.LeakyReLU(), nn.Dropout(0.2), nn.Linear(11, 1)))
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.01) for each in (maker, critic)]
    loader, objects = make_loader(24 // size()), {"nets": [maker, critic], "steppers": optimizers}
    seed_all(100 * seed + rank())
    with safeckpt.CheckpointManager(root, loader=loader, objects=objects) as ckpt:
        ckpt.restore()
        start = ckpt.global_step
        for real, _, _ in (batch for _ in loader.epochs(9) for batch in loader):
            fake = maker(torch.randn(len(real), 5))
            optimizers[1].zero_grad()
            scores = critic(torch.cat([-real, fake.detach()]))
            nn.functional.softplus(scores).mean().backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            nn.functional.softplus(-critic(fake)).mean().backward()
            optimizers[0].step()
            ckpt.step()
            if ckpt.global_step in (stop, steps):
                break
    return start, bits([each.state_dict() for each in (maker, critic, *optimizers)])


def go(kind, root, **options):
    if kind == "gan":
        return train_gan(root, **options)
    return train(root, kind, steps=STEPS, **options)


def note(name, value):
    torch.save(value, f"{name}-{size()}-{rank()}.pt")


def begin():
    for kind in ("ddp", "gan", "fsdp"):
        note(f"whole-{kind}", go(kind, f"whole-{kind}-{size()}"))
        go(kind, f"{kind}-{size()}", stop=STOP)
    job = Run("fsdp").train(2)
    job.manager(f"shards-{size()}").save()
    note("shards", whole(job.state()))


def resume():
    for kind in ("ddp", "gan", "fsdp"):
        note(f"resumed-{kind}", go(kind, f"{kind}-{size()}", seed=1))


def reshard(saved_size):
    job = Run("fsdp", 1)
    job.manager(f"shards-{saved_size}").restore()
    note(f"from-{saved_size}", whole(job.state()))
    job.train(1)


def four():
    """Rank 2 is killed in the middle of a save, and torchrun restarts the job."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        note("left", [each.step for each in safeckpt.checkpoints("killed")])
        note("restarted", go("fsdp", "killed", seed=1, manager={"save_every": 2}))
        resume()
        return
    begin()
    write = LocalStore.write

    def write_or_die(store, path, *rest):
        write(store, path, *rest)
        if rank() == 2 and "step-000000004" in path:
            os.kill(os.getpid(), signal.SIGKILL)

    LocalStore.write = write_or_die
    go("fsdp", "killed", manager={"save_every": 2})


def two():
    """It ends when the launcher gets SIGTERM, in the middle of the third step."""
    begin()
    reshard(4)
    step = safeckpt.CheckpointManager.step

    def step_once_signalled(ckpt):
        if ckpt.global_step == 2:
            Path(f"waiting-{rank()}").touch()
            until(lambda: ckpt.preempted, "the signal")
        step(ckpt)

    safeckpt.CheckpointManager.step = step_once_signalled
    try:
        go("fsdp", "preempted")
    except safeckpt.Preempted as stopped:
        note("status", stopped.code)
        raise


def two_again():
    resume()
    note("continued", go("fsdp", "preempted", seed=1))


def three():
    reshard(2)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
