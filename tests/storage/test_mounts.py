"""Network and FUSE mounts, imitated at the system calls: outages, missing calls, and purges."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import time
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt.storage import may_pass, resolve
from safeckpt.storage.local import LocalStore
from tests.storage.contents import sized
from tests.storage.disk_model import DiskModel, lay_out
from tests.storage.jobs import Job, damage, litter, steps
from tests.storage.places import on

pytestmark = on("disk")

CALLS = ("write", "fsync", "replace", "mkdir", "unlink", "rmdir", "listdir", "preadv", "link")


def error(number):
    return OSError(number, os.strerror(number))


def refusing(number):
    def refuse(*arguments):
        raise error(number)

    return refuse


@pytest.fixture(autouse=True)
def in_order(monkeypatch):
    monkeypatch.setattr(LocalStore, "threads", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("done", [False, True], ids=["not done", "its reply lost"])
@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
@pytest.mark.slow
def test_a_run_outlasts_a_passing_error_at_any_system_call(place, quick_retries, number, done):
    def flaky(name, call):
        def run(*arguments):
            # A deletion that cannot be synced is left for the next save, with a warning.
            is_deletion = name == "fsync" and last == ["unlink"]
            last[:] = [name]
            if is_deletion or next(calls) != failing:
                return call(*arguments)
            failed.add(name)
            if done:
                with contextlib.suppress(OSError):
                    call(*arguments)
            raise error(number)

        return run

    failed, last = set(), []
    for failing in itertools.count():
        calls = itertools.count()
        job = Job.at(place, keep_last=2, incremental=True)
        job.save(1)
        job.save(2)
        with pytest.MonkeyPatch.context() as patch:
            for name in CALLS:
                patch.setattr(os, name, flaky(name, getattr(os, name)))
            job.save(3)
            assert job.restore() == 3
        job.close()
        assert (steps(place), litter(place)) == ([2, 3], []), failing
        shutil.rmtree(place.url())
        if next(calls) <= failing:
            break
    assert failed == set(CALLS)


def test_what_a_failed_fsync_covered_is_written_anew(place, quick_retries):
    """As on Linux, what was dirty at the failure never reaches the disk, whatever comes after."""

    class Forgetful(DiskModel):
        def _synced(self, inode):
            if next(calls) == failing:
                kinds.add(inode in self._entries)
                lost.update({inode} if inode in self._bytes else set())
                for name, history in self._entries.get(inode, {}).items():
                    lost.update((name, each) for each in history[1:] if each)
                raise error(errno.EIO)
            kept = {
                name: list(history)
                for name, history in self._entries.get(inode, {}).items()
                if (name, history[-1]) in lost
            }
            if inode not in lost:
                super()._synced(inode)
                self._entries.get(inode, {}).update(kept)

    kinds = set()
    for failing in itertools.count():
        calls, lost, top = itertools.count(), set(), Path(place.base, str(failing))
        top.mkdir()
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.closing(Forgetful(str(top), patch)) as disk,
        ):
            Job(top / "run").save(1)
        lay_out(disk._state(0, {}, disk._synced_bytes), f"{top}-after")
        assert Job(f"{top}-after/run").restore() == 1, failing
        if next(calls) <= failing:
            break
    assert kinds == {True, False}


@pytest.mark.parametrize("directories", [True, False])
def test_a_lasting_error_is_given_up_and_harms_nothing(place, impatient, monkeypatch, directories):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) == directories:
            raise error(errno.ESTALE)

    job = Job.at(place, keep_last=1)
    job.save(1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"Stale.*Gave up") as caught:
        patch.setattr(os, "fsync", fsync)
        job.save(2)
    assert caught.value.errno == errno.ESTALE and may_pass(caught.value)
    assert (job.restore(), litter(place)) == (1, [])


def test_a_link_whose_reply_was_lost_is_not_written_through(place):
    store, path = resolve(place.base)
    place.write("old", b"an older checkpoint's")
    os.link(f"{path}/old", f"{path}/new")
    store.write(f"{path}/new", *sized(b"new"))
    assert (place.read("old"), place.read("new")) == (b"an older checkpoint's", b"new")


def test_a_reader_whose_open_file_another_node_deletes_gets_the_newer_one(place, monkeypatch):
    def preadv(descriptor, buffers, offset):
        if next(reads) == overtaken_at:
            writer.save(step + 1)
        if not os.fstat(descriptor).st_nlink:
            raise error(errno.ESTALE)
        return real(descriptor, buffers, offset)

    real, writer = os.preadv, Job.at(place, keep_last=1)
    step = writer.save(1).step
    monkeypatch.setattr(os, "preadv", preadv)
    for overtaken_at in itertools.count():
        reads = itertools.count()
        restored = Job.at(place).restore()
        if next(reads) <= overtaken_at:
            break
        step += 1
        assert restored == step
    assert overtaken_at > 4


def test_a_mount_that_neither_renames_nor_deletes_takes_a_run_and_new_files(place, monkeypatch):
    def unlink(path):
        os.lstat(path)
        raise error(errno.EPERM)

    monkeypatch.setattr(os, "unlink", unlink)
    monkeypatch.setattr(os, "rmdir", unlink)
    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, refusing(errno.ENOSYS))
    for start in (0, 3):
        job = Job.at(place, incremental=True)
        assert job.restore() == (start or None)
        job.manager.step()
        for step in range(start + 1, start + 4):
            job.save(step)
        job.close()
    assert (Job.at(place).restore(), steps(place)) == (6, [1, 2, 3, 4, 5, 6])
    damage(place, safeckpt.open_checkpoint(place.url()))  # beside a staged manifest that stays
    with pytest.warns(safeckpt.CorruptCheckpointWarning):
        assert Job.at(place).restore() == 5

    safeckpt.save({"w": torch.ones(1)}, place.url("file"))
    with pytest.raises(OSError, match=r"refuses to rename.*another name"):
        safeckpt.save({"w": torch.zeros(1)}, place.url("file"))
    assert safeckpt.load(place.url("file"))["w"] == 1


def test_retention_works_where_a_directory_cannot_be_removed(place, monkeypatch):
    monkeypatch.setattr(os, "rmdir", refusing(errno.EPERM))
    job = Job.at(place, keep_last=1)
    for step in (1, 2, 3):
        job.save(step)
    assert steps(place) == [3]


@pytest.mark.parametrize("can_touch", [True, False])
def test_a_purge_of_old_files_spares_a_new_checkpoint(place, monkeypatch, can_touch):
    job, month_ago = Job.at(place, incremental=True), time.time() - 30 * 86400
    job.save(1)
    job.save(2)
    for file in Path(place.url()).glob("*/*"):
        os.utime(file, (month_ago, month_ago))
    if not can_touch:  # the old files are another user's
        monkeypatch.setattr(os, "utime", refusing(errno.EACCES))
    found = [file.stat() for file in Path(job.save(3).path).iterdir()]
    assert all(min(each.st_mtime, each.st_atime) > month_ago + 86400 for each in found)
    assert max(each.st_nlink for each in found) == 1 + can_touch
