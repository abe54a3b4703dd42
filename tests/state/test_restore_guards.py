"""What a restore refuses, with nothing changed; ``skip``, other runs and rollbacks."""

import random

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

from safeckpt.errors import ConflictError, MismatchError
from tests.state.jobs import bits, loss_of, mlp, random_state, train
from tests.state.module_scripts import Noisy
from tests.state.optimizer_scripts import unfreeze


def build(model=None, optimizer=optim.Adam, **others):
    model = model or mlp()
    optimizer = optimizer(model.parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": lr.StepLR(optimizer, 2),
        "scaler": torch.amp.GradScaler("cpu"),
        "heat": torch.rand(2),
        "noise": torch.Generator(),
        "stats": {"sum": torch.rand(())},
        "own": Noisy(),
    } | others


def trained(manager, root="run", **options):
    run = build()
    ckpt = manager(root, objects=run, **options)
    train(run["model"], run["optimizer"], run["scheduler"], 3)
    run["own"].total, ckpt.extra["note"] = 7.0, "saved"
    run["noise"].manual_seed(5)
    return run, ckpt.save(3)


def model_with(change):
    model = mlp()
    change(model)
    return build(model)


def set_bias(model, tensor):
    model[1].bias = tensor


def with_scheduler(kind):
    run = build()
    return run | {"scheduler": kind(run["optimizer"], 2)}


MISFITS = {
    "model.4.weight: missing from the checkpoint": lambda: build(mlp().append(nn.Linear(2, 2))),
    "model.3.weight: only in the checkpoint": lambda: build(mlp()[:3]),
    r"model.3.weight: shape \(2, 6\) in the checkpoint, \(5, 6\) now": lambda: build(
        mlp()[:3].append(nn.Linear(6, 5))
    ),
    r"model.1.running_mean: shape \(6,\)": lambda: model_with(
        lambda model: model[1].register_buffer("running_mean", torch.ones(7))
    ),
    "model.0.bias: torch.float32 in the checkpoint, torch.float64 now": lambda: build(
        mlp().double()
    ),
    "model.1.bias: tied to 1.weight now": lambda: model_with(
        lambda model: set_bias(model, model[1].weight)
    ),
    "model.1.bias: expanded now": lambda: model_with(
        lambda model: set_bias(model, nn.Parameter(torch.ones(1).expand(6)))
    ),
    r"model.3.weight: shape \(2, 6\)": lambda: build(
        torch.jit.script(mlp()[:3].append(nn.Linear(6, 5)))
    ),
    "optimizer: Adam in the checkpoint, AdamW now": lambda: build(optimizer=optim.AdamW),
    "optimizer: model.3.bias is in group 0 in the checkpoint only": lambda: build(
        optimizer=lambda parameters: optim.Adam(list(parameters)[:-1])
    ),
    "optimizer: group 1 is missing from the checkpoint": lambda: build(
        optimizer=lambda parameters: optim.Adam([{"params": p} for p in parameters])
    ),
    "scheduler: StepLR in the checkpoint, CosineAnnealingLR now": lambda: with_scheduler(
        lr.CosineAnnealingLR
    ),
    "scaler: enabled in the checkpoint, disabled now": lambda: build(
        scaler=torch.amp.GradScaler("cpu", enabled=False)
    ),
    r"heat: shape \(2,\) in the checkpoint": lambda: build(heat=torch.rand(3)),
    "heat: a tensor in the checkpoint, a module now": lambda: build(heat=nn.ReLU()),
    "noise: another kind of generator": lambda: build(noise=random.Random()),
    "stats: a dict in the checkpoint, a list now": lambda: build(stats=[]),
    "ema: only in the manager": lambda: build(ema=mlp()),
    "stats.ema: only in the manager": lambda: build(stats={"ema": mlp()}),
    "own: only in the checkpoint": lambda: {k: v for k, v in build().items() if k != "own"},
}


@pytest.mark.parametrize("message", MISFITS)
def test_what_does_not_fit_is_named_and_nothing_is_changed(manager, message):
    trained(manager)
    run = MISFITS[message]()
    ckpt = manager(objects=run)
    before, drawn = bits(run), random_state()
    with pytest.raises(MismatchError, match=f"(?s){message}.*Nothing was changed"):
        ckpt.restore()
    assert (random_state(), bits(run), ckpt.extra, ckpt.global_step) == (drawn, before, {}, 0)


def test_a_model_on_the_meta_device_is_told_to_materialise(manager):
    manager(model=mlp()).save()
    with pytest.raises(MismatchError, match="to_empty"):
        manager(model=mlp().to("meta")).restore()


def test_a_lazy_module_takes_no_other_dtype_in_silence(manager):
    manager(model=nn.Linear(2, 2).double()).save()
    with pytest.raises(MismatchError, match=r"torch\.float64 in the checkpoint"):
        manager(model=nn.LazyLinear(2)).restore()


def test_lbfgs_refuses_its_parameters_in_another_order(manager):
    model = mlp()
    manager(model=model, optimizer=optim.LBFGS(model.parameters())).save()
    with pytest.raises(MismatchError, match="in the saved order"):
        manager(model=model, optimizer=optim.LBFGS(list(model.parameters())[::-1])).restore()


def test_an_added_group_with_a_function_of_its_own_must_be_added_before_the_restore(manager):
    def fresh():
        model = mlp()
        optimizer = optim.Adam(model[1:].parameters())
        scheduler = lr.LambdaLR(optimizer, lambda step: 1)
        return manager(model=model, optimizer=optimizer, scheduler=scheduler), model, scheduler

    def add(model, scheduler):
        scheduler.optimizer.add_param_group({"params": model[0].parameters(), "initial_lr": 1})
        scheduler.base_lrs.append(1)
        scheduler.lr_lambdas.append(lambda step: 2)

    ckpt, *parts = fresh()
    add(*parts)
    ckpt.save()
    ckpt, model, scheduler = fresh()
    with pytest.raises(MismatchError, match="add the group and its function before restore"):
        ckpt.restore()
    add(model, scheduler)
    ckpt.restore()
    train(model, scheduler.optimizer, scheduler)
    assert scheduler.get_last_lr() == [0.001, 2]


def test_an_object_that_rejects_its_state_is_named_before_the_others_change(manager):
    class Picky(Noisy):
        def load_state_dict(self, state):
            self.total = state["sum"]

    trained(manager)
    run = build(own=Picky())
    before = bits(run)
    with pytest.raises(MismatchError, match=r'(?s)own does not take .*KeyError.*skip=\["own"\]'):
        manager(objects=run).restore()
    assert bits(run) == before


@pytest.mark.parametrize("name", [*build(), "rng", "extra", "global_step"])
def test_what_is_skipped_stays_and_the_rest_comes_back(manager, name):
    def parts(run, ckpt, drawn):
        return {k: bits(v) for k, v in run.items()} | {
            "rng": drawn,
            "extra": dict(ckpt.extra),
            "global_step": ckpt.global_step,
        }

    first, saved = trained(manager)
    drawn = random_state()
    expected = {k: bits(v) for k, v in first.items()}
    expected |= {"rng": drawn, "extra": {"note": "saved"}, "global_step": 3}
    run = build()
    ckpt = manager(objects=run)
    ckpt.extra["mine"] = 1
    expected[name] = parts(run, ckpt, None)[name] if name != "rng" else random_state()
    assert ckpt.restore(skip=[name]) == saved
    assert parts(run, ckpt, random_state()) == expected


def test_an_object_that_only_one_side_has_can_be_skipped(manager):
    first, _ = trained(manager)
    model, ema = mlp(), mlp()
    before = bits(ema)
    manager(model=model, objects={"ema": ema}).restore(skip=["ema", *list(first)[1:]])
    assert (bits(model), bits(ema)) == (bits(first["model"]), before)


def test_a_misspelt_skip_is_an_error(manager):
    trained(manager)
    with pytest.raises(MismatchError, match=r"skip names 'optimiser'.*optimizer"):
        manager(objects=build()).restore(skip="optimiser")


def test_skipping_a_reshaped_model_does_not_let_its_moments_in(manager):
    trained(manager)
    run = build(mlp()[:3].append(nn.Linear(6, 5)))
    with pytest.raises(MismatchError, match=r"the state of model\.3\.weight has shape"):
        manager(objects=run).restore(skip="model")


def test_a_run_starts_from_another_and_then_survives_a_requeue(manager, tmp_path):
    source, _ = trained(manager, "pretraining", config={"task": "a"})
    skip = ["config", "global_step", "optimizer", "scheduler"]

    def start():
        run = build()
        ckpt = manager("tuning", objects=run, config={"task": "b"})
        assert ckpt.restore() or ckpt.restore(tmp_path / "pretraining", skip=skip)
        return run, ckpt

    run, ckpt = start()
    assert bits(run["model"]) == bits(source["model"])
    assert ckpt.global_step == 0 and not run["optimizer"].state
    train(run["model"], run["optimizer"])
    ckpt.save(1)
    again, ckpt = start()
    assert ckpt.global_step == 1 and bits(again) == bits(run)


def test_restoring_another_run_does_not_open_a_used_root(manager):
    _, other = trained(manager, "other")
    trained(manager)
    ckpt = manager(objects=build())
    ckpt.restore(other)
    with pytest.raises(ConflictError):
        ckpt.save()


def test_a_rollback_undoes_everything_since_and_can_be_repeated(manager):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = optim.Adam(list(model[1:].named_parameters()))
    scheduler = lr.LambdaLR(optimizer, lambda step: 0.9**step)
    ckpt = manager(model=model, optimizer=optimizer, scheduler=scheduler)
    ckpt.save()
    extra, ends = ckpt.extra, []
    start = bits([model, optimizer, scheduler, extra]), random_state()
    for _ in range(3):
        unfreeze(model[0], optimizer, scheduler)
        train(model, optimizer, scheduler, 2)
        loss_of(model).backward()
        extra["spike"] = True
        model.eval()
        ends.append(bits([model, optimizer, scheduler]))
        ckpt.save(2)
        ckpt.restore(0)
        assert (bits([model, optimizer, scheduler, extra]), random_state()) == start
        assert all(parameter.grad is None for parameter in model.parameters())
    assert ends[0] == ends[1] == ends[2]


def test_a_rollback_from_inside_inference_mode_leaves_a_state_that_trains(manager):
    model = mlp()
    model.register_buffer("count", torch.zeros(()))
    optimizer = optim.Adam(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer)
    train(model, optimizer)
    loss_of(model).backward()
    ckpt.save()

    def finish():
        loss_of(model).backward()
        optimizer.step()
        return bits([model, optimizer])

    expected = finish()
    with torch.inference_mode():
        model.count = model.count + 1
        ckpt.restore()
    assert finish() == expected
