"""A job for torchrun: every rank steps until it is stopped, and says how far it got."""

import time

import torch
import torch.distributed as dist

import safeckpt
from tests.signals.launcher import PATIENCE, say

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    try:
        with safeckpt.CheckpointManager("run", model=torch.nn.Linear(2, 2)) as ckpt:
            say("ready")
            for _ in range(100 * PATIENCE):
                time.sleep(0.01)
                ckpt.step()
    except safeckpt.Preempted as stopped:
        say("stopped", [ckpt.global_step, stopped.code])
        raise
    finally:
        dist.destroy_process_group()
