"""What a release wrote opens, whole, in every later one."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt.format.manifest import FORMAT_VERSION
from tests.compatibility import run, typed
from tests.distributed.launcher import Launcher
from tests.format.support import assert_identical


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v1", tmp_path / "copy")


@pytest.fixture
def stored_v2(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v2", tmp_path / "copy")


def test_every_version_has_its_checkpoints():
    assert (Path(__file__).parent / f"v{FORMAT_VERSION}").is_dir()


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
    with pytest.warns(safeckpt.CheckpointWarning, match="extra differed between the 2 ranks"):
        manager.restore().verify()
    assert_identical(model.state_dict(), run.linear().state_dict())
    assert manager.extra == {"rank": 0}


def test_a_stored_run_with_instances_goes_on_to_the_same_end(stored_v2):
    safeckpt.open_checkpoint(stored_v2 / "root", typed.STOP).verify()
    assert typed.train(stored_v2 / "root") == json.loads((stored_v2 / "ending.json").read_text())
    progress = safeckpt.open_checkpoint(stored_v2 / "root").load("extra")["progress"]
    assert progress.history[-3:] == [0, 12, 24]


def test_a_stored_file_has_its_instances_and_packed_containers(stored_v2):
    assert_identical(safeckpt.load(stored_v2 / "values.safetensors"), typed.values())


def test_stored_shards_of_a_subclass_restore_on_as_many_ranks(stored_v2):
    with contextlib.closing(Launcher()) as launcher:
        assert launcher.run(2, typed.shards, stored_v2 / "sharded") == [[1], [2]]
