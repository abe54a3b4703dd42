"""Restores into objects that share memory, or that move or clear it as they load."""

import copy

import pytest
import torch
from torch import nn

from safeckpt import CheckpointManager, MismatchError
from tests.state.jobs import bits

LIMITS = pytest.mark.parametrize("limit", [None, "1MiB"])


def layer():
    return nn.Linear(600, 600)


def learn(model, optimizer):
    model(torch.randn(600)).sum().backward()
    optimizer.step(), optimizer.zero_grad(set_to_none=False)


@LIMITS
@pytest.mark.parametrize("part", [slice(None), slice(70)])
def test_tensors_that_share_memory_only_now_are_refused(tmp_path, limit, part):
    model, other = layer(), nn.Module()
    other.anchor = nn.Buffer(torch.ones(600, 600)[part].clone())
    ckpt = CheckpointManager(tmp_path, model=model, objects={"other": other})
    ckpt.save()
    other.anchor, before = model.weight.detach()[part], bits(model.weight)
    with pytest.raises(MismatchError, match="shares memory with"):
        ckpt.restore(memory_limit=limit)
    assert bits(model.weight) == before


@LIMITS
def test_tensors_that_shared_it_then_too_come_back(tmp_path, limit):
    model = layer()
    model.anchor = nn.Buffer(model.weight.detach().t()[10:])
    ckpt, saved = CheckpointManager(tmp_path, model=model), bits(model.state_dict())
    ckpt.save(), model.reset_parameters(), ckpt.restore(memory_limit=limit)
    assert bits(model.state_dict()) == saved


@LIMITS
@pytest.mark.parametrize("sharer", ["dict", "optimizer"])
def test_a_rollback_parts_an_optimizer_from_what_shares_its_state(tmp_path, limit, sharer):
    model = layer()
    first, second = (torch.optim.Adam(model.parameters()) for _ in range(2))
    learn(model, second), learn(model, first)
    best = {"state": copy.deepcopy(first.state_dict()), "gradient": torch.ones(600, 600)}
    learn(model, first)
    ckpt = CheckpointManager(tmp_path, model=model, objects={"a": first, "b": second, "c": best})
    ckpt.save()
    saved = bits([first.state_dict(), second.state_dict(), best, model.weight.grad])
    first.load_state_dict(best["state"] if sharer == "dict" else second.state_dict())
    best["gradient"] = model.weight.grad
    ckpt.restore(memory_limit=limit)
    assert bits([first.state_dict(), second.state_dict(), best, model.weight.grad]) == saved


class Rebuilding(nn.Sequential):
    def get_extra_state(self):
        return "classes"

    def set_extra_state(self, _):
        self[0].reset_parameters()


class Clearing(torch.optim.Adam):
    def __setstate__(self, state):
        for values in self.state.values():
            values["exp_avg"].zero_()
        super().__setstate__(state)


class Flattening:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        flat = nn.utils.parameters_to_vector(self.model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, self.model.parameters())


@LIMITS
@pytest.mark.parametrize("own", [Rebuilding, Clearing, Flattening])
def test_loading_code_of_the_scripts_spoils_nothing(tmp_path, limit, own):
    model = (own if own is Rebuilding else nn.Sequential)(layer())
    optimizer = (own if own is Clearing else torch.optim.Adam)(model.parameters())
    objects = {"flat": own(model)} if own is Flattening else {}
    ckpt = CheckpointManager(tmp_path, model=model, optimizer=optimizer, objects=objects)
    learn(model, optimizer), ckpt.save()
    saved = bits([model.state_dict(), optimizer.state_dict()])
    learn(model, optimizer), ckpt.restore(memory_limit=limit)
    assert bits([model.state_dict(), optimizer.state_dict()]) == saved


def test_a_flat_buffer_of_gradients_stays_theirs(tmp_path):
    def job():
        model, held = nn.Linear(2, 1), {"flat": torch.zeros(3)}
        model.weight.grad, model.bias.grad = held["flat"][None, :2], held["flat"][2:]
        parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        return parts, held, CheckpointManager(tmp_path, **parts, objects={"held": held})

    parts, held, ckpt = job()
    held["flat"].fill_(1), parts["optimizer"].step(), ckpt.save(), ckpt.close()
    parts, held, ckpt = job()
    ckpt.restore()
    held["flat"].fill_(2)
    assert parts["model"].bias.grad == 2


def test_a_strided_view_of_one_value_and_a_lazy_layer_come_back(tmp_path):
    def job():
        model = nn.Sequential(nn.LazyLinear(600), nn.Linear(600, 1))
        model.column = nn.Buffer(model[1].weight.detach()[:, 2])
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, CheckpointManager(tmp_path, model=model, optimizer=optimizer)

    model, optimizer, ckpt = job()
    learn(model, optimizer), ckpt.save()
    (other := job())[2].restore(memory_limit="1MiB")
    assert bits(other[0].state_dict()) == bits(model.state_dict())
