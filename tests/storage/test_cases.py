"""Storage failures that people have met with other checkpointing code, on every back end."""

import errno
import fcntl
import itertools
import os
import stat
import threading
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileOpener
from fsspec.implementations.memory import MemoryFile

import safeckpt
from tests.storage.jobs import LOCK, Job, copy, damage, litter, steps
from tests.storage.places import LOCAL, SWEPT, on


def test_a_half_written_directory_is_passed_over_in_silence_and_cleared(place):
    job = Job.at(place)
    job.save(1)
    place.delete(f"{place.relative(job.save(2).path)}/manifest.json")
    job.close()

    job = Job.at(place)
    assert job.restore() == 1
    job.save(2)
    assert (steps(place), litter(place)) == ([1, 2], [])


def test_a_torn_manifest_gives_the_checkpoint_before_it(place):
    job = Job.at(place)
    job.save(1)
    manifest = f"{place.relative(job.save(2).path)}/manifest.json"
    whole = place.read(manifest)
    for length in (1, len(whole) // 2, len(whole) - 1):
        place.write(manifest, whole[:length])
        with pytest.warns(safeckpt.CorruptCheckpointWarning, match="step 2"):
            assert job.restore() == 1


@pytest.fixture
def disk(place, request, monkeypatch):
    """Set ``disk["writes"]`` to the number of writes that there is still room for."""
    room = {"writes": float("inf")}

    def is_full():
        room["writes"] -= 1
        return room["writes"] < 0

    def limited(write):
        def limited_write(file, data):
            if is_full():
                write(file, data[: len(data) // 2])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(file, data)

        return limited_write

    if place.server:
        proxy = request.getfixturevalue("proxy")
        proxy.fault = lambda sent: 507 if sent.size and is_full() else None
    else:
        owner = {"disk": os, "file": os, "memory": MemoryFile}.get(place.kind, LocalFileOpener)
        monkeypatch.setattr(owner, "write", limited(owner.write))
    return room


def test_a_full_disk_fails_the_save_harms_nothing_and_leaves_nothing(place, disk):
    job = Job.at(place, keep_last=1)
    job.save(1)
    for writes in itertools.count():
        disk["writes"] = writes
        try:
            job.save(2)
        except OSError as error:
            assert error.errno == errno.ENOSPC
        else:
            break
        assert steps(place) == [1]
        # Only a failed commit on a remote store leaves files: its outcome is not known.
        assert litter(place) == [] or (place.kind not in ("disk", "file") and writes >= 2)
        assert job.restore() == 1
    assert writes >= 3
    assert (job.restore(), steps(place), litter(place)) == (2, [2], [])


@on("disk")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM])
def test_a_mount_with_no_rename_link_chmod_lock_or_times_works(place, monkeypatch, number):
    def refuse(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    for name in ("rename", "replace", "link", "symlink", "chmod", "fchmod", "utime"):
        monkeypatch.setattr(os, name, refuse)
    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, refuse)
    for start in (0, 3):
        job = Job.at(place, keep_last=2, incremental=True)
        assert job.restore() == (start or None)
        for step in range(start + 1, start + 4):
            directory = Path(job.save(step).path)
            for path in (directory, *directory.iterdir()):
                _utime(path, (1000 - step, 1000 - step))  # the later, the older it looks
        job.close()
    assert (Job.at(place).restore(), steps(place), litter(place)) == (6, [5, 6], [])


_utime = os.utime


def test_roots_that_look_like_patterns_of_each_other_stay_apart(place):
    names = ["run1 é", "run[1] é", "run1 é/inner"]
    for number, name in enumerate(names):
        job = Job.at(place, name + "/" * number, keep_last=1)
        assert job.restore() is None
        job.save(10 * number + 1)
        job.save(10 * number + 2)
    job = Job.at(place, names[0], keep_last=1)
    assert job.restore() == 2
    job.save(3)
    found = [safeckpt.checkpoints(place.url(n), storage_options=place.options) for n in names]
    assert [[one.step for one in listed] for listed in found] == [[3], [12], [22]]


def test_a_local_root_is_the_same_however_it_is_written_and_after_a_chdir(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    spellings = ["run", "~/run", "./run/", Path("run"), f"file://{tmp_path}/run", "file://~/run"]
    for step, root in enumerate(spellings):
        monkeypatch.chdir(tmp_path)
        job = Job(root, keep_last=1)
        monkeypatch.chdir(tmp_path / "elsewhere")
        assert job.restore() == (step or None)
        assert Path(job.save(step + 1).path).parent == tmp_path.resolve() / "run"
    assert os.listdir() == []
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "run"]


def test_the_users_files_are_never_deleted(place):
    job = Job.at(place, keep_last=1)
    first = place.relative(job.save(1).path).removeprefix("run/")
    theirs = [
        "manifest.json",
        "model-00000.safetensors",
        "notes.txt",
        "step-000000001/manifest.json",
        f"{first}-backup/model-00000.safetensors",
        f"{first}/eval/scores.json",
        f"{first}/model.safetensors",
    ]
    for name in theirs:
        place.write(f"run/{name}", b"mine")
    job.save(2)
    job.close()
    job = Job.at(place, keep_last=1)
    assert job.restore() == 2
    last = place.relative(job.save(3).path).removeprefix("run/")
    left = [name for name in place.files() if name != LOCK and not name.startswith(last)]
    assert left == sorted(theirs)


@on("disk")
def test_retention_does_not_follow_a_link_into_another_run(place):
    linked = Path(Job.at(place, "other").save(1).path)
    Path(place.url()).mkdir()
    Path(place.url(), linked.name).symlink_to(linked)
    job = Job.at(place, keep_last=1)
    assert job.restore() == 1
    job.save(2)
    assert [one.step for one in safeckpt.checkpoints(place.url())] == [2]
    assert Job.at(place, "other").restore() == 1


def test_checkpoints_can_be_deleted_and_copied_by_hand(place):
    job = Job.at(place, keep_last=3, incremental=True)
    saved = [job.save(step) for step in (1, 2, 3)]
    copy(place, saved[2], "elsewhere/any name")
    for checkpoint in (saved[0], saved[2]):
        directory = place.relative(checkpoint.path)
        for name in place.files(directory):
            place.delete(f"{directory}/{name}")
    assert job.restore() == 2
    job.save(4)
    job.save(5)
    assert (job.restore(), steps(place)) == (5, [2, 4, 5])
    assert Job.at(place, "fresh").restore(place.url("elsewhere/any name")) == 3


def test_a_nan_or_missing_metric_is_never_the_best(place):
    job = Job.at(place, keep_best=1, monitor="loss", mode="min")
    job.save(1, loss=float("nan"))
    job.save(2, loss=0.5)
    job.save(3, accuracy=0.1)
    job.save(4, loss=float("nan"))
    assert (steps(place), job.restore("best")) == ([2, 4], 2)


def test_a_corrupt_checkpoint_does_not_push_the_restored_one_out(place):
    job = Job.at(place, keep_last=2)
    job.save(1)
    damage(place, job.save(2))
    job.close()

    job = Job.at(place, keep_last=2)
    with pytest.warns(safeckpt.CorruptCheckpointWarning):
        assert job.restore() == 1
    job.save(3)
    assert (steps(place), job.restore(1)) == ([1, 3], 1)


def _load(place):
    state = safeckpt.load(place.url(), storage_options=place.options)
    return state["table"].unique().item()


READERS = {
    "load": _load,
    "restore": lambda place: Job.at(place).restore(),
    "best": lambda place: safeckpt.open_checkpoint(place.url(), "best").step,
    "list": lambda place: safeckpt.checkpoints(place.url())[-1].step,
}


@pytest.mark.parametrize(
    ("place", "reader"),
    [*itertools.product(LOCAL, READERS), *itertools.product(SWEPT, ["load"])],
    indirect=["place"],
)
@pytest.mark.slow
def test_a_reader_gets_a_whole_checkpoint_wherever_retention_overtakes_it(
    place, monkeypatch, reader
):
    """The writer saves, and deletes what is being read, before each of the reader's operations."""
    writer = Job.at(place, keep_best=1, monitor="score", mode="max")
    step, countdown = 1, -1
    writer.save(step, score=step)

    def interrupted(operation):
        def run(*arguments):
            nonlocal step, countdown
            countdown -= 1
            if countdown == 0:
                writer.save(step := step + 1, score=step)
            return operation(*arguments)

        return run

    kind = type(place.store()[0])
    monkeypatch.setattr(kind, "threads", 1)
    for name in ("names", "size", "open"):
        monkeypatch.setattr(kind, name, interrupted(getattr(kind, name)))
    for operations in itertools.count(1):
        before, countdown = step, operations
        assert READERS[reader](place) in (before, step)
        if step == before:
            break
    assert operations > 4


@on("disk", "file")
def test_files_follow_the_umask(place):
    previous = os.umask(0o002)
    try:
        Job.at(place).save(1)
        safeckpt.save({"step": 1}, place.url("run/single.safetensors"))
    finally:
        os.umask(previous)
    root = Path(place.base, "run")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))}
    assert len(modes) >= 6
    assert modes == {
        path.name: 0o775 if path.is_dir() else 0o664 for path in (root, *root.rglob("*"))
    }


def test_a_background_save_holds_the_state_at_the_call(place, monkeypatch):
    trained_on = threading.Event()
    kind = type(place.store()[0])
    write = kind.write
    monkeypatch.setattr(kind, "write", lambda *given: trained_on.wait(60) and write(*given))
    job = Job.at(place)
    job.become(1)
    future = job.manager.async_save(1)
    job.become(2)
    assert not future.done()
    trained_on.set()
    assert future.result().step == 1
    assert job.restore() == 1
