"""A crash or a power cut at every operation of a save and of its retention pass, enumerated."""

import contextlib
import errno
import itertools
import os
import shutil

import pytest
import torch

import safeckpt
from safeckpt.storage.cloud import objects
from safeckpt.storage.cloud.base import RemoteStore
from safeckpt.storage.local import LocalStore
from tests.storage.contents import SMALL_PART
from tests.storage.disk_model import DiskModel, lay_out
from tests.storage.fuse import Fuse
from tests.storage.jobs import Job, litter, steps
from tests.storage.places import S3, SWEPT, on


@pytest.fixture(autouse=True)
def in_order(monkeypatch):
    """One thread makes the operations countable. The model, not the disk, gives fsync a meaning."""
    for kind in (LocalStore, RemoteStore, *RemoteStore.__subclasses__()):
        monkeypatch.setattr(kind, "threads", 1)
    monkeypatch.setattr(objects, "PARTS_IN_FLIGHT", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def _refuse(*arguments):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def record(place, *, rename=True, incremental=False, **model):
    """From before the root exists: a first save, and more that each delete an older one."""
    with pytest.MonkeyPatch.context() as patch:
        if not rename:
            patch.setattr(os, "replace", _refuse)
        with contextlib.closing(DiskModel(place.base, patch, **model)) as disk:
            job = Job.at(place, "new/run", keep_last=1 + incremental, incremental=incremental)
            for step in range(1, 4 if incremental else 3):
                disk.acknowledge(job.save(step).step)
            job.close()
    return disk


def recover(place, states):
    for state, acknowledged in states.items():
        lay_out(state, f"{place.base}/after")
        job = Job.at(place, "after/new/run", keep_last=1)
        assert (job.restore() or 0) - (acknowledged or 0) in (0, 1), [path for path, _ in state]
        job.save(9)
        job.close()
        assert (steps(place, "after/new/run"), litter(place, "after/new/run")) == ([9], [])
        shutil.rmtree(f"{place.base}/after")


MOUNTS = {"plain": {}, "no rename": {"rename": False}, "hard links": {"incremental": True}}


@on("disk")
@pytest.mark.parametrize("mount", MOUNTS)
@pytest.mark.slow
def test_a_crash_at_any_system_call_loses_nothing_and_is_cleared_up(place, mount):
    crashes = record(place, **MOUNTS[mount]).crashes
    assert len(crashes) > 25
    recover(place, crashes)


@on("disk")
@pytest.mark.parametrize("mount", MOUNTS)
@pytest.mark.slow
def test_a_power_cut_at_any_system_call_loses_nothing_and_is_cleared_up(place, mount):
    power_cuts = record(place, **MOUNTS[mount]).power_cuts
    assert len(power_cuts) > 25
    recover(place, power_cuts)


@on("disk")
@pytest.mark.parametrize("directories", [True, False])
def test_the_power_cut_would_show_a_missing_fsync(place, directories):
    disk = record(place, ignored_fsync=lambda is_directory: is_directory == directories)
    with pytest.raises((AssertionError, safeckpt.CorruptCheckpointError)):
        recover(place, disk.power_cuts)


@on("disk")
def test_a_single_file_is_the_old_or_the_new_one_after_any_crash_or_power_cut(place):
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.closing(DiskModel(place.base, patch)) as disk,
    ):
        for version in (1, 2):
            safeckpt.save({"version": torch.full((9,), version)}, place.url("new/file"))
            disk.acknowledge(version)
    states = [*disk.crashes.items(), *disk.power_cuts.items()]
    assert len(states) > 15
    for number, (state, acknowledged) in enumerate(states):
        lay_out(state, f"{place.base}/{number}")
        path = place.url(f"{number}/new/file")
        found = safeckpt.load(path)["version"].unique().item() if os.path.exists(path) else 0
        assert found - (acknowledged or 0) in (0, 1)


class Crash(BaseException):
    """The process is gone: from here on, no request of it reaches the store."""


@on("memory", "renaming", "bare", *SWEPT)
@pytest.mark.slow
def test_a_crash_at_any_request_loses_nothing_and_is_cleared_up(place, monkeypatch):
    part = SMALL_PART if place.kind in S3 else 2000
    monkeypatch.setattr(objects, "PART_SIZE", part)  # so the table goes up in two parts
    fuse = Fuse(monkeypatch, Crash)

    def start():
        return Job.at(place, keep_last=1, table_bytes=part + 8)

    job, acknowledged, outcomes = start(), 1, []
    job.save(acknowledged)
    for changes in itertools.count():
        fuse.left = changes
        try:
            job.save(acknowledged + 1)
        except Crash:
            fuse.reset()
        else:
            break
        job = start()
        outcomes.append(job.restore() - acknowledged)
        acknowledged = job.save(acknowledged + 2).step
        assert (steps(place), litter(place)) == ([acknowledged], []), changes
    assert changes >= 10
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}  # there is one commit point
