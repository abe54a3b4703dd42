"""Models on a GPU, and streams that are kept busy."""

import contextlib

import pytest
import torch
from torch import nn

from tests.gpus.pretend import build


def layers(count=8, width=64):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def size_of(*modules):
    return sum(each.nbytes for module in modules for each in module.state_dict().values())


@contextlib.contextmanager
def busy_stream(device=None):
    """Work in this block is queued on a new stream, behind a kernel that takes long."""
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(200_000_000)
        yield


@contextlib.contextmanager
def slow_copies():
    """On pretend GPUs, a save's late copies end only when a stream waits for them."""
    if not build.is_wanted():
        yield
        return
    from tests.gpus.pretend.driver import events_may_end

    events_may_end.clear()
    try:
        yield
    finally:
        events_may_end.set()


def gpu_of(rank):
    return torch.device("cuda", rank % torch.cuda.device_count())


def needs_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
