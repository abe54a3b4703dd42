"""Instances of classes in a manager's objects."""

import math
from argparse import Namespace
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

import safeckpt
from safeckpt.errors import CheckpointWarning, MismatchError, NonFiniteError
from safeckpt.format import classes
from tests.format import samples
from tests.format.samples import Box, Level, Progress, Scaled, Span, Table, marked, scaled
from tests.format.support import assert_identical
from tests.state import typed_scripts
from tests.state.epoch_scripts import batches
from tests.state.jobs import Outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return Outcomes(typed_scripts, tmp_path_factory.mktemp("typed"), saves=(2, 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", typed_scripts.SCRIPTS)
def test_a_resume_in_a_new_process_is_exact(outcomes, name):
    outcomes.assert_exact(name)


@pytest.mark.parametrize("background", [False, True])
def test_every_kind_of_instance_comes_back_in_extra(manager, background):
    ckpt = manager()
    values = ckpt.extra["values"] = samples.instances()
    pending = ckpt.async_save() if background else ckpt.save()
    values[-4].codes += 1
    values[-7].content += 1
    if background:
        pending.result()
    ckpt = manager()
    ckpt.restore()
    assert_identical(ckpt.extra["values"], samples.instances())


def test_whoever_holds_an_instance_or_a_tensor_in_it_sees_the_restored_values(manager):
    def build(value):
        table = Table(a=value)
        table.title = value
        tensors = [marked(torch.full((1,), value), note=value), scaled(value)]
        return [Progress(value, [value]), Box(tensors), Span(torch.full((1,), value)), table]

    manager(objects={"held": build(1)}).save()
    held = build(2)
    held[1].stray = True
    before = [*held, held[0].history, *held[1].content, held[2].low]
    manager(objects={"held": held}).restore()
    assert_identical(held, build(1))
    after = [*held, held[0].history, *held[1].content, held[2].low]
    assert [a is b for a, b in zip(before, after, strict=True)] == [True, True, False, *[True] * 5]


def test_a_frozen_dataclass_is_replaced_since_it_may_be_a_constant(manager):
    manager(objects={"held": [Progress.Key(1)]}).save()
    constant = Progress.Key(2)
    manager(objects={"held": (held := [constant])}).restore()
    assert (held, constant.name) == ([Progress.Key(1)], 2)


def test_a_view_of_a_skipped_model_inside_an_instance_is_not_written_to(manager):
    def build():
        model = nn.Linear(1, 1)
        return model, {"model": model, "held": [Box(model.state_dict())]}

    manager(objects=build()[1]).save()
    model, objects = build()
    weight = model.weight.item()
    manager(objects=objects).restore(skip=["model"])
    assert model.weight.item() == weight


def layer(weight):
    module = nn.Module()
    module.weight = nn.Parameter(weight, requires_grad=False)
    return module


def test_the_guard_and_incremental_saves_see_inside_a_subclass(manager):
    model = layer(scaled())
    ckpt = manager(model=model, incremental=True)
    path = ckpt.save().path
    assert "model-frozen-00000.safetensors" in {each.name for each in Path(path).iterdir()}
    model.weight.scale[0] = math.inf
    with pytest.raises(NonFiniteError, match="model/weight/scale"):
        ckpt.save()


@pytest.mark.parametrize(
    ("live", "reason"),
    [
        (lambda: torch.ones(2, 3), "a Scaled in the checkpoint, a Tensor now"),
        (lambda: Scaled(torch.ones(2, 3, dtype=torch.int8), torch.ones(1)), r"its scale: \(\(2,"),
        (lambda: marked(scaled(), bits=4), r"its settings: \[8\] in the checkpoint, \[4\] now"),
    ],
)
def test_a_subclass_is_not_converted_in_silence(manager, live, reason):
    manager(model=layer(scaled())).save()
    with pytest.raises(MismatchError, match=rf"model\.weight: {reason}"):
        manager(model=layer(live())).restore()


def test_load_weights_reads_a_subclass_and_needs_no_other_class(tmp_path, monkeypatch):
    safeckpt.save(Progress(Box(1), {"model": layer(scaled(3)).state_dict()}), tmp_path / "a")
    monkeypatch.setattr(classes, "_BY_NAME", {})
    monkeypatch.delattr(samples, "Box")
    monkeypatch.delattr(samples, "Progress")
    model = layer(scaled())
    with (
        pytest.raises(MismatchError, match="No key"),
        pytest.warns(CheckpointWarning, match="plain"),
    ):
        safeckpt.load_weights(model, tmp_path / "a")
    safeckpt.load_weights(model, tmp_path / "a", name="history")
    assert_identical(model.weight.detach(), scaled(3))


def test_an_instance_among_an_optimizers_settings_is_a_hyperparameter(manager):
    def start(decay):
        model = nn.Linear(1, 1)
        group = {"params": model.parameters(), "rule": Box(torch.full((2,), decay), Level.LOW)}
        optimizer = optim.SGD([group])
        return manager(model=model, optimizer=optimizer), optimizer

    start(1)[0].save()
    start(1)[0].restore()  # equal, though a Box compares by identity
    ckpt, optimizer = start(2)
    with pytest.warns(CheckpointWarning, match=r"param_groups\.0\.rule: .*\[1, 1\].*\[2, 2\]"):
        ckpt.restore()
    assert optimizer.param_groups[0]["rule"].content.tolist() == [1, 1]
    ckpt.restore(new_hyperparameters=True)
    assert optimizer.param_groups[0]["rule"].content.tolist() == [2, 2]


@pytest.mark.parametrize("make", [Box, lambda x: [x], lambda x: {"x": x}, lambda x: deque([x])])
def test_what_two_containers_share_when_built_gets_the_values_of_each(manager, make):
    def restored(root, first, second):
        manager(root, objects={"a": [make(first)], "b": [make(second)]}).save()
        both = make(0)
        a, b = [both], [both]
        manager(root, objects={"a": a, "b": b}).restore()
        assert_identical([a, b], [[make(first)], [make(second)]])
        return a[0] is b[0]

    assert not restored("parted", 1, 2)
    assert restored("still shared", 1, 1)


@safeckpt.register_type
class Recent(deque):
    pass


@safeckpt.register_type
class Seen(set):
    pass


class Words:
    def __init__(self, words):
        self.words = list(words)


safeckpt.register_type(Words, encode=lambda value: value.words, decode=Words)

#: How to make a value, and how to add a number to it.
HELD = {
    "tensor in a frozen dataclass": (lambda: Span(torch.zeros(())), lambda v, n: v.low.add_(n)),
    "tensor in an instance": (lambda: Box(torch.zeros(())), lambda v, n: v.content.add_(n)),
    "encoded": (lambda: Words([]), lambda v, n: v.words.append(n)),
    "deque": (lambda: Recent(maxlen=50), lambda v, n: v.append(n)),
    "set": (Seen, lambda v, n: v.add((len(v), n))),
    "Namespace": (lambda: Namespace(log=[]), lambda v, n: v.log.append(n)),
    "SimpleNamespace": (lambda: SimpleNamespace(x=torch.zeros(2)), lambda v, n: v.x.add_(n)),
}


@pytest.mark.parametrize("is_read_once", [True, False])
@pytest.mark.parametrize("name", HELD)
def test_a_variable_that_holds_a_value_of_extra_survives_a_replay(manager, name, is_read_once):
    make, add = HELD[name]

    def run(root, stop=None):
        loader = batches()
        ckpt = manager(root, loader=loader)
        ckpt.restore()
        value = ckpt.extra.setdefault("value", make())
        for _ in loader.epochs(2):
            value = value if is_read_once else ckpt.extra["value"]
            add(value, 100)
            for _ in loader:
                add(value, 1)
                ckpt.step()
                if ckpt.global_step == stop:
                    return ckpt.save()
        return ckpt.extra["value"]

    expected = run("whole")
    run("cut", stop=2)
    assert_identical(run("cut"), expected)


def test_a_replay_leaves_alone_the_instances_that_a_decode_picks_from(manager):
    class Phase:
        def __init__(self, name):
            self.name = name

    phases = {name: Phase(name) for name in ("early", "late")}
    safeckpt.register_type(Phase, encode=lambda phase: phase.name, decode=phases.get)
    for _ in range(2):
        loader = batches()
        ckpt = manager(loader=loader)
        ckpt.extra["phase"] = phases["early"]
        ckpt.restore()
        for _ in loader.epochs(1):
            assert ckpt.extra["phase"] is phases["early"]
            for _ in loader:
                ckpt.extra["phase"] = phases["late"]
                ckpt.save()
                break
            break
    assert [phase.name for phase in phases.values()] == ["early", "late"]
