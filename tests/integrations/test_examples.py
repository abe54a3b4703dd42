"""The frameworks' examples run as they are."""

import os
import runpy

import pytest

import safeckpt
from tests.test_docs import ROOT


def run_in(folder, name):
    os.chdir(folder)
    runpy.run_path(str(ROOT / f"examples/with_{name}.py"))


@pytest.mark.parametrize(
    ("name", "root"),
    [
        ("transformers", "trainer/safeckpt"),
        ("accelerate", "accelerate"),
        ("lightning", "lightning"),
    ],
)
def test_it_trains_and_saves(framework_launcher, tmp_path, name, root):
    framework_launcher.run(0, run_in, tmp_path, name)
    assert safeckpt.open_checkpoint(tmp_path / "runs" / root).step == 96
