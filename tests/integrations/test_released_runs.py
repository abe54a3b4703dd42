"""A run that a release saved under a framework, in mid-epoch, goes on with the same bits."""

import json
import shutil
from pathlib import Path

import pytest

from tests.integrations.support import runner

STORED = Path(__file__).parents[1] / "compatibility/v2/frameworks"


@pytest.mark.parametrize("name", ["lightning", "trainer", "accelerate"])
def test_it_ends_like_the_run_that_was_not_stopped(framework_launcher, tmp_path, name):
    train = runner(framework_launcher, "tests.compatibility.frameworks", "train")
    ending, batches = train(name, shutil.copytree(STORED / name, tmp_path / name))
    assert ending == json.loads((STORED / "endings.json").read_text())[name]
    assert batches == 8
