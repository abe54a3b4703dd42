import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

import safeckpt
from safeckpt import CheckpointManager
from safeckpt.storage.local import LocalStore


class Projected(torch.optim.SGD):
    """As GaLore does, it puts an object into its state at its first step."""

    def step(self):
        self.state[self.param_groups[0]["params"][0]]["projector"] = lambda: None


def refuse(*arguments):
    raise OSError(errno.EACCES, "Permission denied")


@pytest.mark.parametrize("save_every", [None, 1000, "6h"])
def test_an_unwritable_root_shows_at_the_first_step(tmp_path, monkeypatch, save_every):
    monkeypatch.setattr(LocalStore, "write", refuse)
    ckpt = CheckpointManager(tmp_path, save_every=save_every)
    with pytest.raises(PermissionError, match=f"{tmp_path} cannot be written.*another root"):
        if save_every:
            ckpt.step()
        with ckpt:
            ckpt.step()
    assert ckpt.global_step == 1


@pytest.mark.parametrize(("accumulation", "found_at"), [(1, 2), (2, 2), (8, 8)])
def test_unstorable_optimizer_state_shows_as_soon_as_it_exists(tmp_path, accumulation, found_at):
    model = torch.nn.Linear(2, 2)
    optimizer = Projected(model.parameters())
    ckpt = CheckpointManager(tmp_path, model=model, optimizer=optimizer, save_every=1000)
    with pytest.raises(safeckpt.UnsupportedTypeError, match="projector"):
        for step in range(1, 20):
            if not step % accumulation:
                optimizer.step()
            ckpt.step()
    assert ckpt.global_step == found_at


def test_other_unstorable_state_does_not_wait_for_the_optimizer(tmp_path):
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    ckpt = CheckpointManager(tmp_path, optimizer=optimizer, save_every=1000)
    ckpt.step()
    ckpt.extra["hook"] = lambda: None
    with pytest.raises(safeckpt.UnsupportedTypeError, match="hook"):
        ckpt.step()


def test_a_program_that_may_never_save_only_gets_log_lines(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(LocalStore, "write", refuse)
    ckpt = CheckpointManager(tmp_path)
    ckpt.extra["hook"] = lambda: None
    for _ in range(5):
        ckpt.step()
    root, state = caplog.messages
    assert "cannot be written" in root and "hook" in state


def test_state_that_is_not_there_yet_gives_a_warning_and_training_goes_on(tmp_path):
    late = SimpleNamespace(state_dict=lambda: late.state, load_state_dict=print)
    ckpt = CheckpointManager(tmp_path, objects={"late": late}, save_every=3)
    ckpt.step()
    with pytest.warns(safeckpt.CheckpointWarning, match="would fail.*AttributeError"):
        ckpt.step()
    late.state = {}
    ckpt.step()
    assert safeckpt.open_checkpoint(tmp_path).step == 3


def test_a_root_that_allows_no_deletion_is_no_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "remove", refuse)
    CheckpointManager(tmp_path, save_every=1000).step()
    assert len([name for name in os.listdir(tmp_path) if "probe" in name]) == 1


def test_it_leaves_no_file_draws_nothing_and_calls_no_callback(tmp_path):
    calls = []

    class Drawing(safeckpt.Callback):
        def state_dict(self):
            calls.append("captured")
            return {"drawn": torch.rand(1)}

        def load_state_dict(self, state):
            pass

        def before_save(self, manager):
            calls.append("callback")

    ckpt = CheckpointManager(tmp_path, objects={"d": Drawing()}, callbacks=Drawing(), save_every=99)
    before = torch.get_rng_state()
    for _ in range(9):
        ckpt.step()
    assert calls == ["captured"] and torch.equal(torch.get_rng_state(), before)
    assert os.listdir(tmp_path) == [".safeckpt.lock"]


@pytest.mark.parametrize(
    ("options", "saved", "free", "message"),
    [
        ({"keep_last": 3}, 0, 3.9, r"room for 3\.9 MB.*needs 4\.0 MB: 4 at once, of 1\.0 MB"),
        ({"keep_last": 3}, 0, 4.1, None),
        ({"keep_last": 3}, 3, 1.1, None),
        ({"keep_last": 3}, 3, 0.9, r"room for 3\.9 MB"),
        ({"keep_best": 2, "monitor": "loss", "mode": "min"}, 0, 3.9, "4 at once"),
        ({"keep_last": 9, "incremental": True}, 0, 2.5, None),
        ({}, 2, 0.9, r"needs 1\.0 MB"),
    ],
)
def test_a_disk_too_small_for_retention_gives_both_sizes(
    tmp_path, monkeypatch, options, saved, free, message
):
    model = torch.nn.Linear(500, 500, bias=False).requires_grad_(False)
    ckpt = CheckpointManager(tmp_path, model=model, save_every=1000, **options)
    for step in range(saved):
        ckpt.save(step)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e9, free=free * 1e6))
    ckpt.step()
    if message is None:
        ckpt.step()  # where a warning is an error
        return
    with pytest.warns(safeckpt.CheckpointWarning, match=message):
        ckpt.step()


def test_it_moves_no_generator_and_starts_no_loader(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def later_draws(steps):
        ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
        loader = StatefulDataLoader(range(9), batch_size=9, shuffle=True, generator=theirs)
        drawing = SimpleNamespace(
            state_dict=lambda: {"x": torch.rand(1, generator=ours)}, load_state_dict=print
        )
        objects = {"g": ours, "drawing": drawing, "second_phase": loader}
        ckpt = CheckpointManager(tmp_path, objects=objects, save_every=99)
        for _ in range(steps):
            ckpt.step()
        return [torch.rand(1, generator=ours).item(), *(b.tolist() for b in [*loader, *loader])]

    assert later_draws(3) == later_draws(0)
