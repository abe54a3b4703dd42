"""The limits of running the code above the inner loop again. test_exact.py has what is exact."""

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as lr

from safeckpt import CheckpointManager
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


class Average:
    """Its load_state_dict takes the tensor that it is given."""

    def __init__(self):
        self.value = torch.zeros(())

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def with_fixed_addresses(root, where, stop=None):
    """As a replayed CUDA graph, it writes to the tensors that it saw when it was captured."""
    torch.manual_seed(0)
    model, loader, average = torch.nn.Linear(4, 1), batches(), Average()
    parameters, optimizer = list(model.parameters()), optim.Adam(model.parameters(), 0.1)

    def capture():
        flat = torch.zeros(5)
        for parameter, view in zip(parameters, (flat[:4].view(1, 4), flat[4:]), strict=True):
            parameter.grad = view
        return flat

    flat = capture() if where == "before the restore" else None
    objects = {"model": model, "optimizer": optimizer, "loader": loader}
    with CheckpointManager(root, **objects, objects={"average": average}) as ckpt:
        ckpt.restore()
        flat = capture() if where == "after the restore" else flat
        total, mean = ckpt.extra.setdefault("total", torch.zeros(())), average.value
        for _ in loader.epochs(2):
            flat = capture() if where == "in each epoch" else flat
            for state in optimizer.state.values():
                state["exp_avg"].mul_(0.5)
            for batch in loader:
                loss = (model(batch) - 1).square().mean()
                gradients = torch.autograd.grad(loss, parameters)
                flat.data.copy_(torch.cat([each.flatten() for each in gradients]))
                total.add_(loss.detach())
                mean.lerp_(loss.detach(), 0.5)
                optimizer.step()
                ckpt.step()
                if ckpt.global_step == stop:
                    return None
    return bits([model.state_dict(), ckpt.extra, average.value])


@pytest.mark.parametrize("where", ["before the restore", "after the restore", "in each epoch"])
def test_gradients_and_other_tensors_keep_their_addresses(tmp_path, where):
    expected = with_fixed_addresses(tmp_path / "whole", where)
    for stop in 1, 3, 6:
        with_fixed_addresses(tmp_path / str(stop), where, stop)
        assert with_fixed_addresses(tmp_path / str(stop), where) == expected, stop


def test_a_gradient_from_the_code_above_does_not_outlast_the_replay(manager):
    def run():
        model, loader, seen = mlp(), batches(), []
        ckpt = manager(model=model, loader=loader)
        ckpt.restore()

        def inside():
            seen.append(model[0].weight.grad is None)
            model.zero_grad()

        one_batch(ckpt, loader, lambda: model(torch.ones(2, 4)).sum().backward(), inside)
        return seen

    assert run() + run() == [False, True]
