"""Modules that training changes: rollbacks, other readers, and what is refused or warned of."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from ema_pytorch import EMA
from torch import nn, optim
from torch.nn.utils import prune

import safeckpt
from safeckpt.errors import CheckpointWarning, MismatchError, UnsupportedTypeError
from tests.state.changing_scripts import GIVING, GROWTH, Adapted, Remembering
from tests.state.jobs import bits, loss_of, mlp, train


def used(model, batches=4):
    for _ in range(batches):
        loss_of(model)
    return model


def whole(model):
    return bits(dict(sorted(model.state_dict().items()))), hasattr(model, "memory")


@pytest.mark.parametrize("name", GROWTH)
def test_one_process_goes_back_and_forth_across_a_change(manager, name):
    model = Remembering(*GROWTH[name])
    ckpt, states = manager(model=model), {}
    for step, batches in enumerate((0, 3, 2)):
        used(model, batches)
        states[ckpt.save(step)] = whole(model)
    for checkpoint in (*states, *reversed(states)):
        ckpt.restore(checkpoint)
        assert whole(model) == states[checkpoint]


@pytest.mark.parametrize("name", GROWTH)
def test_a_refused_restore_takes_back_the_room_that_it_made(manager, name):
    model = Remembering(*GROWTH[name])
    ckpt = manager(model=model, objects={"heat": torch.ones(2)})
    used(model)
    ckpt.save()
    again = Remembering(*GROWTH[name])
    before, held = whole(again), getattr(again, "memory", None)
    with pytest.raises(MismatchError, match=r"objects:\n  heat: shape .*\nBuild"):
        manager(model=again, objects={"heat": torch.ones(3)}).restore()
    assert whole(again) == before and getattr(again, "memory", None) is held


@pytest.mark.parametrize("name", [name for name in GROWTH if "dtype" not in name])
def test_load_weights_makes_room_too(manager, name):
    model, again = (Remembering(*GROWTH[name]) for _ in "ab")
    ckpt = manager(model=model)
    used(model)
    safeckpt.load_weights(again, ckpt.save())
    assert whole(again) == whole(model)


@pytest.mark.parametrize("name", ["a_none_buffer", "an_empty_buffer"])
def test_a_plain_file_fills_a_buffer_that_is_none_or_empty(tmp_path, name):
    model, again = used(Remembering(*GROWTH[name])), Remembering(*GROWTH[name])
    safeckpt.save(model.state_dict(), tmp_path / "weights")
    safeckpt.load_weights(again, tmp_path / "weights")
    assert whole(again) == whole(model)


def test_a_model_that_is_built_otherwise_is_not_reshaped_to_fit(manager, tmp_path):
    model = Remembering(*GROWTH["a_growing_buffer"])
    ckpt = manager(model=model)
    used(model)
    ckpt.save()
    other = Remembering(*GROWTH["a_growing_buffer"])
    other.memory = torch.zeros(1, 7)
    with pytest.raises(MismatchError, match=r"model\.memory: shape"):
        manager(model=other).restore()
    safeckpt.save(nn.BatchNorm1d(2).state_dict(), tmp_path / "norm")
    with pytest.raises(MismatchError, match="running_mean: only in the checkpoint"):
        safeckpt.load_weights(nn.BatchNorm1d(2, track_running_stats=False), tmp_path / "norm")


def test_a_lazy_ema_rolls_back_to_before_it_was_made(manager):
    ema = EMA(mlp(), lazy_init_ema=True)
    ckpt = manager(model=ema)
    before = ckpt.save(0)
    ema.update()
    after, made = ckpt.save(1), bits(ema)
    ckpt.restore(before)
    assert ema.ema_model is None and not ema.initted
    ckpt.restore(after)
    assert bits(ema) == made


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = mlp(), None


def test_a_part_that_only_training_makes_is_refused_at_the_rehearsal_and_the_save(manager):
    model = Distilling()
    ckpt = manager(model=model, save_every=1000)
    ckpt.step()
    model.teacher = copy.deepcopy(model.student)
    for call in (ckpt.step, ckpt.save):
        with pytest.raises(UnsupportedTypeError, match=r"model\.teacher was None.*Make it before"):
            call()


def test_a_part_that_the_modules_own_loading_makes_is_accepted(manager):
    class Coping(Distilling):
        def load_state_dict(self, state, strict=True):
            if any(key.startswith("teacher.") for key in state):
                self.teacher = mlp()
            return super().load_state_dict(state, strict)

    model, again = Coping(), Coping()
    ckpt = manager(model=model)
    model.teacher = mlp()
    ckpt.save()
    manager(model=again).restore()
    assert bits(again) == bits(model)


RESTRUCTURINGS = {
    "model.4": lambda model: model.append(nn.Linear(2, 2)),
    "model.3": lambda model: model.__setitem__(3, nn.Linear(6, 5)),
    "model.0.weight": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
}


@pytest.mark.parametrize("part", RESTRUCTURINGS)
def test_a_new_structure_is_saved_with_one_warning_whose_remedy_works(manager, part):
    model, again = mlp(), mlp()
    ckpt = manager(model=model)
    RESTRUCTURINGS[part](model)
    with pytest.warns(CheckpointWarning, match=f"{part}.* the same change before it restores"):
        ckpt.save()
    ckpt.save()
    with pytest.raises(MismatchError):
        manager(model=mlp()).restore()
    ckpt = manager(model=again)
    RESTRUCTURINGS[part](again)
    ckpt.restore()
    assert bits(again) == bits(model)
    ckpt.save()  # no warning: this script changes it before it restores


def slotted():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.Linear(2, 2))
    model.register_buffer("scale", torch.ones(2))
    model.register_buffer("cache", None, persistent=False)
    return model


KINDS = {
    "1": lambda model: model.__setitem__(1, nn.GELU()),
    "2": lambda model: model.__setitem__(2, type("Faked", (nn.Linear,), {})(2, 2)),
    "2.weight": lambda model: setattr(model[2], "weight", model[0].weight),
    "scale": lambda model: setattr(model, "scale", nn.Parameter(model.scale)),
    "cache": lambda model: model.register_buffer("cache", torch.ones(2)),
}


@pytest.mark.parametrize("part", KINDS)
def test_a_change_that_no_shape_shows_is_warned_of_too(manager, part):
    model, again = slotted(), slotted()
    ckpt = manager(model=model)
    KINDS[part](model)
    with pytest.warns(CheckpointWarning, match=f"model.{part} changed in structure"):
        ckpt.save()
    ckpt = manager(model=again)
    KINDS[part](again)
    ckpt.restore()
    assert bits(again) == bits(model)
    again[3] = nn.Linear(2, 2)
    ckpt.save()  # no warning: a layer that only starts anew comes back


@pytest.mark.parametrize("built", ["none", "apart", "tied"])
@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
def test_buffers_that_training_ties_or_parts_come_back_so(manager, built, first, second):
    def build():
        model, shared = nn.Module(), torch.zeros(2)
        other = {"none": None, "apart": torch.zeros(2), "tied": shared}[built]
        for name, buffer in sorted({first: shared, second: other}.items()):
            model.register_buffer(name, buffer)
        return model

    model, again = build(), build()
    ckpt = manager(model=model)
    early, source = ckpt.save(0), getattr(model, first)
    setattr(model, second, source.clone() if built == "tied" else source)
    late = ckpt.save(1)
    ckpt.restore(early)
    assert (model.a is model.b) == (built == "tied")
    manager(model=again).restore(late)
    assert (again.a is again.b) == (built != "tied")


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.count = 0

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "count"] = torch.tensor(self.count)


def test_a_key_that_nothing_reads_is_refused_once_it_has_changed(manager):
    model = nn.Sequential(Counting())
    ckpt = manager(model=model)
    ckpt.restore(ckpt.save())
    model[0].count += 1
    with pytest.raises(UnsupportedTypeError, match=r"model\.0\.count has changed.*a buffer"):
        ckpt.save()
    assert model[0].count == 1


def test_a_key_that_does_not_come_back_is_not_dropped_in_silence(manager):
    model = Counting()
    model.count = 3
    manager(model=model).save()
    again = Counting()
    with pytest.warns(CheckpointWarning, match=r"(?s)did not come back.*model\.count"):
        manager(model=again).restore()
    assert torch.equal(again.weight, model.weight)


def test_no_remedy_for_a_failed_load_drops_the_model(manager):
    class Broken(nn.Linear):
        def load_state_dict(self, state):
            raise KeyError("scale")

    manager(model=Broken(1, 1)).save()
    with pytest.raises(MismatchError, match="The checkpoint is whole") as raised:
        manager(model=Broken(1, 1)).restore()
    assert "skip" not in str(raised.value)


@pytest.mark.parametrize("name", GIVING)
def test_an_adapter_is_stored_without_its_base_and_load_weights_takes_it(manager, name):
    model, again = Adapted(GIVING[name]), Adapted(GIVING[name])
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    ckpt = manager(model=model, optimizer=optimizer)
    train(model, optimizer)
    saved = ckpt.save()
    assert b"/base.0.weight" not in Path(saved.path, "manifest.json").read_bytes()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*are cast")
        assert safeckpt.load_weights(again, saved) == ([], [])
    assert bits(nn.Module.state_dict(again)) == bits(nn.Module.state_dict(model))


def test_a_rollback_says_which_tensors_outside_the_state_dict_it_cannot_set_back(manager):
    model = Adapted(GIVING["them_renamed"])
    ckpt = manager(model=model)
    early = ckpt.save(0)
    late = used(model) and ckpt.save(1)
    ckpt.restore(late)
    ckpt.restore(early, skip=["model.base"])
    with pytest.warns(CheckpointWarning, match=r"leaves them out:\n  model\.base\.1\.running_mean"):
        ckpt.restore(early)


class Rotary(nn.Linear):
    def __init__(self, length=8):
        super().__init__(4, 2)
        self.register_buffer("inv_freq", 0.1 ** torch.arange(4.0), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.grow(length)

    def grow(self, length):
        self.register_buffer("cos", torch.outer(torch.arange(length), self.inv_freq).cos(), False)
        self.calls += 1
        return self


@pytest.mark.parametrize("length", [8, 50_000])
def test_garbage_in_a_non_persistent_buffer_is_warned_of(manager, length):
    saved = manager(model=Rotary(length)).save()
    model = Rotary(length)
    model.cos.uniform_()
    with pytest.warns(CheckpointWarning, match=r"holds them:\n  model\.cos\nCompute"):
        manager(model=model).restore()
    with pytest.warns(CheckpointWarning, match=r"holds them:\n  cos\nCompute"):
        safeckpt.load_weights(model, saved)


def test_a_cache_that_grows_gives_no_warning(manager):
    model = Rotary()
    ckpt = manager(model=model)
    early = ckpt.save(0)
    model.grow(64)
    ckpt.save(1)
    ckpt.restore(early)
    for step in (2, 3):  # a resumed run is a saving run too
        model = Rotary()
        ckpt = manager(model=model)
        model.grow(16)
        ckpt.restore()
        model.grow(100 * step)
        ckpt.save(step)


def test_buffers_that_are_computed_after_the_manager_is_built_give_no_warning(manager):
    for _ in range(2):
        model = Rotary()
        model.inv_freq.uniform_()
        ckpt = manager(model=model)
        model.inv_freq.copy_(Rotary().inv_freq)
        ckpt.restore()
        assert ckpt.save()
