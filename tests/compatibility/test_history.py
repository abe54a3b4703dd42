"""Stored checkpoints with notes, a slim one, a rescue, and one of two pipeline stages."""

import contextlib
import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import safeckpt
from safeckpt.cli import main


def build(keys="ab"):
    model = nn.ParameterDict({key: nn.Parameter(torch.ones(2)) for key in keys})
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)}


def learn(model, optimizer):
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step(), optimizer.zero_grad()


def train(root, until, which="latest"):
    """The fixture has run up to step 17. Its checkpoint of step 10 is pinned and scored."""
    objects, options = build(), {"save_every": 5, "keep_full": 1, "save_on_error": True}
    with (
        contextlib.suppress(MemoryError),
        safeckpt.CheckpointManager(root, **objects, **options) as ckpt,
    ):
        ckpt.restore(which)
        while ckpt.global_step < until:
            learn(**objects), ckpt.step()
        raise MemoryError
    return objects["model"]["a"].tolist()


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v2", tmp_path / "v2")


def test_its_notes_and_marks_are_read(stored, capsys):
    assert main(["list", "--json", str(stored / "history")]) == 0
    found = json.loads(capsys.readouterr().out)
    traits = {x["step"]: [k for k in ("slim", "pinned", "rescue") if x[k]] for x in found}
    assert traits == {5: ["slim"], 10: ["pinned"], 15: [], 17: ["rescue"]}
    assert found[1]["metrics"] == {"loss": 0.25}
    assert main(["verify", str(stored / "history")]) == 0


@pytest.mark.parametrize("which", [10, "latest"])
def test_it_goes_on_and_passes_its_resume_check(stored, tmp_path, caplog, which):
    whole = train(tmp_path / "whole", 19)
    caplog.set_level(logging.INFO, "safeckpt")
    assert train(stored / "history", 19, which) == whole
    assert ("repeat the saved run's" in caplog.text) == (which == 10)


def test_the_stages_restore_into_the_whole_model(stored):
    restored, trained = build(), build()
    safeckpt.CheckpointManager(stored / "stages", **restored).restore().verify()
    for objects in (trained, trained, restored):
        learn(**objects)
    torch.testing.assert_close(restored["model"].state_dict(), trained["model"].state_dict())
