"""Run train_digits.py twice, undisturbed and badly treated, and compare the results bit for bit.

The exit status is 0 if they are the same.
"""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import safeckpt

SCRIPT = Path(__file__).with_name("train_digits.py")
# After which epoch the job is hit, with what, and whether its latest checkpoint is then damaged.
BLOWS = [
    (1, signal.SIGKILL, False),
    (3, signal.SIGKILL, True),
    (5, signal.SIGTERM, False),
    (7, signal.SIGKILL, False),
]


@contextlib.contextmanager
def training(root, seed):
    """Start the script in a session of its own, so that a signal can reach its workers too."""
    with subprocess.Popen(
        [sys.executable, str(SCRIPT), str(root), f"--seed={seed}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        start_new_session=True,
    ) as job:
        try:
            yield job
        finally:
            if job.poll() is None:  # a Ctrl-C does not reach that session
                os.killpg(job.pid, signal.SIGKILL)


def follow(job, blow=None, after_epoch=None):
    """Show the job's output until it ends. Deal the blow a little after the given epoch."""
    expected = {None: 0, signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 143}[blow]
    last_line = time.monotonic()
    for line in job.stdout:
        print(f"    | {line}", end="", flush=True)
        epoch = re.match(r"epoch (\d+)", line)
        if blow and epoch and int(epoch[1]) >= after_epoch:
            epoch_seconds = min(time.monotonic() - last_line, 0.5)
            time.sleep(random.uniform(0.4, 0.9) * epoch_seconds)
            os.killpg(job.pid, blow)
            blow = None
        last_line = time.monotonic()
    if job.wait() != expected:
        sys.exit(f"The training script ended with status {job.returncode}, not {expected}.")


def flip_a_bit(checkpoint):
    file = min(Path(checkpoint.path).glob("model*.safetensors"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    print(f"  Flipped one bit in {file.name} of step {checkpoint.step}.")


def count_different_bytes(first, second):
    def as_bytes(weights):
        return torch.cat([weights[key].flatten().view(torch.uint8) for key in sorted(weights)])

    differs = as_bytes(first) != as_bytes(second)
    return int(differs.sum()), len(differs)


def train_roughly(root):
    for seed, (after_epoch, blow, damage) in enumerate(BLOWS):
        with training(root, seed) as job:
            follow(job, blow, after_epoch)
        latest = safeckpt.open_checkpoint(root)
        if blow == signal.SIGKILL:
            print(f"  Killed with SIGKILL. The latest checkpoint is of step {latest.step}.")
        else:
            print(f"  Preempted with SIGTERM. It finished step {latest.step} and saved it.")
        if damage:
            flip_a_bit(latest)
    with training(root, seed=len(BLOWS)) as job:
        follow(job)


def main():
    with tempfile.TemporaryDirectory(prefix="safeckpt-demo-") as directory:
        calm, rough = Path(directory, "calm"), Path(directory, "rough")
        with training(calm, seed=0) as left_alone:
            print("Run 1 is stopped again and again. Each restart has another seed.", flush=True)
            train_roughly(rough)
            print("\nRun 2 was left alone meanwhile.")
            follow(left_alone)

        weights = [safeckpt.open_checkpoint(root).load("model") for root in (calm, rough)]
        different, total = count_different_bytes(*weights)
    if different:
        sys.exit(f"\nThe final weights differ in {different:,} of {total:,} bytes.")
    print(f"\nThe final weights are the same, bit for bit ({total:,} bytes).")


if __name__ == "__main__":
    main()
