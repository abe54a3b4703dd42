"""What a save refuses, what it warns of, and what it leaves alone."""

import copy
import warnings

import pytest
import torch
from torch import nn, optim

import safeckpt
from safeckpt.errors import CheckpointWarning, NonFiniteError
from tests.state.epoch_scripts import batches
from tests.state.jobs import bits, loss_of, mlp, random_state, train

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("model/1.running_mean", NAN),
        ("model/0.weight", NAN),
        ("model/0.weight", -INF),
        ("optimizer/state/model.0.bias/exp_avg", NAN),
        ("optimizer/state/model.0.bias/exp_avg_sq", INF),
        ("nets.critic/1.running_var", NAN),
        ("heat", INF),
        ("optimizer/~/parameters/#0.0", NAN),
    ],
)
def test_a_dead_state_is_named_and_never_replaces_a_good_one(
    manager, tmp_path, place, value, background
):
    model, critic, heat, loose = mlp(), mlp(), *(nn.Parameter(torch.ones(2)) for _ in "ab")
    optimizer = optim.Adam([*model.parameters(), loose])
    objects = {"nets": {"critic": critic}, "heat": heat}
    ckpt = manager(model=model, optimizer=optimizer, objects=objects, keep_last=1)
    train(model, optimizer)
    good, before = ckpt.save(1), bits([model, optimizer, objects, loose])
    moments = optimizer.state[model[0].bias]
    tensors = {"1.running_mean": model[1].running_mean, "0.weight": model[0].weight, **moments}
    tensors |= {"1.running_var": critic[1].running_var, "heat": heat, "#0.0": loose}
    tensors[place.rpartition("/")[2]].data.view(-1)[1] = value
    with pytest.raises(NonFiniteError, match=f"{place}: 1 (NaN|infinite) of"):
        (ckpt.async_save if background else ckpt.save)(2)
        ckpt.wait()
    assert safeckpt.checkpoints(tmp_path / "run") == [good]
    ckpt.restore()
    assert bits([model, optimizer, objects, loose]) == before


@pytest.mark.parametrize(
    "dtype",
    [torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.float8_e5m2],
)
def test_the_guard_tells_large_values_from_dead_ones_in_every_dtype(manager, dtype):
    largest = torch.finfo(dtype).max
    values = torch.tensor([largest, largest, -largest], dtype=torch.float64)
    model = nn.ParameterList([nn.Parameter(values.to(dtype))])
    ckpt = manager(model=model)
    ckpt.save()
    for value in (NAN, INF):
        model[0].data = torch.tensor([1.0, value, 2.0]).to(dtype)
        with pytest.raises(NonFiniteError, match="model/0"):
            ckpt.save()


def test_a_nan_in_a_sparse_buffer_is_found(manager):
    model = nn.Module()
    model.register_buffer("edges", torch.tensor([0, NAN]).to_sparse())
    with pytest.raises(NonFiniteError, match="model/edges"):
        manager(model=model).save()


def marked():
    model = mlp()
    model.register_buffer("unmeasured", torch.full((3,), NAN))
    for name, size in (("mask", 4), ("large_mask", 2000)):
        mask = torch.full((size, size), -INF).triu(1)
        model.register_parameter(name, nn.Parameter(mask, requires_grad=False))
    model.transitions = nn.Parameter(torch.tensor([[0.5, -INF], [0.1, 0.2]]))
    return model


@pytest.mark.parametrize("background", [False, True])
def test_a_nan_or_an_infinity_that_the_script_built_in_is_saved(manager, background):
    model, bound = marked(), nn.Parameter(torch.tensor([INF, 1.0]), requires_grad=False)
    ckpt = manager(model=model, objects={"bound": bound})
    model.transitions.data -= 0.1
    model.unmeasured = torch.tensor([NAN, 2.0, NAN])
    (ckpt.async_save if background else ckpt.save)()
    again = marked()
    ckpt = manager(model=again, objects={"bound": bound})
    ckpt.restore()
    assert bits(again) == bits(model)
    assert bits(ckpt.save().load("model")) == bits(model.state_dict())


@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        ("mask", 0, -INF),
        ("mask", 1, INF),
        ("mask", 1, NAN),
        ("large_mask", -1, NAN),
        ("transitions", 0, -INF),
    ],
)
def test_a_new_dead_value_beside_built_in_ones_is_refused(manager, name, at, value):
    model = marked()
    ckpt = manager(model=model)
    getattr(model, name).data.view(-1)[at] = value
    with pytest.raises(NonFiniteError, match=f"model/{name}: 1 (NaN|infinite) of"):
        ckpt.save()


def test_a_built_in_nan_that_was_overwritten_comes_back_only_by_a_restore(manager):
    model = marked()
    ckpt = manager(model=model)
    first = ckpt.save(1)
    model.unmeasured[0] = 1
    ckpt.save(2)
    model.unmeasured[0] = NAN
    with pytest.raises(NonFiniteError, match="unmeasured: 1 NaN"):
        ckpt.save(3)
    ckpt.restore(first)
    assert ckpt.save(2).load("model")["unmeasured"].isnan().all()


@pytest.mark.parametrize("name", ["model/unmeasured", "level"])
def test_a_built_in_nan_that_a_restore_overwrote_is_no_longer_meant(manager, name):
    def build():
        model, level = marked(), nn.Parameter(torch.full((3,), NAN), requires_grad=False)
        tensor = level if name == "level" else model.unmeasured
        return manager(model=model, objects={"level": level}), tensor

    ckpt, tensor = build()
    tensor[0] = 1
    ckpt.save(1)
    ckpt, tensor = build()
    ckpt.restore()
    tensor[0] = NAN
    with pytest.raises(NonFiniteError, match=f"{name}: 1 NaN"):
        ckpt.save(2)


def test_a_built_in_nan_is_refused_once_its_parameter_trains(manager):
    model = mlp().requires_grad_(False)
    model[0].bias[0] = NAN
    ckpt = manager(model=model)
    ckpt.save(1)
    model.requires_grad_()
    with pytest.raises(NonFiniteError, match=r"model/0\.bias: 1 NaN"):
        ckpt.save(2)


def test_a_trainable_mask_may_have_a_name_that_ends_in_bias(manager):
    model = mlp()
    model.attn_bias = nn.Parameter(torch.full((3, 3), -INF).triu(1))
    assert manager(model=model).save()


def test_the_guard_works_under_an_autocast_to_another_dtype(manager):
    model = marked().half()
    with torch.autocast("cpu", torch.bfloat16):
        ckpt = manager(model=model)
        ckpt.save(1)
        model[0].bias.data[0] = NAN
        with pytest.raises(NonFiniteError, match=r"model/0\.bias"):
            ckpt.save(2)


def test_a_nan_in_a_trainable_parameter_is_never_taken_for_meant(manager):
    model = mlp()
    model[0].bias.data[0] = NAN
    with pytest.raises(NonFiniteError, match=r"model/0\.bias"):
        manager(model=model).save()


def test_nans_are_saved_in_extra_in_metrics_in_gradients_and_on_request(manager):
    model = mlp()
    model[0].bias.grad = torch.full((6,), INF)
    ckpt = manager(model=model)
    ckpt.extra.update(loss=NAN, losses=torch.tensor([NAN]))
    saved = ckpt.save(metrics={"loss": NAN})
    assert bits(saved.load("extra")) == bits(ckpt.extra)
    assert bits(saved.metrics) == bits({"loss": NAN})
    model[0].bias.data.fill_(NAN)
    saved = manager("other", model=model, allow_nonfinite=True).save()
    assert saved.load("model")["0.bias"].isnan().all()


def warnings_of(ckpt, step, saves=4):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        for _ in range(saves):
            step()
            ckpt.step()
            ckpt.save()
    return [str(each.message) for each in caught if each.category is CheckpointWarning]


def test_an_optimizer_of_another_copy_of_the_model_is_warned_of_once(manager):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    ckpt = manager(model=nn.DataParallel(copy.deepcopy(model)), optimizer=optimizer)
    (message,) = warnings_of(ckpt, lambda: train(model, optimizer))
    assert message.startswith("optimizer holds no parameter of anything that is registered")


@pytest.mark.parametrize("fault", ["zero rate", "no gradients", "rounded away"])
def test_weights_that_steps_do_not_move_are_warned_of_once(manager, fault):
    model = nn.DataParallel(mlp().bfloat16())
    nn.init.ones_(model.module[1].bias)
    rate = {"zero rate": 0, "no gradients": 0.1, "rounded away": 1e-20}[fault]
    optimizer = optim.SGD(model.parameters(), lr=rate)
    ckpt = manager(model=model, optimizer=optimizer)
    trained = copy.deepcopy(model) if fault == "no gradients" else model
    (message,) = warnings_of(ckpt, lambda: train(trained, optimizer))
    assert "no trainable parameter has changed" in message


def test_a_loader_that_the_loop_does_not_use_is_warned_of_once(manager):
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer, loader=batches())
    (message,) = warnings_of(ckpt, lambda: train(model, optimizer))
    assert "loader was never iterated" in message


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_rate_that_a_scheduler_holds_at_zero_gives_no_warning(manager, kind):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), lr=kind(0.1))
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 2))
    ckpt = manager(model=model, optimizer=optimizer, scheduler=scheduler)
    assert warnings_of(ckpt, lambda: train(model, optimizer, scheduler)) == []


def test_saves_with_no_optimizer_step_between_them_give_no_warning(manager):
    model = mlp()
    ckpt = manager(model=model, optimizer=optim.Adam(model.parameters()))
    assert warnings_of(ckpt, lambda: loss_of(model).backward()) == []


def test_an_optimizer_of_a_users_own_object_gives_no_warning(manager):
    class Agent:
        def __init__(self):
            self.net = mlp()
            self.state_dict, self.load_state_dict = self.net.state_dict, self.net.load_state_dict

    agent = Agent()
    optimizer = optim.Adam(agent.net.parameters())
    ckpt = manager(model=agent, optimizer=optimizer)
    assert warnings_of(ckpt, lambda: train(agent.net, optimizer)) == []


def test_a_save_touches_nothing(manager):
    model = mlp()
    model[0] = compiled = torch.compile(model[0], backend="eager")
    optimizer = optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)

    def everything():
        tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
        return bits([model, optimizer]), random_state(), [(id(t), t._version) for t in tensors]

    before = everything()
    manager(model=model, optimizer=optimizer).save()
    assert everything() == before
    assert model[0] is compiled and not optimizer.state


def test_a_compiled_model_is_not_compiled_again_after_a_save_or_a_restore(manager):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = nn.Sequential(torch.compile(nn.Sequential(nn.Linear(4, 2)), backend=backend))
    optimizer = optim.Adam(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer)
    for action in (ckpt.save, ckpt.restore, ckpt.save):
        train(model, optimizer)
        action()
    assert len(graphs) == 1


def test_just_the_dead_ones_are_named_among_many_tensors(manager):
    model = nn.ParameterList([torch.ones(5000 if at % 100 == 0 else 3) for at in range(600)])
    for at in (0, 257, 599):
        model[at].data[-1] = NAN
    with pytest.raises(NonFiniteError) as raised:
        manager(model=model).save()
    named = [line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:-1]]
    assert named == ["model/0", "model/257", "model/599"]


def test_parameters_are_guarded_under_whatever_keys_a_module_gives_them(manager):
    class Renaming(nn.Sequential):
        def state_dict(self):
            return {f"net.{key}": value for key, value in super().state_dict().items()}

    model = Renaming(*mlp())
    optimizer = optim.Adam(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer)
    assert warnings_of(ckpt, lambda: train(model, optimizer)) == []
    model[0].bias.data[0] = INF
    with pytest.raises(NonFiniteError, match=r"net\.0\.bias"):
        ckpt.save()
