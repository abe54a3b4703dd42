"""Other people's pipelines, saved in their second epoch and resumed in a new process."""

import json
import subprocess
import sys

import pytest
from torch.utils import data

from tests.data.jobs import Killed
from tests.data.pipelines import CASES, EPOCHS, arguments, train, write_data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, unbroken = tmp_path_factory.mktemp("pipelines"), []
    write_data(folder)
    for case in CASES:
        with pytest.raises(Killed) as killed:
            train(folder, *case, kill_at=6)
        unbroken.append(killed.value.args[0])
    output = subprocess.check_output([sys.executable, "-m", "tests.data.pipelines", folder])
    return folder, dict(zip(CASES, zip(unbroken, json.loads(output), strict=True), strict=True))


@pytest.mark.parametrize(("name", "workers"), CASES)
def test_the_resumed_run_has_the_batches_and_draws_of_the_unbroken(runs, name, workers):
    unbroken, resumed = runs[1][name, workers]
    assert resumed == unbroken
    for start in range(0, 4 * EPOCHS, 4):
        assert len({row for batch, _ in resumed[start : start + 4] for row in batch}) == 12


@pytest.mark.parametrize("workers", [0, 2])
def test_webdatasets_own_shuffle_is_torchs_in_every_epoch(runs, workers):
    theirs = data.DataLoader(**arguments(runs[0], "webdataset", workers))
    expected = [batch["text"] for _ in range(EPOCHS) for batch in theirs]
    assert [batch for batch, _ in runs[1]["webdataset", workers][1]] == expected
    assert expected[:4] != expected[4:8]
