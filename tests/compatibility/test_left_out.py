"""A stored checkpoint of ``save_frozen=False`` still knows its base, and refuses another."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import safeckpt


def build():
    """The fixture is of this model, saved with the last layer's weight set to ones."""
    model = nn.Sequential(nn.Linear(3, 2).bfloat16(), nn.Linear(2, 2).double(), nn.Linear(2, 1))
    for parameter in model.parameters():
        parameter.data.view(-1).copy_(torch.arange(parameter.numel()) / 4 - 0.5)
    model[:2].requires_grad_(False)
    return model


def test_it_restores_onto_its_base_and_no_other(tmp_path):
    root = shutil.copytree(Path(__file__).parent / "v2" / "left_out", tmp_path / "copy")
    model = build()
    manager = safeckpt.CheckpointManager(root, model=model)
    manager.restore().verify()
    assert model[2].weight.eq(1).all()
    model[1].weight.neg_()
    with pytest.raises(safeckpt.MismatchError, match=r"model\.1\.weight: other values"):
        manager.restore()
