"""Two writers on one root, and the lock that stops one of them early."""

import contextlib
import itertools
import json
import os
import subprocess
import sys

import pytest

import safeckpt
from safeckpt.storage import lock
from tests.storage.jobs import LOCK, Job, litter, steps
from tests.storage.places import on


def test_the_later_writer_goes_on_and_a_late_save_neither_stops_nor_outranks_it(place):
    dying = Job.at(place)
    dying.save(1)
    replacement = Job.at(place)
    assert replacement.restore() == 1
    with contextlib.suppress(safeckpt.ConflictError):  # a lock may stop it sooner
        dying.save(9)
    replacement.save(2)
    for _ in range(2):
        with pytest.raises(safeckpt.ConflictError):
            dying.save(10)
    assert Job.at(place).restore() == 2
    replacement.save(3)
    assert (Job.at(place).restore(), litter(place)) == (3, [])
    assert 10 not in steps(place)


def test_of_two_that_start_together_one_goes_on(place):
    jobs = [Job.at(place, keep_last=1) for _ in range(2)]
    assert [job.restore() for job in jobs] == [None, None]
    stopped = set()
    for step, job in enumerate(jobs * 3, 1):
        try:
            last = job.save(step).step
        except safeckpt.ConflictError:
            stopped.add(job)
    assert len(stopped) == 1
    assert Job.at(place).restore() == last


@on("disk", "memory", "bare")
@pytest.mark.parametrize("overtaken", ["the earlier", "the later"])
@pytest.mark.slow
def test_saves_of_two_writers_interleave_at_any_operation_without_loss(
    place, monkeypatch, overtaken
):
    """One writer's whole save, retention included, runs before each operation of the other's."""
    countdown, intruder = -1, None

    def interrupted(operation):
        def run(*arguments):
            nonlocal countdown
            countdown -= 1
            if countdown == 0:
                intruder()
            return operation(*arguments)

        return run

    kind = type(place.store()[0])
    monkeypatch.setattr(kind, "threads", 1)
    for name in ("names", "make_directory", "write", "publish", "remove", "remove_directory"):
        monkeypatch.setattr(kind, name, interrupted(getattr(kind, name)))

    def save_earlier():
        with contextlib.suppress(safeckpt.ConflictError):
            earlier.save(3)

    for operations in itertools.count(1):
        root = f"run-{operations}"
        earlier = Job.at(place, root, keep_last=1)
        earlier.save(1)
        later = Job.at(place, root, keep_last=1)
        assert later.restore() == 1
        saves = [save_earlier, lambda: later.save(2)]  # noqa: B023
        first, intruder = saves if overtaken == "the earlier" else saves[::-1]
        countdown = operations
        first()
        if countdown > 0:
            break
        assert Job.at(place, root).restore() == 2, operations
        later.save(4)
        assert (steps(place, root), litter(place, root)) == ([4], []), operations
    assert operations > 6


def test_a_root_that_has_a_run_is_not_written_to_without_a_restore(place):
    Job.at(place).save(5)
    job = Job.at(place, keep_last=1)
    with pytest.raises(safeckpt.ConflictError):
        job.save(6)
    assert (steps(place), litter(place)) == ([5], [])


_HOLD = """
import sys
from safeckpt.storage import lock, resolve
from safeckpt.storage.root import Root

lock._WAIT_SECONDS = 0
held = lock.take_lock(Root(*resolve(sys.argv[1])))
print("locked", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def another_process(root):
    """Gives whether it got the lock. It holds that until it is killed, at the end."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", _HOLD, root], text=True, **pipes) as process:
        try:
            locked = process.stdout.readline() == "locked\n"
            assert locked or "ConflictError" in process.stderr.read()
            yield locked
        finally:
            process.kill()


@on("disk", "file")
def test_a_live_process_keeps_a_second_writer_out_and_a_killed_one_does_not(place, monkeypatch):
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0.05)
    job = Job.at(place)
    job.save(1)
    job.close()
    with another_process(place.url()) as locked:
        assert locked
        job = Job.at(place)
        assert job.restore() == 1  # readers take no lock
        for write in (job.manager.step, job.manager.save):
            with pytest.raises(safeckpt.ConflictError, match="Another live process"):
                write()
    job.save(2)
    assert steps(place) == [1, 2]


@on("disk")
@pytest.mark.parametrize("holder", ["another node", "a reused id", "no record"])
def test_a_lock_that_outlived_its_node_is_taken_over_and_works_again(place, monkeypatch, holder):
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0.05)
    with another_process(place.url()):  # it stands for the NFS server, which keeps the lock
        host, pid, started = json.loads(place.read(f"run/{LOCK}"))
        records = {"another node": ["gone", pid, started], "a reused id": [host, pid, started - 9]}
        place.write(f"run/{LOCK}", json.dumps(records.get(holder)).encode())
        job = Job.at(place)
        with pytest.warns(safeckpt.CheckpointWarning, match="Took over the lock"):
            job.save(1)
        with another_process(place.url()) as locked:
            assert not locked
    assert job.restore() == 1


@on("disk")
def test_the_lock_is_held_from_the_first_step_until_close_whatever_was_forked(place):
    job = Job.at(place)
    job.restore()
    with another_process(place.url()) as locked:
        assert locked
    job.manager.step()
    wait, release = os.pipe()
    if (worker := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(0)
    try:
        with another_process(place.url()) as locked:
            assert not locked
        job.close()
        with another_process(place.url()) as locked:
            assert locked
    finally:
        os.write(release, b"1")
        os.waitpid(worker, 0)
        os.close(wait), os.close(release)


@on("disk")
def test_a_notebook_cell_run_again_takes_over_and_keeps_the_lock(place):
    first = Job.at(place)
    first.save(1)
    second = Job.at(place)
    second.restore()
    second.save(2)
    first.close()
    with another_process(place.url()) as locked:
        assert not locked
    assert steps(place) == [1, 2]
