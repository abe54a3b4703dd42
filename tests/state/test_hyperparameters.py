"""A script that builds its optimizer, scheduler or flags otherwise than the saved run did."""

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn, optim
from torch.optim import lr_scheduler as lr

from safeckpt.errors import CheckpointWarning, MismatchError
from tests.state.epoch_scripts import batches
from tests.state.jobs import bits, mlp, train

SCHEDULES = {
    "none": lambda o: None,
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda step: 0.9**step),
    "warm-up from zero": lambda o: lr.LambdaLR(o, lambda step: min(step / 6, 1)),
    "StepLR": lambda o: lr.StepLR(o, 2, 0.5),
    "LinearLR": lambda o: lr.LinearLR(o, 0.1, 1, 6),
    "warm-up, then cosine": lambda o: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1, 1, 5), lr.CosineAnnealingLR(o, 10)], [5]
    ),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, o.defaults["lr"], total_steps=20),
}


def build(schedule=SCHEDULES["none"], **options):
    model = mlp()
    optimizer = optim.AdamW(model.parameters(), **options)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def rates(run, steps):
    found = []
    for _ in range(steps):
        found.append(float(run["optimizer"].param_groups[0]["lr"]))
        train(**run)
    return found


def saved(manager, run, steps=3):
    ckpt = manager(**run)
    train(**run, steps=steps)
    ckpt.save(steps)
    return run


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_checkpoints_rate_wins_with_a_warning_on_every_requeue(manager, name):
    first = saved(manager, build(SCHEDULES[name], lr=0.01))
    for _ in range(2):
        run = build(SCHEDULES[name], lr=0.003)
        ckpt = manager(**run)
        with pytest.warns(CheckpointWarning, match=r"(?s)lr: .* now.*new_hyperparameters=True"):
            ckpt.restore()
        assert rates(run, 3) == rates(first, 3)
        ckpt.save()


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.slow
def test_a_new_rate_holds_and_is_applied_once_however_many_requeues(manager, name, steps, kind):
    first = saved(manager, build(SCHEDULES[name], lr=kind(0.01)), steps)
    found = []
    for requeue in range(3):
        run = build(SCHEDULES[name], lr=kind(0.003))
        ckpt = manager(**run)
        ckpt.restore(new_hyperparameters=requeue < 2)
        if not requeue:
            moments = [list(each["optimizer"].state.values()) for each in (run, first)]
            assert bits(moments[0]) == bits(moments[1])
        found += rates(run, 2)
        ckpt.save()
    from_the_start = rates(build(SCHEDULES[name], lr=kind(0.003)), steps + 6)[steps:]
    assert found == pytest.approx(from_the_start, rel=1e-5)


@pytest.mark.parametrize("name", SCHEDULES)
def test_new_hyperparameters_changes_no_bit_if_the_script_is_the_same(manager, name):
    first, run = saved(manager, build(SCHEDULES[name])), build(SCHEDULES[name])
    manager(**run).restore(new_hyperparameters=True)
    assert bits(run) == bits(first)


def test_a_new_t_max_gives_way_unless_asked_for(manager):
    saved(manager, build(lambda o: lr.CosineAnnealingLR(o, 10)))
    run = build(lambda o: lr.CosineAnnealingLR(o, 40))
    ckpt, scheduler = manager(**run), run["scheduler"]
    with pytest.warns(CheckpointWarning, match="scheduler.T_max: 10 in the checkpoint, 40 now"):
        ckpt.restore()
    assert (scheduler.T_max, scheduler.last_epoch) == (10, 3)
    ckpt.restore(new_hyperparameters=True)
    assert (scheduler.T_max, scheduler.last_epoch) == (40, 3)


def test_new_settings_of_nested_schedulers_hold(manager):
    def schedule(milestones, length):
        return lambda o: lr.SequentialLR(
            o, [lr.LinearLR(o), lr.MultiStepLR(o, milestones)], [length]
        )

    saved(manager, build(schedule([2], 4)))
    run = build(schedule([1, 3], 6))
    manager(**run).restore(new_hyperparameters=True)
    assert rates(run, 8) == pytest.approx(rates(build(schedule([1, 3], 6)), 11)[3:])


def test_only_the_settings_that_the_script_changed_are_replaced(manager):
    first = build(SCHEDULES["OneCycleLR"], weight_decay=0.1)
    ckpt, then = manager(**first), first["optimizer"].param_groups[0]
    train(**first, steps=3)
    then["eps"] = 1e-3
    ckpt.save()
    run = build(SCHEDULES["OneCycleLR"], weight_decay=0.2, betas=(0.9, 0.5))
    manager(**run).restore(new_hyperparameters=True)
    now = run["optimizer"].param_groups[0]
    assert (now["weight_decay"], now["eps"], now["betas"]) == (0.2, 1e-3, (then["betas"][0], 0.5))


def test_a_plateaus_reductions_carry_over_to_a_new_rate(manager):
    first = build(lambda o: lr.ReduceLROnPlateau(o, patience=0, factor=0.5), lr=0.1)
    ckpt = manager(**first)
    for loss in (1, 2, 3):
        first["scheduler"].step(loss)
    ckpt.save()
    run = build(lambda o: lr.ReduceLROnPlateau(o, patience=4, factor=0.5), lr=0.4)
    manager(**run).restore(new_hyperparameters=True)
    assert run["optimizer"].param_groups[0]["lr"] == pytest.approx(0.1)
    assert (run["scheduler"].best, run["scheduler"].patience) == (1, 4)


def test_a_group_added_in_training_follows_the_new_rate(manager):
    def fresh(rate):
        model = mlp()
        return model, optim.Adam([{"params": model[3].parameters(), "lr": rate}])

    model, optimizer = fresh(0.1)
    ckpt = manager(model=model, optimizer=optimizer)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
    ckpt.save()
    for _ in range(2):
        model, optimizer = fresh(0.5)
        ckpt = manager(model=model, optimizer=optimizer)
        ckpt.restore(new_hyperparameters=True)
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.5, 0.05])
        ckpt.save()


def test_flags_that_the_script_now_builds_otherwise_give_way_unless_asked_for(manager):
    model, heat = mlp(), nn.Parameter(torch.ones(()))
    ckpt = manager(model=model, objects={"heat": heat})
    model[3].bias.requires_grad = False  # frozen in training
    ckpt.save()

    def flags(**options):
        model, heat = mlp(), nn.Parameter(torch.ones(()), requires_grad=False)
        model[0].weight.requires_grad = False
        ckpt = manager(model=model, objects={"heat": heat})
        ckpt.restore(**options)
        ckpt.save()
        return [each.requires_grad for each in (model[0].weight, heat, model[3].bias)]

    expected = r"(?s)model.0.weight.requires_grad: True in the checkpoint, False now.*heat"
    with pytest.warns(CheckpointWarning, match=expected):
        assert flags() == [True, True, False]
    assert flags(new_hyperparameters=True) == flags() == [False, False, False]


def test_parameters_may_join_and_leave_a_group_only_with_new_hyperparameters(manager):
    model = mlp()
    old = optim.Adam(model[:2].parameters())
    saved(manager, {"model": model, "optimizer": old})
    other = mlp()
    new = optim.Adam(other[1:].parameters())
    ckpt = manager(model=other, optimizer=new)
    with pytest.raises(MismatchError, match=r"model\.3\.bias is in group 0 now only"):
        ckpt.restore()
    ckpt.restore(new_hyperparameters=True)
    assert len(new.state) == 2
    assert bits(new.state[other[1].weight]) == bits(old.state[model[1].weight])
    train(other, new)


def test_whoever_holds_a_group_or_a_tensor_rate_still_holds_the_real_one(manager):
    first = saved(manager, build(SCHEDULES["StepLR"], lr=torch.tensor(0.01)))
    rate = torch.tensor(0.01)
    run = build(SCHEDULES["StepLR"], lr=rate)
    group = run["optimizer"].param_groups[0]
    manager(**run).restore()
    assert run["optimizer"].param_groups[0] is group and group["lr"] is rate
    assert rate == first["optimizer"].param_groups[0]["lr"] == 0.005


def test_a_new_rate_holds_in_the_middle_of_an_epoch(manager):
    def run(rate, stop):
        objects, loader, seen = build(SCHEDULES["LambdaLR"], lr=rate), batches(), []
        ckpt = manager(**objects, loader=loader)
        ckpt.restore(new_hyperparameters=True)
        for _ in loader.epochs(2):
            objects["scheduler"].step()
            for _ in loader:
                seen += objects["scheduler"].get_last_lr()
                if len(seen) == stop:
                    ckpt.save()
                    return seen
        return seen

    with pytest.warns(UserWarning, match="before `optimizer.step"):
        assert run(1.0, 2) + run(2.0, 3) == pytest.approx([0.9, 0.9, 1.8, 1.8, 1.62])


def test_settings_may_come_from_omegaconf(manager):
    def fresh():
        config, model = OmegaConf.create({"betas": [0.8, 0.9], "milestones": [4]}), mlp()
        optimizer = optim.Adam([{"params": model.parameters(), "betas": config.betas}])
        parts = [lr.LinearLR(optimizer), lr.StepLR(optimizer, 1)]
        scheduler = lr.SequentialLR(optimizer, parts, config.milestones)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    first, run = saved(manager, fresh()), fresh()
    manager(**run).restore()
    assert rates(run, 3) == rates(first, 3)
    assert run["optimizer"].param_groups[0]["betas"] == [0.8, 0.9]
