"""background="overlap": step() returns early, and still no checkpoint mixes two steps."""

import copy
import signal

import pytest
import torch
from torch import nn, optim

import safeckpt
from safeckpt.engine import buffers
from safeckpt.errors import CheckpointWarning
from tests.gpus.support import layers, size_of, slow_copies


class Loop:
    """Every step changes every parameter and moment."""

    def __init__(self, model=None):
        self.model = (model or layers(4)).cuda()
        self.optimizer = optim.AdamW(self.model.parameters(), 0.01)
        self.objects = {"model": self.model, "optimizer": self.optimizer}

    def loss(self):
        return self.model(torch.randn(8, 64, device="cuda")).square().mean()

    def step(self, index):
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class BatchNorm(Loop):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(64, 2048), nn.BatchNorm1d(2048)))


class TwoOptimizers(Loop):
    def __init__(self):
        super().__init__()
        self.optimizer = self.objects["optimizer"] = optim.AdamW(self.model[:2].parameters())
        self.second = self.objects["second"] = optim.SGD(self.model[2:].parameters(), 0.1, 0.9)

    def step(self, index):
        self.loss().backward()
        (self.second if index % 2 else self.optimizer).step()
        self.model.zero_grad()


class Accumulating(Loop):
    def step(self, index):
        self.loss().backward()
        if index % 2 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)


class Averaging(Loop):
    def __init__(self):
        super().__init__()
        self.ema = self.objects["ema"] = copy.deepcopy(self.model).requires_grad_(False)

    def step(self, index):
        super().step(index)
        self.average()

    def average(self):
        for mean, weight in zip(self.ema.parameters(), self.model.parameters(), strict=True):
            mean.data.mul_(0.5).add_(weight.data, alpha=0.5)


class Clipping(Loop):
    def step(self, index):
        self.model[1].weight.data.mul_(0.9)
        super().step(index)


class Skipping(Averaging):
    """The scaler skips the step after a save, so no optimizer stands before the average."""

    def __init__(self):
        super().__init__()
        self.scaler = self.objects["scaler"] = torch.amp.GradScaler("cuda")

    def step(self, index):
        self.scaler.scale(self.loss() * (torch.inf if index == 4 else 1)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.average()


def tensors(state):
    return [each for each in torch.utils._pytree.tree_leaves(state) if torch.is_tensor(each)]


def saved_by(kind, root, **options):
    """Each save is still being copied all through the step after it."""
    torch.manual_seed(0)
    loop = kind()
    ckpt = safeckpt.CheckpointManager(root, objects=loop.objects, **options)
    loop.step(1)
    for index in range(2, 12):
        with slow_copies():
            ckpt.step()
            loop.step(index)
        ckpt.wait()
    ckpt.close()
    return {each.step: tensors(each.load()) for each in safeckpt.checkpoints(root)}


def overlapped_steps(kind, tmp_path):
    """Those that were saved, each of which holds what a blocking save of that step holds."""
    expected = saved_by(kind, tmp_path / "blocking", save_every=1)
    found = saved_by(kind, tmp_path / "overlap", save_every=3, background="overlap")
    for step, state in found.items():
        torch.testing.assert_close(state, expected[step], rtol=0, atol=0)
    return list(found)


@pytest.mark.parametrize("kind", [Loop, BatchNorm, TwoOptimizers, Accumulating, Averaging])
def test_writes_after_an_optimizers_step_wait_for_the_copy(tmp_path, kind):
    assert overlapped_steps(kind, tmp_path) == [3, 6, 9]


@pytest.mark.parametrize("kind", [Clipping, Skipping])
def test_a_write_that_overtakes_the_copy_costs_one_step_and_only_once(tmp_path, kind):
    assert overlapped_steps(kind, tmp_path) in ([4, 6, 9], [3, 6, 9])  # a real copy may win


@pytest.mark.pretend
@pytest.mark.parametrize("kind", [Clipping, Skipping])
def test_the_tensors_that_changed_are_named(tmp_path, caplog, kind):
    assert overlapped_steps(kind, tmp_path) == [4, 6, 9]
    (record,) = caplog.records
    assert ("model/1.weight" if kind is Clipping else "ema/0.weight") in record.message
    assert "model/0.weight" not in record.message


@pytest.mark.pretend
def test_without_the_fence_an_optimizer_overtakes_the_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(buffers.LateCopy, "hold_back_stream", lambda self: None)
    assert overlapped_steps(Loop, tmp_path) == [4, 6, 9]


@pytest.mark.pretend
def test_little_of_the_state_reaches_the_host_before_step_returns(manager, driver):
    loop = Loop(layers(8))
    ckpt = manager(objects=loop.objects, background="overlap", save_every=1)
    loop.step(1)
    state = 3 * size_of(loop.model)
    driver.count_anew()
    with slow_copies():
        ckpt.step()
        assert driver.counters.arrived_bytes < 0.05 * state
    ckpt.wait()
    assert state <= driver.counters.arrived_bytes < 1.05 * state


def test_a_rollback_waits_for_the_save_in_flight(manager, tmp_path):
    loop = Loop()
    ckpt = manager(objects=loop.objects, background="overlap", save_every=1)
    weights = []
    for index in range(3):
        loop.step(index)
        weights.append(loop.model[0].weight.detach().cpu())
        ckpt.step()
    ckpt.restore(1)
    assert torch.equal(loop.model[0].weight.cpu(), weights[0])
    saved = [each.load("model")["0.weight"] for each in safeckpt.checkpoints(tmp_path / "run")]
    torch.testing.assert_close(saved, weights, rtol=0, atol=0)


def spoil(ckpt, loop):
    loop.step(1)
    with slow_copies():
        ckpt.step()
        loop.model[0].weight.data.zero_()


@pytest.mark.pretend
def test_close_says_so_if_no_step_made_up_for_a_save(manager, tmp_path):
    loop = Loop()
    ckpt = manager(objects=loop.objects, background="overlap", save_every=1)
    spoil(ckpt, loop)
    with pytest.warns(CheckpointWarning, match="given up"):
        ckpt.close()
    assert safeckpt.checkpoints(tmp_path / "run") == []


@pytest.mark.pretend
def test_the_end_of_the_block_makes_up_for_it(manager, tmp_path):
    loop = Loop()
    with manager(objects=loop.objects, background="overlap", save_every=1) as ckpt:
        spoil(ckpt, loop)
    assert not safeckpt.open_checkpoint(tmp_path / "run").load("model")["0.weight"].any()


@pytest.mark.pretend
def test_a_preemption_and_async_save_do_not_overlap(manager, driver, tmp_path):
    loop = Loop()
    with (
        pytest.raises(safeckpt.Preempted),
        manager(objects=loop.objects, background="overlap", save_every=1) as ckpt,
        slow_copies(),
    ):
        loop.step(1)
        assert ckpt.async_save().result().step == 0
        signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    assert safeckpt.open_checkpoint(tmp_path / "run").step == 1
