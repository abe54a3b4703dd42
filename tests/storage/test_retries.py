"""Single requests through a faulty proxy: what passes is retried, and nothing is misreported."""

import logging
import random
import threading

import pytest

from safeckpt.storage import retries
from safeckpt.storage.cloud import objects
from safeckpt.storage.retries import TransientError
from tests import servers
from tests.storage.contents import SMALL_PART, noise, sized
from tests.storage.places import on_servers


@on_servers
def test_every_kind_of_request_outlasts_every_passing_fault(
    place, proxy, quick_retries, monkeypatch
):
    monkeypatch.setattr(objects, "PART_SIZE", SMALL_PART)
    store, top = place.store()
    for fault in (500, 502, 503, 429, "reset", "lost", "short"):
        proxy.faults.clear()
        proxy.fail_once(fault)
        path = f"{top}/{fault}"
        data = noise(SMALL_PART + 1 if fault in (503, "lost") else 1000)
        store.write(f"{path}/file", *sized(data))
        assert store.names(path) == ["file"], fault
        assert store.size(f"{path}/file") == len(data), fault
        assert store.read(f"{path}/file", 1, len(data) - 1) == data[1:], fault
        assert not store.is_file(f"{path}/absent"), fault
        store.remove(f"{path}/file")
        assert len(proxy.faults) >= 5, fault
    assert place.files() == []
    assert place.uploads() == []


@on_servers
def test_a_lasting_fault_is_never_a_missing_file_a_short_file_or_an_empty_directory(
    place, proxy, impatient
):
    place.write("run/file", noise(1000))
    store, path = place.store()
    for fault in (503, 404, "reset", "short", "shortened", "empty"):
        proxy.fault = lambda request, fault=fault: fault
        for call in (lambda: store.names(path), lambda: store.read(f"{path}/file", 0, 1000)):
            with pytest.raises(OSError) as caught:
                call()
            assert not isinstance(caught.value, FileNotFoundError), fault
            assert place.url() in str(caught.value)
        if fault not in ("short", "shortened"):  # the reply to a HEAD has no body to cut
            with pytest.raises(OSError) as caught:
                store.size(f"{path}/file")
            assert not isinstance(caught.value, FileNotFoundError), fault


@on_servers
def test_a_write_that_only_a_gateway_acknowledged_is_not_taken_for_done(
    place, proxy, quick_retries
):
    proxy.fail_once("empty", lambda request: request.changes)
    store, path = place.store()
    store.publish(f"{path}/file", *sized(b"data"))
    assert place.read("run/file") == b"data"


@on_servers
def test_a_refusal_is_not_repeated(place, proxy):
    store, path = place.store()
    for status, kind in {403: PermissionError, 400: OSError}.items():
        proxy.requests.clear()
        proxy.fault = lambda request, status=status: status
        with pytest.raises(kind, match="Could not write"):
            store.write(f"{path}/file", *sized(b"data"))
        assert len(proxy.requests) == 1, status


@on_servers
def test_a_request_that_stalls_is_sent_again(place, proxy, quick_retries, monkeypatch):
    store, path = place.store()
    store.names(path)
    monkeypatch.setattr(objects, "TIMEOUT", 0.5)
    over = threading.Event()

    def stall(request):
        proxy.fault = lambda request: monkeypatch.setattr(objects, "TIMEOUT", 60)
        over.wait()
        return "reset"

    proxy.fault = stall
    store.write(f"{path}/file", *sized(b"data"))
    over.set()
    assert place.read("run/file") == b"data"


@on_servers
def test_a_server_that_is_not_there_is_given_up(place, impatient):
    place.go_through(servers.free_port())
    store, path = place.store()
    with pytest.raises(OSError, match=r"Could not list .* Gave up after \d+ attempts"):
        store.names(path)


def test_pauses_grow_and_end_and_the_clean_up_does_not_wait_as_long_again(monkeypatch, caplog):
    class Clock:
        now, pauses = 1000.0, ()

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now, self.pauses = self.now + seconds, (*self.pauses, seconds)

    def fail():
        raise TransientError("Could not write it.")

    def time_to_give_up():
        start = clock.now
        with pytest.raises(OSError, match="Gave up") as caught:
            retrier.run(fail)
        assert not isinstance(caught.value, TransientError)
        return clock.now - start

    clock, retrier, generator = Clock(), retries.Retrier(), random.getstate()
    monkeypatch.setattr(retries, "time", clock)
    with caplog.at_level(logging.INFO, "safeckpt"):
        assert 30 <= time_to_give_up() <= 34
    assert clock.pauses[0] <= 0.05 and 2 <= clock.pauses[-1] <= 4
    assert caplog.messages == ["Could not write it. Trying again."] * len(clock.pauses)
    assert time_to_give_up() < 6
    assert retrier.run(lambda: "it is back") == "it is back"
    assert time_to_give_up() >= 30
    assert random.getstate() == generator  # or a retry would change the training
