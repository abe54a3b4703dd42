"""What an integration needs: a checkpointer by itself, and a checkpoint before its objects."""

import shutil
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt import CheckpointManager
from safeckpt.engine.checkpointer import Checkpointer
from safeckpt.engine.choice import choose


def saved(root, *steps):
    weight, paths = torch.zeros(1000), []
    ckpt = CheckpointManager(root, model=torch.nn.ParameterDict({"w": weight}))
    for step in steps:
        weight.fill_(step)
        ckpt.extra.update(epoch=step, loss=torch.tensor(0.5))
        paths.append(Path(ckpt.save(step).path))
    return paths


def fresh(root, **options):
    weight = torch.zeros(1000)
    return weight, CheckpointManager(root, model=torch.nn.ParameterDict({"w": weight}), **options)


def test_a_checkpointer_saves_and_restores_with_no_manager(tmp_path):
    weight = torch.ones(2)
    first = Checkpointer(tmp_path, {"weight": weight})
    assert first.read() is None
    checkpoint = first.write(first.capture(7))
    second = Checkpointer(tmp_path, {"weight": weight.zero_()})
    reading = second.read()
    assert (reading.checkpoint, second.step, weight.sum()) == (checkpoint, 0, 0)
    second.apply(reading)
    assert (second.step, weight.sum()) == (7, 2)


def test_a_first_run_has_nothing_to_choose(tmp_path):
    assert choose(tmp_path / "new") is None


def test_the_tensors_are_read_once(tmp_path):
    path = saved(tmp_path, 1, 2)[-1]
    chosen = choose(tmp_path)
    assert (chosen.step, chosen.load("extra")) == (2, {"epoch": 2, "loss": 0.5})
    shutil.rmtree(path)
    weight, ckpt = fresh(tmp_path)
    assert ckpt.restore(chosen) == chosen
    assert (weight == 2).all() and ckpt.extra == {"epoch": 2, "loss": 0.5}
    assert ckpt.save().step == 2


def test_a_second_restore_does_not_get_tensors_that_training_has_changed(tmp_path):
    saved(tmp_path, 1)
    chosen, (_, ckpt) = choose(tmp_path), fresh(tmp_path)
    ckpt.restore(chosen)
    ckpt.extra["loss"] += 1
    ckpt.restore(chosen)
    assert ckpt.extra["loss"] == 0.5


def test_a_damaged_checkpoint_is_passed_over_and_counts_for_no_retention(tmp_path):
    file = saved(tmp_path, 1, 2)[-1] / "model-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.warns(safeckpt.CorruptCheckpointWarning, match="step 2"):
        chosen = choose(tmp_path)
    weight, ckpt = fresh(tmp_path, keep_last=2)
    ckpt.restore(chosen)
    assert (weight == 1).all()
    ckpt.save(3)
    assert [each.step for each in safeckpt.checkpoints(tmp_path)] == [1, 3]
