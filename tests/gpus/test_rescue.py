"""``save_on_error`` on a device."""

import pytest
import torch

import safeckpt
from tests.gpus.support import layers
from tests.rescue import crashes


@pytest.mark.parametrize("point", crashes.POINTS)
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("every", [1, 2])
def test_a_crash_anywhere_resumes_with_the_same_bits(tmp_path, point, scale, every):
    crashes.check(tmp_path, point, 9, every=every, scale=scale, device="cuda")


@pytest.mark.pretend
def test_a_rescue_allocates_nothing_on_the_device(tmp_path):
    from tests.gpus.pretend.driver import counters

    model = layers().append(torch.nn.BatchNorm1d(64)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    ckpt = safeckpt.CheckpointManager(
        tmp_path, model=model, optimizer=optimizer, save_on_error=True
    )
    with pytest.raises(torch.OutOfMemoryError), ckpt:
        model(torch.rand(2, 64, device="cuda")).sum().backward()
        optimizer.step(), optimizer.zero_grad(), ckpt.step()
        counters.peak_bytes[0] = before = counters.live_bytes[0]
        raise torch.OutOfMemoryError
    assert counters.peak_bytes[0] == before
    assert [each.step for each in safeckpt.checkpoints(tmp_path)] == [1]
