"""Retention, the best checkpoint and crashed attempts, through the manager."""

import errno

import pytest

import safeckpt
from tests.storage.jobs import Job, damage, litter, steps
from tests.storage.places import on

LOSSES = {3: 0.9, 6: 0.2, 9: 0.7, 12: 0.8, 15: 0.6, 18: 0.5, 21: 0.9}


def test_the_union_of_the_rules_is_kept_across_a_restart(place):
    rules = {"keep_last": 2, "keep_every": 10, "keep_best": 1, "monitor": "loss", "mode": "min"}
    for part in (list(LOSSES)[:4], list(LOSSES)[4:]):
        job = Job.at(place, **rules)
        job.restore()
        for step in part:
            job.save(step, loss=LOSSES[step])
        job.close()
    assert (steps(place), litter(place)) == ([3, 6, 12, 18, 21], [])
    assert job.restore("best") == 6
    best = safeckpt.open_checkpoint(place.url(), "best", storage_options=place.options)
    assert (best.step, best.metrics) == (6, {"loss": 0.2})


@on("disk", "memory")
def test_with_no_rule_nothing_is_deleted(place):
    job = Job.at(place, monitor="accuracy", mode="max")
    for step, accuracy in [(1, 0.1), (2, 0.9), (2, 0.5), (3, 0.4)]:
        job.save(step, accuracy=accuracy)
    assert steps(place) == [1, 2, 2, 3]
    assert job.manager.restore("best").metrics == {"accuracy": 0.9}
    assert job.manager.restore(2).metrics == {"accuracy": 0.5}


@on("disk", "memory")
def test_a_step_saved_twice_counts_once(place):
    job = Job.at(place, keep_last=2)
    for step in (1, 2, 2, 2):
        job.save(step)
    assert steps(place) == [1, 2]


@on("disk", "memory", "moto")
def test_after_a_rollback_the_higher_steps_stay_until_the_run_passes_them(place):
    job = Job.at(place, keep_last=3)
    for step in (10, 20, 30):
        job.save(step)
    job = Job.at(place, keep_last=1)
    assert job.restore(10) == 10
    job.save(11)
    assert (Job.at(place).restore(), steps(place)) == (11, [11, 20, 30])
    job.save(25)
    assert steps(place) == [25, 30]
    job.save(31)
    assert steps(place) == [31]


@on("disk", "memory")
def test_a_corrupt_best_is_an_error_and_then_counts_for_no_rule(place):
    job = Job.at(place, keep_last=2, keep_best=1, monitor="loss", mode="min")
    job.save(1, loss=0.9)
    damage(place, job.save(2, loss=0.1))
    job.save(3, loss=0.5)
    with pytest.raises(safeckpt.CorruptCheckpointError):
        job.restore("best")
    job.save(4, loss=0.6)
    job.save(5, loss=0.7)
    assert steps(place) == [3, 4, 5]


@on("disk", "memory")
def test_a_save_that_is_refused_deletes_nothing(place):
    job = Job.at(place, keep_last=1)
    job.save(1)
    job.become(float("nan"))
    with pytest.raises(safeckpt.NonFiniteError):
        job.manager.save(2)
    assert (job.restore(), litter(place)) == (1, [])


@on("disk", "moto")
def test_a_failed_deletion_does_not_fail_the_save_and_is_made_up_for(place, monkeypatch):
    def refuse(self, path):
        if "step-000000001" in path:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        remove(self, path)

    job, kind = Job.at(place, keep_last=1), type(place.store()[0])
    job.save(1)
    remove = kind.remove
    with monkeypatch.context() as patch, pytest.warns(safeckpt.CheckpointWarning, match="denied"):
        patch.setattr(kind, "remove", refuse)
        assert job.save(2).step == 2
    job.save(3)
    assert (steps(place), litter(place)) == ([3], [])


@on("disk", "bare")
def test_a_whole_checkpoint_is_not_taken_for_a_crashed_one_by_a_staged_file(place):
    """As in a mirror that was made during the save, and brought up to date after it."""
    job = Job.at(place)
    place.write(f"{place.relative(job.save(1).path)}/.manifest.json.0123abcd.tmp", b'{"safe')
    job = Job.at(place)
    assert job.restore() == 1
    job.save(2)
    assert steps(place) == [1, 2]


@on("disk", "memory")
def test_reading_clears_nothing_up(place):
    """A directory without a manifest may be a save in progress."""
    job = Job.at(place)
    job.save(1)
    place.delete(f"{place.relative(job.save(2).path)}/manifest.json")
    before = place.files()
    reader = Job.at(place, keep_last=1)
    assert reader.restore() == 1
    reader.close()
    assert [one.step for one in safeckpt.checkpoints(place.url())] == [1]
    assert place.files() == before
