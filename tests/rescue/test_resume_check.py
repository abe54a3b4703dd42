"""A resume compares its first steps with those that the saved run took."""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import safeckpt
from safeckpt import ResumeWarning
from safeckpt.state.digests import text_of
from safeckpt.storage.local import LocalStore
from tests.state.jobs import bits


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("scheduler", "the learning rate of optimizer (0.0083333 then, 0.05 now)"),
        ("set", "the batch from loader"),
        ("split", "the batch from loader"),
        ("prefetcher", "the batch from loader"),
        ("none", None),
    ],
)
def test_a_killed_job_warns_as_it_resumes(tmp_path, fault, named):
    def job(seed, *last):
        command = [sys.executable, Path(__file__).with_name("killed.py"), tmp_path, fault, *last]
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.run(command, capture_output=True, text=True, env=env)

    assert job("1", "15").returncode == -9
    resumed = job("2")
    assert resumed.returncode == 0
    assert resumed.stderr.count("ResumeWarning: ") == bool(named)
    assert not named or (named in resumed.stderr and "At step 11" in resumed.stderr)


def train(root, *, until=9, gain=1.0, size=2, draw=False, fingerprint=True, restore={}, **options):  # noqa: B006
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    samples = [
        {"x": x, "time": 0 if fingerprint else time.time()}
        for x in torch.arange(160.0).view(40, 4).sin()
    ]
    loader = safeckpt.DataLoader(samples, batch_size=size, shuffle=True, fingerprint=fingerprint)
    options = {"save_every": 5} | options
    ckpt = safeckpt.CheckpointManager(
        root, model=model, optimizer=optimizer, loader=loader, **options
    )
    ckpt.restore(**restore)
    if draw:
        torch.rand(1)
    for batch in loader:
        (gain * model(batch["x"]).square().mean()).backward()
        optimizer.step(), optimizer.zero_grad(), ckpt.step()
        if ckpt.global_step == until:
            break
    ckpt.close()
    return bits([model.state_dict(), torch.get_rng_state()])


def notes(root):
    return list(root.glob("*/note-check-*"))


@pytest.mark.parametrize("background", [False, True])
def test_a_match_is_a_log_line_and_no_bit_changes(tmp_path, caplog, background):
    caplog.set_level(logging.INFO, "safeckpt")
    unchecked = train(tmp_path / "plain", save_every=None)
    assert train(tmp_path / "run", background=background) == unchecked
    assert train(tmp_path / "run") == unchecked
    assert caplog.messages[-1].endswith("repeat the saved run's")


def test_weights_warn_only_beyond_rounding(tmp_path, caplog):
    caplog.set_level(logging.INFO, "safeckpt")
    train(tmp_path)
    train(tmp_path, gain=1.0001)
    assert "but for the weights" in caplog.messages[-1]
    with pytest.warns(ResumeWarning, match="(?s)At step 6.*the weights of model"):
        train(tmp_path, gain=2)


def test_batches_that_are_meant_to_differ_can_be_left_out(tmp_path):
    assert train(tmp_path, fingerprint=False) == train(tmp_path, fingerprint=False)


def test_a_draw_after_the_restore_is_named(tmp_path):
    train(tmp_path)
    with pytest.warns(ResumeWarning, match="torch's global generator") as caught:
        train(tmp_path, draw=True)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "options",
    [{"size": 4}, {"restore": {"skip": "extra"}}, {"restore": {"new_hyperparameters": True}}],
)
def test_a_restore_that_was_asked_to_differ_is_not_compared(tmp_path, recwarn, options):
    train(tmp_path)
    train(tmp_path, gain=2, **options)
    assert notes(tmp_path)
    assert not [each for each in recwarn if each.category is ResumeWarning]


def test_a_note_that_cannot_be_read_or_written_is_no_error(tmp_path, monkeypatch):
    whole = train(tmp_path / "a")
    notes(tmp_path / "a")[0].write_bytes(b"damaged")
    assert train(tmp_path / "a") == whole
    publish = LocalStore.publish

    def refuse_notes(store, path, *arguments):
        if "note-" in path:
            raise PermissionError(path)
        publish(store, path, *arguments)

    monkeypatch.setattr(LocalStore, "publish", refuse_notes)
    assert train(tmp_path / "b") == whole
    assert not notes(tmp_path / "b")


def test_a_digest_reads_a_bounded_sample_from_all_over_a_batch():
    endless = torch.zeros(2, 1).expand(2, 1 << 40)
    assert text_of(endless, 64) != text_of(torch.tensor([[0.0], [1]]).expand(2, 1 << 40), 64)
