"""The pretend GPUs themselves, where a fault of theirs would stop the other tests."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def copy_beside_events():
    """A copy takes the GIL while it has the device, and an event is recorded with the GIL."""
    source, target = torch.ones(4, device="cuda"), torch.zeros(4)
    with ThreadPoolExecutor(1) as pool:
        copies = pool.submit(lambda: [target.copy_(source) for _ in range(2000)])
        while not copies.done():
            torch.cuda.Event().record()
    return target.tolist()


@pytest.mark.pretend
def test_two_threads_can_use_a_device_at_once(run):
    assert run(0, copy_beside_events) == [[1, 1, 1, 1]]
