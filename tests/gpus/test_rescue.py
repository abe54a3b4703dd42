"""``save_on_error`` on a device."""

import warnings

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
@pytest.mark.parametrize("save_frozen", [True, False])
def test_a_rescue_allocates_nothing_on_the_device(tmp_path, save_frozen):
    from tests.gpus.pretend.driver import counters

    model = layers().append(torch.nn.BatchNorm1d(64)).cuda()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    ckpt = safeckpt.CheckpointManager(
        tmp_path, model=model, optimizer=optimizer, save_on_error=True, save_frozen=save_frozen
    )
    with pytest.raises(torch.OutOfMemoryError), ckpt:
        model(torch.rand(2, 64, device="cuda")).sum().backward()
        optimizer.step(), optimizer.zero_grad(), ckpt.step()
        counters.peak_bytes[0] = before = counters.live_bytes[0]
        raise torch.OutOfMemoryError
    assert counters.peak_bytes[0] == before
    assert [each.step for each in safeckpt.checkpoints(tmp_path)] == [1]
    with warnings.catch_warnings(action="ignore"):
        assert ("0.weight" in safeckpt.load(tmp_path)["model"]) == save_frozen
