"""What a release wrote opens, whole, in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import safeckpt
from tests.compatibility import run
from tests.format.support import assert_identical


@pytest.fixture(params=[1])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / f"v{request.param}", tmp_path / "copy")


def test_a_stored_run_goes_on_to_the_same_end(stored):
    best = safeckpt.open_checkpoint(stored / "root", "best")
    best.verify()
    assert (best.step, best.metrics, best.config) == (run.STOP, {"loss": 0.25}, {"lr": 1})
    assert run.train(stored / "root") == json.loads((stored / "ending.json").read_text())


def test_a_stored_file_has_its_values(stored):
    assert_identical(safeckpt.load(stored / "values.safetensors"), run.values())


def test_stored_shards_restore_into_one_process(stored):
    model = torch.nn.Linear(2, 3)
    manager = safeckpt.CheckpointManager(stored / "sharded", model=model)
    manager.restore().verify()
    assert_identical(model.state_dict(), run.linear().state_dict())
    assert manager.extra == {"rank": 0}
