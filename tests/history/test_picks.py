"""``ROOT@best``, ``ROOT@STEP`` and ``ROOT@latest`` mean in Python what they mean to commands."""

from pathlib import Path

import pytest
import torch

import safeckpt
from tests.storage.jobs import Job
from tests.storage.places import on

PICKS = {"best": 2, "1": 1, "latest": 3}


def fill(place, path="run"):
    job = Job.at(place, path, monitor="loss", mode="min")
    for step, loss in ((1, 5), (2, 1), (3, 4)):
        job.save(step, loss=loss)
    job.close()


@on("disk", "memory", "moto")
def test_every_reader_takes_a_pick(place):
    fill(place)
    options = {"storage_options": place.options}
    for which, step in PICKS.items():
        source, job = f"{place.url()}@{which}", Job.at(place, "other")
        assert safeckpt.open_checkpoint(source, **options).step == step
        assert [each.step for each in safeckpt.checkpoints(source, **options)] == [step]
        assert safeckpt.load(source, **options)["table"][0] == step
        safeckpt.load_weights(job.model, source, **options)
        assert job.model.bias[0] == step
        assert job.restore(source) == step


@on("disk")
def test_a_pick_in_the_managers_own_root_continues_the_run(place):
    fill(place)
    job = Job.at(place)
    assert job.restore(Path(f"{place.url()}@best")) == 2
    assert job.save(4).step == 4


@on("disk")
def test_another_roots_best_goes_by_that_runs_monitor(place):
    fill(place)
    job = Job.at(place, "other", monitor="loss", mode="max")
    assert job.restore(f"{place.url()}@best") == 2


@on("disk")
def test_a_name_that_exists_is_taken_literally(place):
    fill(place)
    safeckpt.save({"file": torch.ones(1)}, place.url("run@best"))
    assert list(safeckpt.load(place.url("run@best"))) == ["file"]


@on("disk")
def test_a_pick_that_cannot_be_met_says_why(place):
    fill(place)
    with pytest.raises(safeckpt.CheckpointNotFoundError, match="no checkpoint of step 9"):
        safeckpt.load(place.url("run@9"))
    with pytest.raises(safeckpt.CheckpointNotFoundError, match="no checkpoint at"):
        Job.at(place, "other").restore(place.url("none@latest"))
    with pytest.raises(ValueError, match="is not a root"):
        safeckpt.load(safeckpt.open_checkpoint(place.url()).path + "@best")
    with pytest.raises(ValueError, match="Give one"):
        safeckpt.open_checkpoint(place.url("run@best"), 1)
