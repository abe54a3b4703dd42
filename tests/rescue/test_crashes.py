"""``save_on_error``: the state of a finished step, or nothing and the reason."""

import errno
import json

import numpy as np
import pytest
import torch
from torch import nn

import safeckpt
from safeckpt import CheckpointManager
from safeckpt.cli import main
from safeckpt.storage.local import LocalStore
from tests.rescue import crashes
from tests.rescue.crashes import Crash
from tests.state.jobs import bits


@pytest.mark.parametrize("point", crashes.POINTS)
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("every", [1, 2])
def test_a_crash_anywhere_resumes_with_the_same_bits(tmp_path, point, scale, every):
    crashes.check(tmp_path, point, 9, every=every, scale=scale)


@pytest.mark.parametrize("zeroing", ["before", "in place"])
@pytest.mark.parametrize(("point", "at"), [("loading", 6), ("backward", 6), ("backward", 5)])
def test_however_gradients_are_zeroed_and_at_the_end_of_an_epoch(tmp_path, zeroing, point, at):
    crashes.check(tmp_path, point, at, every=2, zeroing=zeroing)


def crash_after_a_step(root, then, model=None, **options):
    """``then`` gets the model and the optimizer. Returns the steps in the root."""
    model = model or nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    manager = safeckpt.CheckpointManager(
        root, model=model, optimizer=optimizer, save_on_error=True, **options
    )
    with pytest.raises(Crash), manager:
        manager.restore()
        sum(each.sum() for each in model.parameters()).backward()
        optimizer.step(), optimizer.zero_grad(), manager.step()
        then(model, optimizer)
        raise Crash
    return [each.step for each in safeckpt.checkpoints(root)]


def nothing(*_):
    pass


@pytest.mark.parametrize(
    ("then", "why"),
    [
        (lambda m, o: o.step(), "optimizer has begun a step"),
        (lambda m, o: o.step(lambda: 0), "optimizer has begun a step"),
        (lambda m, o: m.weight.detach()[0, 0].add_(1), "model.weight has changed"),
        (lambda m, o: m.weight.data.mul_(2), "model.weight has changed"),
        (lambda m, o: setattr(m.bias, "data", m.bias.data.clone()), "model.bias has changed"),
        (lambda m, o: m.add_module("head", nn.Linear(1, 1)), "model has got other parts"),
        (lambda m, o: o.state[m.bias]["exp_avg"].data.mul_(2), "the state of optimizer has"),
        (lambda m, o: o.state[m.bias].update(history=[1]), "the state of optimizer has"),
        (lambda m, o: o.state.clear(), "the state of optimizer has changed"),
        (lambda m, o: o.state[m.bias]["exp_avg"].zero_(), "the state of optimizer has changed"),
    ],
)
def test_in_doubt_nothing_is_saved_and_the_log_says_why(tmp_path, caplog, then, why):
    assert crash_after_a_step(tmp_path, then) == []
    assert f"Nothing was saved after the error: {why}" in caplog.text


def test_a_closure_that_raises_has_changed_nothing(tmp_path):
    def closure():
        raise Crash

    assert crash_after_a_step(tmp_path, lambda _, optimizer: optimizer.step(closure=closure)) == [1]


def test_a_large_tensor_that_the_step_has_written_to_is_a_doubt(tmp_path, caplog):
    queue = {"keys": torch.zeros(1 << 20)}
    assert crash_after_a_step(tmp_path / "a", nothing, objects={"queue": queue}) == [1]
    write = lambda *_: queue["keys"][:1].add_(1)  # noqa: E731
    assert crash_after_a_step(tmp_path / "b", write, objects={"queue": queue}) == []
    assert "a tensor of queue has changed" in caplog.text


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"model": nn.Sequential(nn.Embedding(3, 2, max_norm=1))}, "model.0 has a max_norm"),
        ({"objects": {"replay": [np.zeros(1 << 20)]}}, "replay is too large"),
    ],
)
def test_what_rules_out_any_rescue_is_said_at_the_first_step(tmp_path, options, why):
    with pytest.warns(safeckpt.CheckpointWarning, match=why):
        assert crash_after_a_step(tmp_path, nothing, **options) == []


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("turned", torch.zeros(2, 3).T)
        self.calls = [0]

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def test_a_rescue_holds_what_a_save_at_that_step_would_and_leaves_the_objects_alone(tmp_path):
    generator, counter, counts = np.random.default_rng(0), torch.zeros(1), {"a": np.zeros(2)}
    objects = {"generator": generator, "counter": counter, "counts": counts}

    def go_on(model, optimizer):
        model.replaced, optimizer.param_groups[0]["lr"] = model.replaced + 1, 5.0
        model.turned.add_(1), model.calls.append(1), model.eval(), model.bias.requires_grad_(False)
        generator.random(), counter.add_(1), counts["a"].fill(1), torch.rand(1)
        model.weight.grad = torch.ones(2, 2)

    torch.manual_seed(0)
    crash_after_a_step(tmp_path / "a", nothing, Counting(), objects=objects, save_every=1)
    torch.manual_seed(0)
    crash_after_a_step(tmp_path / "b", go_on, model := Counting(), objects=objects)
    saved, rescued = (safeckpt.checkpoints(tmp_path / name) for name in "ab")
    assert len(saved) == 1
    assert bits(rescued[0].load()) == bits(saved[0].load())
    assert main(["diff", saved[0].path, rescued[0].path]) == 0
    assert (model.replaced, model.training, model.bias.requires_grad) == (1, False, False)
    safeckpt.CheckpointManager(tmp_path / "b", model=(model := Counting())).restore(
        skip=["optimizer", *objects]
    )
    assert (model.training, model.bias.requires_grad, model.weight.grad) == (True, True, None)


class WarmingUp(torch.optim.Optimizer):
    count = 0

    def step(self, model):
        assert isinstance(model, nn.Module)

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}


def test_an_optimizers_own_entries_numpys_memory_and_a_shrunk_buffer_are_the_steps(tmp_path):
    model, array = Counting(), np.zeros(100_000)
    optimizer, replay = WarmingUp(model.parameters(), {}), [torch.from_numpy(array)]
    objects = {"model": model, "optimizer": optimizer, "replay": replay}
    with (
        pytest.raises(Crash),
        safeckpt.CheckpointManager(tmp_path, objects=objects, save_on_error=True) as ckpt,
    ):
        for _ in range(2):
            model.turned.data = model.turned.data[:-1]
            optimizer.step(model), ckpt.step()
        optimizer.count = array[0] = 1
        raise Crash
    state = safeckpt.open_checkpoint(tmp_path).load()
    assert (state["optimizer"]["count"], state["replay"][0][0]) == (0, 0)
    assert state["model"]["turned"].shape == (1, 2)


def test_gradients_that_a_gan_leaves_in_its_critic_are_kept(tmp_path):
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (critic, maker)]
    objects = {"maker": maker, "critic": critic, "optimizers": optimizers}
    manager = safeckpt.CheckpointManager(tmp_path, objects=objects, save_on_error=True)
    with pytest.raises(Crash), manager:
        for optimizer in optimizers:
            optimizer.zero_grad()
            critic(maker(torch.ones(2))).sum().backward()
            optimizer.step()
        manager.step()
        pending = critic.weight.grad
        critic.zero_grad()
        raise Crash
    manager.restore()
    assert torch.equal(critic.weight.grad, pending)


def test_a_rescue_that_fails_leaves_the_exception_as_it_is(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    assert not crash_after_a_step(
        tmp_path, lambda *_: monkeypatch.setattr(LocalStore, "write", fail)
    )
    assert "Read-only file system" in caplog.text


def test_a_callback_that_prepares_each_save_is_a_doubt(tmp_path, caplog):
    class Preparing(safeckpt.Callback):
        def before_save(self, manager):
            manager.extra.pop("count", None)  # which changes nothing, but might have at the step

    assert crash_after_a_step(tmp_path, nothing, callbacks=Preparing()) == []
    assert "before_save sets extra" in caplog.text


def test_a_write_through_data_to_a_third_of_a_weight_is_seen(tmp_path):
    def merge(model, _):
        model.weight.data[:16] += 1

    assert crash_after_a_step(tmp_path, merge, model=nn.Linear(2, 48)) == []


def test_pending_gradients_that_are_added_to_through_data_are_seen(tmp_path):
    model = nn.Linear(2, 2)
    with pytest.raises(Crash), CheckpointManager(tmp_path, model=model, save_on_error=True) as ckpt:
        model(torch.ones(2)).sum().backward()
        ckpt.step()
        model.weight.grad.data.add_(1)
        raise Crash
    assert safeckpt.checkpoints(tmp_path) == []


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.step, self.state_dict = inner.step, inner.state_dict


@pytest.mark.parametrize("clears", [False, True])
def test_an_optimizer_that_gives_anothers_state_dict(tmp_path, clears):
    model = nn.Linear(2, 2)
    inner = torch.optim.Adam(model.parameters(), 0.5)
    inner.register_state_dict_post_hook(lambda o, state: state | {"rate": o.param_groups[0]["lr"]})
    ckpt = CheckpointManager(tmp_path, model=model, optimizer=Wrapper(inner), save_on_error=True)
    with pytest.raises(Crash), ckpt:
        model(torch.ones(2)).sum().backward()
        inner.step(), inner.zero_grad(), ckpt.step()
        inner.param_groups[0]["lr"] = 0.1
        inner.state[model.bias]["exp_avg"].zero_() if clears else None
        raise Crash
    saved = [each.load("optimizer") for each in safeckpt.checkpoints(tmp_path)]
    assert [(s["param_groups"][0]["lr"], s["rate"]) for s in saved] == [(0.5, 0.5)] * (not clears)


def test_a_rescue_is_marked_and_pushes_no_ordinary_checkpoint_out(tmp_path, capsys):
    keep = {"keep_last": 2, "keep_full": 1}
    for _ in range(2):
        crash_after_a_step(tmp_path, nothing, save_every=1, **keep)
    assert crash_after_a_step(tmp_path, nothing, **keep) == [1, 2, 3]
    assert crash_after_a_step(tmp_path, nothing, **keep) == [1, 2, 4]
    main(["list", "--json", str(tmp_path)])
    traits = [(each["rescue"], each["slim"]) for each in json.loads(capsys.readouterr().out)]
    assert traits == [(False, True), (False, False), (True, False)]
    assert crash_after_a_step(tmp_path, nothing, save_every=1, **keep) == [2, 5]
