"""A crash anywhere, and then the loss of the root, loses nothing that was reported as mirrored."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from safeckpt.storage.local import LocalStore
from tests.mirror.support import steps
from tests.storage.disk_model import DiskModel, lay_out
from tests.storage.fuse import Fuse
from tests.storage.jobs import Job
from tests.storage.places import S3, on

pytestmark = pytest.mark.filterwarnings("ignore:No checkpoint was found")


def in_turn(call):
    turn = threading.Lock()

    def locked():
        with turn, contextlib.suppress(FileNotFoundError):  # the other thread has just removed it
            call()

    return locked


@pytest.mark.slow
def test_a_crash_or_a_power_cut_at_any_system_call_on_either_side(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "threads", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    (top := tmp_path / "before").mkdir()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.closing(disk := DiskModel(str(top), patch)),
    ):
        patch.setattr(disk, "_look", in_turn(disk._look))  # the mirror has a thread
        job = Job(top / "near", mirror=top / "far", keep_last=1)
        for step in (1, 2):
            job.save(step)
            job.manager.wait()
            disk.acknowledge(step)
        job.close()
    states = {}
    for state, mirrored in [*disk.crashes.items(), *disk.power_cuts.items()]:
        left = tuple(entry for entry in state if entry[0].startswith("far"))
        states[left] = max(mirrored or 0, states.get(left, 0))
    assert len(states) > 40
    for state, mirrored in states.items():
        lay_out(state, after := tmp_path / "after")
        job = Job(after / "near", mirror=after / "far", keep_last=1)
        assert (job.restore() or 0) - mirrored in (0, 1), [path for path, _ in state]
        job.save(9), job.close()
        assert steps(after / "far") == [9]
        shutil.rmtree(after)


@on("bare", S3[-1])
@pytest.mark.filterwarnings("ignore:The mirror", "ignore:.*could not be cleared")
@pytest.mark.slow
def test_a_crash_at_any_request_to_a_remote_mirror(place, tmp_path, monkeypatch):
    fuse = Fuse(monkeypatch, PermissionError)

    def start(node):
        return Job(tmp_path / str(node), place.options, mirror=place.url(), keep_last=1)

    job = start("first")
    mirrored = job.save(1).step
    job.close()
    for changes in itertools.count():
        job = start(changes)
        restored = job.restore()
        assert restored >= mirrored
        fuse.left = changes
        with contextlib.suppress(OSError):
            job.save(restored + 1), job.close()
            mirrored = restored + 1
        survived = not fuse.reset()
        job.manager._checkpointer.release()
        if survived:
            break
    assert changes >= 8
    assert steps(place.url(), place.options) == [mirrored] and place.directories() == [
        name for name in place.directories() if f"{mirrored:09d}" in name
    ]


def test_fifty_kills_that_each_take_the_root_end_with_the_bits_of_an_unbroken_run(tmp_path):
    command = [sys.executable, "-m", "tests.mirror.killer", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["killed"] == result["unbroken"]
    assert len(result["starts"]) == 50 and len(set(result["starts"])) > 20
