"""The loader beside a GPU."""

import pytest
import torch

from safeckpt import DataLoader
from tests.data import samples
from tests.data.samples import read


@pytest.mark.parametrize("dataset", [samples.Noisy(), samples.Restarting()])
@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_pins(dataset, workers):
    loader = DataLoader(dataset, 3, pin_memory=True, num_workers=workers)
    assert {batch.is_pinned() for batch in loader} == {True}


def test_draws_on_the_gpu_are_seeded_and_leave_the_loop_alone():
    def batches():
        return read(DataLoader([0, 0], seed=1, collate_fn=lambda _: torch.rand(2, device="cuda")))

    torch.rand(1, device="cuda")
    before = torch.cuda.get_rng_state()
    first = batches()
    assert torch.equal(torch.cuda.get_rng_state(), before)
    torch.rand(1, device="cuda")
    assert batches() == first
