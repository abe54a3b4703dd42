"""What the commit protocol relies on, held against every store."""

import gc
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeckpt.storage.cloud import gcs, objects
from safeckpt.storage.cloud.streams import Filler, cut
from tests import servers
from tests.storage.contents import SMALL_PART, failing, noise, sized
from tests.storage.places import on


@pytest.fixture
def opened(place, monkeypatch):
    monkeypatch.setattr(objects, "PART_SIZE", SMALL_PART)
    store, path = place.store()
    store.make_directory(path)
    return store, path


def test_files_come_back_whole_and_by_range(place, opened, monkeypatch):
    monkeypatch.setattr(gcs, "_MOST_SOURCES", 2)
    store, path = opened
    for name, data in {"small": noise(1000), "in parts": noise(2 * SMALL_PART + 1)}.items():
        store.write(f"{path}/{name}", *sized(data))
        assert place.read(f"run/{name}") == data
        assert store.size(f"{path}/{name}") == len(data)
        buffers = [memoryview(bytearray(size)) for size in (1, 0, 700, len(data) - 708)]
        with store.open(f"{path}/{name}") as read_into:
            read_into(7, buffers)
        assert b"".join(buffers) == data[7:]
        assert store.read(f"{path}/{name}", 5, 0) == b""
    assert place.files() == ["in parts", "small"]
    assert place.uploads() == []


def test_a_read_past_the_end_is_an_eof_error(opened):
    store, path = opened
    store.write(f"{path}/file", *sized(b"0123456789"))
    for offset, size in [(0, 11), (9, 2), (10, 1), (50, 1)]:
        with pytest.raises(EOFError):
            store.read(f"{path}/file", offset, size)


def test_what_is_not_there_is_missing_and_a_directory_is_no_file(place, opened):
    store, path = opened
    place.write("run/directory/file", b"1")
    place.write("run/directory2", b"1")
    assert sorted(store.names(path)) == ["directory", "directory2"]
    assert store.names(f"{path}/dir") == []
    for name in ("absent", "directory", "dir"):
        with pytest.raises(FileNotFoundError):
            store.size(f"{path}/{name}")
    with pytest.raises(FileNotFoundError):
        store.read(f"{path}/absent", 0, 1)
    store.remove(f"{path}/absent")
    store.remove_directory(f"{path}/absent")


def test_nothing_is_cached(place, opened):
    store, path = opened
    assert store.names(path) == []
    for data in (b"first", b"the second"):
        place.write("run/file", data)
        assert store.names(path) == ["file"]
        assert store.read(f"{path}/file", 0, store.size(f"{path}/file")) == data
    place.delete("run/file")
    assert store.names(path) == []
    assert not store.is_file(f"{path}/file")


def test_paths_are_literal(place):
    names = ["run1", "run[1]", "run?", "run*", "run#1", "run%31", "a b+é", "{x}", "lr?x=1"]
    for name in names:
        store, path = place.store(name)
        assert store.describe(path).endswith(f"/{name}")
        assert store.names(path) == []
        store.make_directory(path)
        store.publish(f"{path}/{name}", *sized(name.encode()))
    store, top = place.store("")
    for at, name in reversed(list(enumerate(names))):
        assert sorted(store.names(top)) == sorted(names[: at + 1])
        assert store.read(f"{top}/{name}/{name}", 0, len(name.encode())) == name.encode()
        store.remove(f"{top}/{name}/{name}")
        store.remove_directory(f"{top}/{name}")
    assert place.files("") == []


def test_a_directory_that_holds_a_file_is_not_removed(place, opened):
    store, path = opened
    place.write("run/notes.txt", b"mine")
    store.remove_directory(path)
    assert place.files() == ["notes.txt"]


@pytest.mark.parametrize("size", [100, SMALL_PART + 100])
@pytest.mark.slow
def test_a_content_that_fails_publishes_nothing_and_keeps_its_error(place, opened, size):
    store, path = opened
    store.publish(f"{path}/old", *sized(b"as it was"))
    error = ConnectionResetError("not the store's, so not for it to retry")
    for name in ("old", "new"):
        with pytest.raises(ConnectionResetError) as caught:
            store.publish(f"{path}/{name}", *failing(noise(size), error))
        assert caught.value is error
    gc.collect()  # fsspec's files publish what they hold when they are collected
    assert place.files() == ["old"]
    assert place.read("run/old") == b"as it was"
    assert place.uploads() == []


def test_publishing_replaces(place, opened):
    store, path = opened
    for data in (b"the first", noise(SMALL_PART + 1), b"3"):
        store.publish(f"{path}/file", *sized(data))
        assert place.read("run/file") == data
    assert place.files() == ["file"]


def test_a_duplicate_outlives_its_source(place, opened):
    store, path = opened
    store.write(f"{path}/source", *sized(b"frozen"))
    made = store.duplicate(f"{path}/source", f"{path}/copy")
    assert made == (place.kind not in ("renaming", "bare"))
    store.remove(f"{path}/source")
    assert not store.duplicate(f"{path}/source", f"{path}/another")
    assert {name: place.read(f"run/{name}") for name in place.files()} == (
        {"copy": b"frozen"} if made else {}
    )


@on("memory", *servers.CHOSEN)
def test_a_store_in_use_can_be_pickled(opened):
    store, path = opened
    store.write(f"{path}/file", *sized(b"1"))
    assert pickle.loads(pickle.dumps(store)).names(path) == ["file"]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.sampled_from([0, 1, 7, 1000, 70_000]), max_size=8), st.integers(900, 90_000))
def test_parts_hold_the_same_bytes_however_they_are_read(sizes, part_size):
    pieces = [noise(size, seed) for seed, size in enumerate(sizes)]
    whole = b"".join(pieces)
    parts = list(cut(pieces, len(whole), part_size))
    assert all(len(part) == part_size for part in parts[:-1])
    assert b"".join(b"".join(iter(lambda p=part: p.read(999), b"")) for part in parts) == whole

    buffers = [memoryview(bytearray(size)) for size in random.Random(0).sample(sizes, len(sizes))]
    filler = Filler(buffers)
    for part in parts:
        chunks = aiter(part)
        while (chunk := _step(chunks)) is not None:
            filler.feed(chunk)
    assert b"".join(buffers) == whole


def _step(chunks):
    try:
        anext(chunks, None).send(None)
    except StopIteration as stop:
        return stop.value


@pytest.mark.parametrize("size", [9, 11])
def test_a_content_of_another_size_than_announced_gives_no_last_part(size):
    with pytest.raises(ValueError, match="differs in size"):
        next(cut([b"0123456789"], size, 100))
