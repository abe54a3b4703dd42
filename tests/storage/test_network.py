"""Saves and restores through a proxy that fails. A fall back would warn, which fails any test."""

import itertools
import random

import pytest

import safeckpt
from tests.storage.jobs import Job, litter, steps
from tests.storage.places import SWEPT, on

pytestmark = on(*SWEPT)


def _is_commit(request):
    return request.size > 0 and "manifest.json" in request.target


def test_a_run_goes_on_through_random_faults(place, proxy, quick_retries):
    chance = random.Random(0)
    faults = [500, 503, "reset", "lost", "short"]
    proxy.fault = lambda request: chance.choice(faults) if chance.random() < 0.3 else None
    for step in (1, 3):
        job = Job.at(place, keep_last=2)
        assert job.restore() == (step - 1 or None)
        job.save(step)
        job.save(step + 1)
    assert (job.restore(), steps(place), litter(place)) == (4, [3, 4], [])
    assert set(proxy.faults) == set(faults)


def test_a_restore_never_falls_back_because_of_the_network(place, proxy, impatient):
    job = Job.at(place)
    job.save(1)
    job.save(2)
    for part, fault in [
        *itertools.product(["manifest.json"], [500, 404, "reset", "shortened", "empty"]),
        *itertools.product([".safetensors"], [503, 404, "short", "shortened", "empty"]),
    ]:
        proxy.fault = lambda request, fault=fault, part=part: (
            fault if "step-000000002" in request.target and part in request.target else None
        )
        with pytest.raises(OSError) as caught:
            job.restore()
        assert not isinstance(caught.value, FileNotFoundError | safeckpt.CheckpointError)
        assert (job.table == -1).all()
    proxy.fault = lambda request: None
    assert job.restore() == 2


def test_a_lost_reply_to_the_commit_is_found_out_by_reading_it_back(place, proxy, impatient):
    job = Job.at(place, keep_last=1)
    job.save(1)
    proxy.fault = lambda request: "lost" if _is_commit(request) else None
    assert job.save(2).step == 2
    assert "lost" in proxy.faults
    assert (job.restore(), steps(place), litter(place)) == (2, [2], [])


def test_nothing_is_deleted_while_the_outcome_of_a_commit_is_unknown(place, proxy, impatient):
    job = Job.at(place, keep_last=1)
    job.save(1)

    def blind(request):
        if _is_commit(request):
            return "lost"
        return 503 if proxy.faults and not request.changes else None

    proxy.fault = blind
    with pytest.raises(OSError):
        job.save(2)
    assert "DELETE" not in [request.method for request in proxy.requests]
    proxy.fault = lambda request: None
    assert [job.restore(step) for step in (1, 2)] == [1, 2]
    job.save(3)
    assert (steps(place), litter(place)) == ([3], [])


@pytest.mark.filterwarnings("ignore:.*could not be cleared:safeckpt.errors.CheckpointWarning")
def test_a_save_succeeds_or_raises_wherever_the_connection_is_lost(place, proxy, monkeypatch):
    monkeypatch.setattr("safeckpt.storage.retries.PATIENCE", 0)
    job = Job.at(place, keep_last=1)
    acknowledged, outcomes = job.save(1).step, set()
    for requests in itertools.count():
        count = itertools.count()
        proxy.fault = lambda request, count=count, last=requests: (
            None if (number := next(count)) < last else "lost" if number == last else "reset"
        )
        try:
            acknowledged = job.save(acknowledged + 1).step
            outcomes.add("saved")
        except OSError:
            outcomes.add("raised")
        proxy.fault = lambda request: None
        assert job.restore() - acknowledged in (0, 1)
        if next(count) <= requests:
            break
        acknowledged = job.save(acknowledged + 2).step
    assert outcomes == {"saved", "raised"}
    assert (steps(place), litter(place)) == ([acknowledged], [])
