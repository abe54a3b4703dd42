"""Under the real manager, resumed in a process that starts from other seeds."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.data.jobs import JOBS, Killed, read_words, train

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    for name, options in JOBS.items():
        with contextlib.suppress(Killed):
            assert train(folder / name, options, interrupted=True) is None
    assert read_words(folder / "words") == read_words(folder / "words") == []
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.data.jobs", folder],
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
    )
    return json.loads(output)


@pytest.mark.parametrize("name", JOBS)
def test_the_run_ends_with_the_same_bits(name, resumed, tmp_path):
    assert resumed[name] == train(tmp_path, JOBS[name])


def test_a_vocabulary_from_a_set_is_noticed(resumed):
    assert resumed["words"] == ["DataChangedWarning"]
