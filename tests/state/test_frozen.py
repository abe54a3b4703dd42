"""``save_frozen=False``: what is left out, and how every reader deals with that."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import safeckpt
from safeckpt.cli import main
from safeckpt.errors import CheckpointWarning, CorruptCheckpointError, MismatchError
from safeckpt.format.left_out import left_out
from safeckpt.format.stored import Stored, View
from safeckpt.storage import resolve
from tests.state.jobs import bits, train


class Lora(nn.Module):
    def __init__(self, seed):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.base = nn.Linear(4, 4).requires_grad_(False)
        self.base.register_buffer("weight_scale", torch.ones(4))
        self.lora = nn.Linear(4, 4)

    def forward(self, x):
        return self.base(x) * self.base.weight_scale + self.lora(x)


def build(base=0):
    return nn.Sequential(*(Lora(10 * base + at) for at in range(3)))


def view_of(checkpoint):
    return View(Stored(*resolve(checkpoint.path, None)))


def adapters(model):
    return bits([layer.lora for layer in model])


@pytest.fixture
def trained(manager):
    model = build()
    optimizer = optim.Adam(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer, save_frozen=False)
    train(model, optimizer)
    return model, optimizer, ckpt.save(1)


def test_the_first_save_has_no_base_and_is_in_format_version_2(trained):
    view = view_of(trained[2])
    assert not [name for name in view.stored.body.tensors if "base" in name]
    assert len(left_out(view, "model")) == 9 and view.stored.summary.format_version == 2


def test_with_nothing_to_leave_out_it_stays_in_version_1(manager):
    saved = manager(model=nn.Linear(2, 2), save_frozen=False).save()
    assert view_of(saved).stored.summary.format_version == 1


@pytest.mark.parametrize("save_frozen", [False, True])
def test_any_manager_restores_it_onto_the_same_base(manager, trained, save_frozen):
    model = build()
    optimizer = optim.Adam(model.parameters())
    manager(model=nn.DataParallel(model), optimizer=optimizer, save_frozen=save_frozen).restore()
    assert bits([model, optimizer]) == bits(list(trained[:2]))


@pytest.mark.parametrize("background", [False, True])
def test_a_frozen_tensor_that_changed_is_stored_even_after_a_resume(manager, background):
    class Swapping(safeckpt.Callback):
        def before_save(self, manager):
            model[1].base.weight.data[3, 3] += 1

    model = build()
    ckpt = manager(model=model, save_frozen=False, callbacks=Swapping())
    (ckpt.async_save if background else ckpt.save)()
    for _ in range(2):
        again = build()
        ckpt = manager(model=again, save_frozen=False)
        ckpt.restore()
        assert bits(again) == bits(model)
        assert {"1.base.weight", "1.base.weight_scale", "1.base.bias"} & left_out(
            view_of(ckpt.save()), "model"
        ).keys() == {"1.base.bias"}


OTHERS = {
    r"1\.base\.weight: other values\nBuild": lambda model: model[1].base.weight.data[0, 0].neg_(),
    r"2\.base\.weight_scale: other values\nBuild": lambda model: model[2].base.weight_scale.add_(1),
    r"0\.base\.weight: torch\.float32 then, torch\.float64 now": lambda model: model[
        0
    ].base.double(),
    r"0\.base\.bias: shape \(4,\) then": lambda model: setattr(
        model[0].base.bias, "data", torch.ones(1)
    ),
    r"0\.base\.bias: it holds no values": lambda model: model[0].base.to("meta"),
    r"0\.base\.weight: other values": lambda model: model.load_state_dict(build(1).state_dict()),
}


@pytest.mark.parametrize("way", ["restore", "load_weights"])
@pytest.mark.parametrize("message", OTHERS)
def test_another_base_is_refused_by_name_and_the_skip_that_it_offers_keeps_what_was_trained(
    manager, trained, message, way
):
    model = build()
    OTHERS[message](model)
    optimizer = optim.Adam(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer, save_frozen=False)

    def load(**options):
        if way == "restore":
            return ckpt.restore(**options)
        return safeckpt.load_weights(model, trained[2], strict=False, **options)

    before, base = adapters(model), [p.clone() for layer in model for p in layer.base.parameters()]
    with pytest.raises(MismatchError, match=f"(?s){message}.*Nothing was changed") as raised:
        load()
    assert adapters(model) == before
    skip = json.loads(re.search(r"skip=(\[.*?\])", str(raised.value))[1])
    load(skip=skip)
    assert len(skip) <= 3 and adapters(model) == adapters(trained[0])
    now = [p for layer in model for p in layer.base.parameters()]
    assert all(a.is_meta or torch.equal(a, b) for a, b in zip(now, base, strict=True))
    assert way != "restore" or bits(optimizer) == bits(trained[1])


def test_a_rollback_past_a_change_to_the_base_is_refused(manager):
    model = build()
    ckpt = manager(model=model, save_frozen=False)
    early = ckpt.save(0)
    model[0].base.bias.data += 1
    with pytest.raises(MismatchError, match="Build the model anew"):
        ckpt.restore(early)


def test_load_weights_checks_the_base_and_misses_no_key(trained):
    model = build()
    assert safeckpt.load_weights(model, trained[2]) == ([], [])
    assert bits(model) == bits(trained[0])
    shorter = build()[:2]
    assert len(safeckpt.load_weights(shorter, trained[2], strict=False).unexpected_keys) == 5


def test_readers_with_no_model_say_what_is_left_out(trained, tmp_path, capsys):
    saved, keys = trained[2], [f"{at}.lora.{key}" for at in range(3) for key in ("weight", "bias")]
    for load in (lambda: saved.load("model"), lambda: safeckpt.load(saved)["model"]):
        with pytest.warns(CheckpointWarning, match=r"left out:\n  model\.0\.base\.weight"):
            assert list(load()) == keys
    assert saved.load("optimizer")
    for name in ("out.safetensors", "out.pt"):
        assert main(["export", saved.path, str(tmp_path / name)]) == 0
        assert "model.0.base.weight" in capsys.readouterr().err
    assert set(load_file(tmp_path / "out.safetensors")) == set(keys)


@pytest.mark.parametrize("record", [3, ["torch.float32", [4]], ["torch.float32", [-1], "0" * 16]])
def test_a_malformed_record_is_corruption(trained, record):
    view = view_of(trained[2])
    dict(view.objects["model"].notes["dict"])["left_out"]["dict"][0][1] = record
    with pytest.raises(CorruptCheckpointError, match="misstates"):
        left_out(view, "model")


def test_tied_weights_are_left_out_under_every_name(manager):
    def tied():
        model = build()
        model[2].base.weight = model[0].base.weight
        return model

    saved = manager(model=tied(), save_frozen=False).save()
    assert {"0.base.weight", "2.base.weight"} < left_out(view_of(saved), "model").keys()
    assert manager(model=tied()).restore() == saved


def test_a_base_of_thousands_of_tensors_is_checked(manager):
    def experts(last=1.0):
        model = nn.Module()
        for at, value in enumerate([1.0] * 4000 + [last]):
            setattr(model, f"w{at}", nn.Parameter(torch.full((1,) * 4, value), False))
        return model

    saved = manager(model=experts(), save_frozen=False).save()
    assert "packed" in dict(view_of(saved).objects["model"].notes["dict"])["left_out"]
    with pytest.raises(MismatchError, match=r"left out:\n  model\.w4000: other values\nBuild"):
        manager(model=experts(2.0)).restore()


@pytest.mark.parametrize("layer", [0, 2])
def test_a_trained_weight_is_not_loaded_over_a_base_that_is_tied_to_it_now(manager, trained, layer):
    model = build()
    model[layer].lora.weight = model[1].base.weight
    with pytest.raises(MismatchError, match=r"lora\.weight: tied to 1\.base\.weight now"):
        safeckpt.load_weights(model, trained[2])
