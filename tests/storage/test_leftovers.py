"""What a killed save of a single file leaves goes with the next one, and a live one is unharmed."""

import errno
import os
import signal

import pytest
import torch

import safeckpt
from safeckpt.storage.local import LocalStore
from tests.storage.contents import sized
from tests.storage.jobs import Job, litter
from tests.storage.places import RenamingFileSystem, on

STAGING = ("disk", "memory", "renaming", "bare")


@on("disk")
def test_the_files_of_killed_saves_go_with_the_next_save(place):
    url = place.url("long" * 20 + ".pt")
    for _ in range(3):
        if not (child := os.fork()):
            os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
            safeckpt.save({"w": torch.ones(9)}, url)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert len(place.files("")) == 3
    safeckpt.save({"w": torch.ones(9)}, url)
    assert place.files("") == ["long" * 20 + ".pt"]


@on(*STAGING)
def test_only_that_files_own_leftovers_go_and_none_that_still_grows(place):
    def content():
        place.write(".file.11111111.tmp", b"a live job's, and longer")
        return [b"new"]

    kept = [".file.11111111.tmp", ".file.tmp", ".other.00000000.tmp", "file.00000000.tmp"]
    for name in (".file.00000000.tmp", *kept):
        place.write(name, b"half")
    store, path = place.store("file")
    store.publish(path, 3, content)
    assert place.files("") == sorted([*kept, "file"])


@on("disk", "renaming")
def test_a_save_whose_file_is_taken_for_a_leftover_writes_it_again(place, quick_retries):
    def stalling():
        calls.append(1)
        if len(calls) == 1:
            place.store()[0].publish(path, *sized(b"quick"))
            assert place.files("") == ["file"]
        return [b"slow"]

    (store, path), calls = place.store("file"), []
    store.publish(path, 4, stalling)
    assert (place.files(""), place.read("file")) == (["file"], b"slow")


@on("renaming")
def test_a_save_does_not_wait_for_a_directory_that_cannot_be_listed(place, monkeypatch):
    def ls(fs, path, **options):
        listed.append(path)
        raise FileNotFoundError(path)

    listed, (store, path) = [], place.store("file")
    monkeypatch.setattr(RenamingFileSystem, "ls", ls)
    store.publish(path, *sized(b"data"))
    assert (place.read("file"), len(listed)) == (b"data", 1)


@on("disk")
def test_leftovers_that_fill_the_disk_do_not_stop_every_save(place, monkeypatch):
    def write(descriptor, data):
        if ".file.00000000.tmp" in os.listdir(place.base):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data)

    real = os.write
    place.write(".file.00000000.tmp", b"half")
    monkeypatch.setattr(os, "write", write)
    safeckpt.save({"step": 1}, place.url("file"))
    assert (place.files(""), safeckpt.load(place.url("file"))) == (["file"], {"step": 1})


@on("disk")
def test_filling_a_directory_lists_a_bounded_number_of_names_for_each_file(place, monkeypatch):
    def names(store, directory):
        listed.extend(found := real(store, directory))
        return found

    real, listed = LocalStore.names, []
    monkeypatch.setattr(LocalStore, "names", names)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    place.write(".999.00000000.tmp", b"half")
    for number in range(1000):
        store, path = place.store(str(number))
        store.publish(path, *sized(b"1"))
    assert len(listed) < 1000 * 100
    assert len(place.files("")) == 1000


@pytest.mark.parametrize("place", ["disk", "memory", "moto"], indirect=True)
def test_the_probe_of_a_killed_job_goes_with_the_next_first_step(place):
    place.write("run/.probe.00000000.tmp", b"")
    Job.at(place).manager.step()
    assert litter(place) == []
