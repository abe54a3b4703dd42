"""The limits of running the code above the inner loop again. test_exact.py has what is exact."""

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as lr

from safeckpt.errors import CheckpointWarning
from safeckpt.state.modules import adapter
from tests.state.epoch_scripts import batches
from tests.state.jobs import bits, mlp, train


def one_batch(ckpt, loader, above=lambda: None, inside=lambda: None):
    for _ in loader.epochs(1):
        above()
        for _ in loader:
            inside()
            return ckpt.save()
    raise AssertionError("the loader gave no batch")


def test_a_change_to_weights_too_large_to_hold_is_warned_of(manager, monkeypatch):
    monkeypatch.setattr(adapter, "_HELD_BYTES", 0)

    def run():
        model, loader = mlp().requires_grad_(False), batches()
        ckpt = manager(model=model, loader=loader)
        ckpt.restore()
        one_batch(ckpt, loader, lambda: model[0].weight.mul_(0.5))

    run()
    with pytest.warns(CheckpointWarning, match=r"changed model\.0\.weight.*loader.position == 0"):
        run()


def test_a_save_above_the_inner_loop_holds_the_restored_state_and_not_the_rewound(manager):
    def start():
        loader = batches()
        ckpt = manager(loader=loader)
        ckpt.extra["seen"] = 0
        ckpt.restore()
        return ckpt, loader

    ckpt, loader = start()
    first = one_batch(ckpt, loader, inside=lambda: ckpt.extra.update(seen=torch.rand(())))
    ckpt, loader = start()
    for _ in loader.epochs(1):
        assert ckpt.extra["seen"] == 0
        second = ckpt.save()
        break
    for name in ("extra", "rng"):
        assert bits(second.load(name)) == bits(first.load(name))


def test_an_object_swapped_in_the_middle_of_an_epoch_survives_the_next_requeue(manager):
    def run(schedule, skip=()):
        model, loader = mlp(), batches()
        optimizer = optim.Adam(model.parameters())
        scheduler = schedule(optimizer)
        ckpt = manager(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
        ckpt.restore(skip=skip)
        one_batch(ckpt, loader, inside=lambda: train(model, optimizer, scheduler))
        return scheduler

    run(lambda optimizer: lr.LambdaLR(optimizer, lambda step: 1))
    run(lambda optimizer: lr.StepLR(optimizer, 5), skip="scheduler")
    assert run(lambda optimizer: lr.StepLR(optimizer, 5)).last_epoch == 2
