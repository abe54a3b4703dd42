"""Kills a training job at random moments, and wipes its root each time. The jobs are forks."""

import json
import logging
import os
import random
import shutil
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch

import safeckpt
from tests.compatibility.first_program import Samples


def train(root, mirror, steps=None, started=int):
    torch.manual_seed(0), random.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.double().parameters())
    loader = safeckpt.DataLoader(Samples(), batch_size=3, shuffle=True)
    options = {"mirror": mirror, "save_every": 1} if mirror else {}
    with safeckpt.CheckpointManager(
        root, model=model, optimizer=optimizer, loader=loader, keep_last=1, **options
    ) as ckpt:
        ckpt.restore()
        started(ckpt.global_step)
        for _ in loader.epochs(10**9):
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                ckpt.step()
                if ckpt.global_step == steps:
                    return [tensor.tolist() for tensor in model.parameters()]
    return None


def victim(home, pipe):
    class Telling(logging.Handler):
        def emit(self, record):
            if record.msg.startswith("Mirrored"):
                os.write(pipe, b"%d\n" % int(record.args[0].rpartition("step-")[2][:9]))

    logging.getLogger("safeckpt").addHandler(Telling())
    logging.getLogger("safeckpt").setLevel(logging.INFO)
    train(home / "near", home / "far", started=lambda step: os.write(pipe, b"%d\n" % step))


def main(home):
    warnings.simplefilter("error", safeckpt.CheckpointWarning)
    train(home / "near", home / "far", 1)
    chance, starts, mirrored = random.Random(0), [], 1
    for _ in range(50):
        shutil.rmtree(home / "near", ignore_errors=True)
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                victim(home, writing)
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(writing)
        with open(reading) as pipe:
            starts.append(int(pipe.readline()))
            assert starts[-1] >= mirrored
            # Most die in their stride, and some before they have mirrored anything.
            lines = [pipe.readline()] if chance.random() < 0.75 else []
            time.sleep(chance.uniform(0, 0.06))
            os.kill(pid, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
            mirrored = max([mirrored, *map(int, [*lines, *pipe])])
    shutil.rmtree(home / "near", ignore_errors=True)
    end = safeckpt.open_checkpoint(home / "far").step + 5
    killed, unbroken = train(home / "near", home / "far", end), train(home / "whole", None, end)
    print(json.dumps({"starts": starts, "killed": killed, "unbroken": unbroken}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
