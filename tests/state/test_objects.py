"""What can be registered, and how modules, containers and ``extra`` are stored."""

import random
from argparse import Namespace
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn, optim
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import safeckpt
from safeckpt.errors import MismatchError, UnsupportedTypeError
from tests.state.jobs import bits, loss_of, mlp, train
from tests.state.module_scripts import tied


def size_of(checkpoint):
    return sum(file.stat().st_size for file in Path(checkpoint.path).glob("*.safetensors"))


def cycle():
    values = {}
    values["left"] = values["right"] = values
    return values


def with_function():
    return optim.SGD([{"params": mlp().parameters(), "decay": len}])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: 3, "thing is a int.*extra"),
        (lambda: (mlp(), mlp()), "thing is a tuple"),
        (lambda: np.zeros(3), "thing is a ndarray"),
        (lambda: nn.Linear, "thing is a type"),
        (lambda: {"a": [object()]}, r"thing\['a'\]\[0\] is a object"),
        (cycle, "contains itself"),
        (with_function, r"thing.param_groups\[0\]\['decay'\]"),
        (random.SystemRandom, "thing is a SystemRandom"),
        (lambda: torch.utils.data.DataLoader([1]), r"safeckpt\.DataLoader\.from_loader"),
    ],
)
def test_what_cannot_be_restored_is_a_type_error_at_construction(manager, build, message):
    with pytest.raises(TypeError, match=message):
        manager(objects={"thing": build()})


@pytest.mark.parametrize("name", ["rng", "extra", "global_step", "config", "", 3, "nets.0"])
def test_a_reserved_or_taken_name_is_refused(manager, name):
    with pytest.raises(ValueError, match="name"):
        manager(objects={"nets": [mlp()], name: mlp()})


def test_wrappers_leave_no_trace_in_keys_and_an_attribute_called_module_stays(manager):
    def build(wrap):
        inner = nn.ModuleDict({"module": wrap(nn.Linear(2, 2)), "_orig_mod": nn.Linear(2, 2)})
        return wrap(nn.Sequential(wrap(inner)))

    def wrap(module):
        return nn.DataParallel(torch.compile(checkpoint_wrapper(module), backend="eager"))

    wrapped, bare = build(wrap).eval(), build(lambda module: module)
    saved = manager(model=wrapped, optimizer=optim.Adam(wrapped.parameters())).save()
    assert list(saved.load("model")) == list(bare.state_dict())
    assert saved.load("optimizer")["param_groups"][0]["params"][0] == "model.0.module.weight"
    again = build(wrap)
    for model in (bare, again):
        manager(model=model).restore(skip="optimizer")
        assert bits(list(model.parameters())) == bits(list(wrapped.parameters()))
        assert not any(each.training for each in model.modules())


def test_a_tied_weight_is_stored_once_and_comes_back_tied(manager):
    model = nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))
    model[1].weight = model[0].weight
    model.a, model.b = nn.Parameter(torch.empty(0, 2)), nn.Parameter(torch.empty(0, 2))
    saved = manager(model=model).save()
    state = saved.load("model")
    assert size_of(saved) < 1.1 * model[0].weight.nbytes
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert state["a"] is not state["b"]


def test_only_a_views_own_bytes_are_written(manager):
    model = nn.Module()
    model.register_buffer("view", torch.randn(1_000_000)[10:20])
    assert size_of(manager(model=model).save()) < 50_000


def test_live_tensors_keep_their_identity_and_layout(manager):
    saved = nn.Conv2d(3, 4, 2)
    manager(model=saved).save()
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    weight, pointer = model.weight, model.weight.data_ptr()
    manager(model=model).restore()
    assert model.weight is weight and weight.data_ptr() == pointer
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(weight, saved.weight)


def test_buffers_of_every_dtype_and_layout_come_back(manager):
    names = "bool uint8 int8 int16 uint16 int32 int64 uint64 half bfloat16 float double"
    names += " chalf cfloat cdouble float8_e4m3fn float8_e5m2 float8_e4m3fnuz"

    def build():
        model = nn.Module()
        for name in names.split():
            model.register_buffer(f"as_{name}", (torch.rand(3, 2) * 9).to(getattr(torch, name)))
        for name in ("sparse_coo", "sparse_csr", "sparse_csc"):
            model.register_buffer(name, torch.rand(3).diag().to_sparse(layout=getattr(torch, name)))
        return model

    first, second = build(), build()
    manager(model=first).save()
    manager(model=second).restore()
    assert bits(second) == bits(first)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_quantized_model_loads(manager, kind):
    def build():
        layers = [nn.Conv1d(2, 3, 1), nn.Linear(4, 2)]
        if kind == "dynamic":
            return quantization.quantize_dynamic(nn.Sequential(*layers))
        model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        observed = quantization.prepare(model)
        observed(torch.randn(5, 2, 4))
        return quantization.convert(observed)

    first, second, batch = build(), build(), torch.randn(5, 2, 4)
    assert not torch.equal(first(batch), second(batch))
    manager(model=first).save()
    manager(model=second).restore()
    assert torch.equal(first(batch), second(batch))


def test_a_module_reads_the_version_that_it_saved(manager):
    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.found = metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    model = nn.Sequential(torch.compile(Versioned(2, 2), backend="eager"))
    manager(model=model).save()
    manager(model=model).restore()
    assert model[0].found == 7


def test_used_gradients_are_not_stored_and_pending_ones_are(manager):
    model = nn.Linear(4, 10_000)
    optimizer = optim.SGD(model.parameters())
    ckpt, weights = manager(model=model, optimizer=optimizer), 5 * 10_000 * 4
    train(model, optimizer)
    assert size_of(ckpt.save()) < 1.2 * weights
    ckpt.restore()
    assert model.weight.grad is None
    loss_of(model).backward()
    pending = bits(model.weight.grad)
    assert size_of(ckpt.save()) > 2 * weights
    optimizer.zero_grad()
    ckpt.restore()
    assert bits(model.weight.grad) == pending


def test_a_closed_manager_leaves_no_hook_on_the_optimizer(manager):
    model = tied()
    optimizer = optim.SGD(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer)
    ckpt.save()
    ckpt.close()
    assert not optimizer._optimizer_step_post_hooks


def test_members_of_containers_have_dotted_names_and_load_in_their_places(manager):
    nets = {"pair": [mlp(), mlp()], "frozen": nn.Parameter(torch.ones(1), False), "count": 3}
    optimizer = optim.Adam([*nets["pair"][1].parameters(), nets["frozen"]])
    saved = manager(optimizer=optimizer, objects={"nets": nets}).save()
    names = saved.load("optimizer")["param_groups"][0]["params"]
    assert (names[0], names[-1]) == ("nets.pair.1.0.weight", "nets.frozen")
    expected = bits(nets["pair"][1].state_dict())
    assert bits(saved.load("nets")["pair"][1]) == bits(saved.load("nets.pair.1")) == expected


@pytest.mark.parametrize("kind", [dict, list])
def test_a_skipped_member_stays_in_its_container_or_out_of_it(manager, kind):
    def build(count):
        nets = [mlp() for _ in range(count)]
        return nets if kind is list else dict(enumerate(nets))

    first = build(2)
    manager(objects={"nets": first}).save()
    for count, skipped in [(3, "nets.2"), (1, "nets.1")]:
        nets = build(count)
        manager(objects={"nets": nets}).restore(skip=skipped)
        assert len(nets) == count and bits(nets[0]) == bits(first[0])


def test_skipping_a_container_skips_its_members(manager):
    manager(objects={"nets": [mlp()]}).save()
    nets = [nn.Linear(1, 1), mlp()]
    before = bits(nets)
    manager(objects={"nets": nets}).restore(skip="nets")
    assert bits(nets) == before


def test_a_container_takes_the_saved_length_keys_and_shapes(manager):
    first = {"queue": torch.rand(5), "list": [1, 2], "rows": [torch.rand(2), torch.rand(2)]}
    manager(objects={"values": first}).save()
    values = {"stale": 1, "rows": [torch.zeros(2)] * 2, "queue": torch.rand(0), "list": [0] * 4}
    manager(objects={"values": values}).restore()
    assert bits(values) == bits(first) and list(values) == list(first)


def test_views_of_a_model_in_a_container_stay_views(manager):
    def build():
        model = mlp()
        return model, [parameter.data for parameter in model.parameters()]

    first, views = build()
    manager(model=first, objects={"views": views}).save()
    model, views = build()
    manager(model=model, objects={"views": views}).restore()
    assert bits(model) == bits(first)
    assert [view.data_ptr() for view in views] == [p.data_ptr() for p in model.parameters()]


def test_extra_comes_back_with_its_types_in_the_same_dict(manager):
    values = {
        "args": Namespace(lr=0.1, path=Path("a")),
        (1, 2): [np.float32(0.1), np.int64(3), np.arange(3), {4}],
        "best": OrderedDict(loss=torch.tensor(0.5)),
    }
    ckpt = manager()
    ckpt.extra = values
    ckpt.save()
    ckpt = manager()
    extra = ckpt.extra
    extra["default"] = 0
    ckpt.restore()
    assert ckpt.extra is extra and bits(extra) == bits(values)


def test_a_state_dict_in_extra_does_not_overwrite_the_model(manager):
    model, best = mlp(), mlp().state_dict()
    ckpt = manager(model=model)
    ckpt.extra["best"] = best
    ckpt.save()
    other = mlp()
    ckpt = manager(model=other)
    ckpt.extra["best"] = other.state_dict()
    ckpt.restore()
    assert (bits(other), bits(ckpt.extra["best"])) == (bits(model), bits(best))


@pytest.mark.parametrize(
    ("value", "remedy"), [(OmegaConf.create({"a": 1}), "to_container"), (mlp(), r"state_dict\(\)")]
)
def test_a_value_that_cannot_be_stored_fails_with_its_path_and_the_remedy(
    manager, tmp_path, value, remedy
):
    ckpt = manager()
    ckpt.extra["value"] = value
    with pytest.raises(UnsupportedTypeError, match=rf"extra\['value'\].*{remedy}"):
        ckpt.save()
    with pytest.raises(UnsupportedTypeError, match=remedy):
        safeckpt.save(value, tmp_path / "file")
    assert safeckpt.checkpoints(tmp_path / "run") == [] and not (tmp_path / "file").exists()


def test_a_module_may_leave_its_frozen_base_out_of_its_state_dict(manager):
    class Adapted(nn.Sequential):
        def state_dict(self):
            return {key: value for key, value in super().state_dict().items() if key[0] == "3"}

    first, second = Adapted(*mlp()), Adapted(*mlp())
    base = bits(second[0])
    manager(model=first).save()
    manager(model=second).restore()
    assert (bits(second[0]), bits(second[3])) == (base, bits(first[3]))


def test_a_deque_keeps_its_own_maxlen_and_says_what_that_costs(manager):
    manager(objects={"recent": deque(range(5), maxlen=5)}).save()
    longer, shorter = deque([9], maxlen=8), deque(maxlen=2)
    manager(objects={"recent": longer}).restore()
    with pytest.warns(safeckpt.CheckpointWarning, match="5 items in the checkpoint"):
        manager(objects={"recent": shorter}).restore()
    assert (list(longer), longer.maxlen, list(shorter)) == ([0, 1, 2, 3, 4], 8, [3, 4])
    with pytest.raises(MismatchError, match="a deque in the checkpoint, a list now"):
        manager(objects={"recent": []}).restore()
