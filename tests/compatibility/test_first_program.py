"""A program of the first release, and the runs that it left in mid-epoch, keep their bits."""

import json
import shutil
from pathlib import Path

import pytest

from tests.compatibility.first_program import RUNS, STOP, train

STORED = Path(__file__).parent / "v1" / "runs"
DIGESTS = json.loads((STORED / "digests.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_the_first_release_saved_ends_with_its_bits(tmp_path, name):
    root = shutil.copytree(STORED / name, tmp_path / "root")
    assert train(name, root) == (STOP, DIGESTS[name])


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_ends_with_the_bits_of_the_first_release(tmp_path, name):
    assert train(name, tmp_path) == (0, DIGESTS[name])
