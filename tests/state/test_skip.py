"""Names in ``skip`` that go on into a module."""

import pytest
import torch
from torch import nn, optim

import safeckpt
from safeckpt.errors import CheckpointWarning, MismatchError
from safeckpt.state.selection import Selection, patterns_for
from tests.state.jobs import bits, loss_of, mlp, train


def build(named=False, **heads):
    model = nn.Sequential(mlp())
    for name, size in heads.items():
        model.add_module(name, nn.Linear(2, size))
    return model, optim.Adam(model.named_parameters() if named else model.parameters())


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("then", "now", "skip"),
    [
        ({"head": 3}, {"head": 3}, "model.head"),
        ({"head": 3}, {"head": 5}, "model.head.*"),
        ({}, {"head": 5}, "model.h*d"),
        ({"head": 3}, {}, ["model.head.weight", "model.head.bias"]),
        ({"fc": 3}, {"head": 5}, ["model.fc", "*.head"]),
    ],
)
def test_skipped_tensors_stay_and_start_with_no_optimizer_state(manager, then, now, skip, named):
    first, moments = build(named, **then)
    ckpt = manager("first", model=first, optimizer=moments)
    train(first, moments)
    loss_of(first).backward()
    saved = ckpt.save()
    model, optimizer = build(named, **now)
    ckpt = manager(model=nn.DataParallel(model), optimizer=optimizer)
    train(model, optimizer)
    model.zero_grad()
    head = bits(model[1:])
    ckpt.restore(saved, skip=skip)
    assert (bits(model[0]), bits(model[1:])) == (bits(first[0]), head)
    for old, new in zip(first[0].parameters(), model[0].parameters(), strict=True):
        assert bits([optimizer.state[new], new.grad]) == bits([moments.state[old], old.grad])
    assert all(p not in optimizer.state and p.grad is None for p in model[1:].parameters())
    train(model, optimizer)
    ckpt.restore(ckpt.save())


def test_a_skipped_parameter_keeps_its_flag_and_no_later_resume_minds(manager):
    saved = manager("first", model=build(head=3)[0]).save()
    for _ in range(2):
        model, _ = build(head=3)
        model.head.requires_grad_(False)
        ckpt = manager(model=model)
        assert ckpt.restore() or ckpt.restore(saved, skip="model.head")
        assert not model.head.weight.requires_grad
        ckpt.save()


def test_skipping_what_fits_in_the_runs_own_root_is_warned_of(manager):
    manager(model=build(head=3)[0]).save()
    manager(model=build(head=5)[0]).restore(skip="model.head")
    with pytest.warns(CheckpointWarning, match=r"(?s)every resume.*restore\(\) or ckpt\.restore"):
        manager(model=build(head=3)[0]).restore(skip="model.head")


def test_a_tied_tensor_is_skipped_under_all_its_names(manager):
    def tied(size):
        model = nn.Sequential(nn.Embedding(size, 2), nn.Linear(2, 2), nn.Linear(2, size, False))
        model[2].weight = model[0].weight
        return model

    first, model = tied(3), tied(5)
    saved, before = manager("first", objects={"nets": [first]}).save(), bits(model[0])
    manager(objects={"nets": [model]}).restore(saved, skip="nets.0.2")
    assert (bits(model[0]), bits(model[1])) == (before, bits(first[1]))


@pytest.mark.parametrize("name", ["model.hea", "model.head.w", "modl.*", "optimizer.state"])
def test_a_name_that_matches_nothing_is_an_error(manager, name):
    model, optimizer = build(head=3)
    ckpt = manager(model=model, optimizer=optimizer)
    with pytest.raises(MismatchError, match="skip names"):
        ckpt.restore(ckpt.save(), skip=name)


@pytest.mark.parametrize("source", ["checkpoint", "file"])
def test_load_weights_skips_by_names_relative_to_the_model(manager, tmp_path, source):
    first, model = build(fc=3, head=3)[0], build(head=5, new=1)[0]
    path = manager(model=first).save() if source == "checkpoint" else tmp_path / "file"
    if source == "file":
        safeckpt.save(nn.DataParallel(first).state_dict(), path)
    with pytest.raises(MismatchError, match=r"skip names 'model\.head'"):
        safeckpt.load_weights(model, path, skip="model.head")
    rest, mean = bits(model[1:]), model[0][1].running_mean.fill_(7)
    assert safeckpt.load_weights(model, path, skip=["fc", "head", "new", "*.running_*"]) == ([], [])
    assert bits(model[1:]) == rest and mean.eq(7).all()
    assert torch.equal(model[0][0].weight, first[0][0].weight)


def test_the_patterns_of_a_remedy_are_few_and_match_nothing_else():
    base = [f"h.{at}.{key}" for at in range(30) for key in ("attn.base.weight", "mlp.weight")]
    trained = [f"h.{at}.attn.lora.weight" for at in range(30)] + ["h.30.mlp.weight"]
    for others, most in ((trained[:-1], 3), (trained, 32)):
        patterns = patterns_for([*base, "wte.weight"], others)
        assert len(patterns) <= most
        assert Selection(patterns, {}, [*base, "wte.weight", *others]).skipped == {
            *base,
            "wte.weight",
        }
