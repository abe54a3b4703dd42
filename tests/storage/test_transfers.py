"""Large files on object stores: parallel, bounded, and cleaned up after a crash."""

import ssl
import subprocess
import sys
import threading
import weakref

import pytest
from werkzeug.serving import make_ssl_devcert

from safeckpt.storage.cloud import objects
from safeckpt.storage.cloud.base import RemoteStore
from safeckpt.threads import parallel_map
from tests.storage.contents import MIB, SMALL_PART, noise, sized
from tests.storage.places import S3, on, on_servers
from tests.storage.proxy import Proxy


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(objects, "PART_SIZE", SMALL_PART)


@on_servers
def test_the_parts_of_one_file_go_up_at_once(place, proxy):
    together = threading.Barrier(3, timeout=60)  # a part that waits here alone fails

    def meet(request):
        if request.size > MIB:
            together.wait()

    proxy.fault = meet
    store, path = place.store()
    data = noise(2 * SMALL_PART + 2 * MIB)
    store.write(f"{path}/file", *sized(data))
    assert not together.broken
    assert place.read("run/file") == data


@on_servers
def test_all_uploads_together_hold_a_bounded_number_of_bytes(place, monkeypatch):
    monkeypatch.setattr(objects, "PARTS_IN_FLIGHT", 2)
    alive, most = weakref.WeakValueDictionary(), 0

    class Piece(bytearray):
        """Stands for a copy from a GPU, which lives for as long as the store refers to it."""

    def content():
        nonlocal most
        for _ in range(11):
            alive[object()] = piece = Piece(MIB)
            most = max(most, len(alive))
            yield piece

    store, path = place.store()
    parallel_map(lambda n: store.write(f"{path}/{n}", 11 * MIB, content), range(4), store.threads)
    assert 5 <= most <= 2 * 5 + 4 + 2  # two parts, each file's next piece, and a client's last


def test_the_real_limits_fit_in_the_memory_of_a_save(monkeypatch):
    monkeypatch.undo()
    assert objects.PARTS_IN_FLIGHT * objects.PART_SIZE <= 256 * MIB / 4  # allocators waste


@on_servers
def test_a_duplicate_sends_no_bytes(place, proxy):
    place.write("run/source", noise(100_000))
    store, path = place.store()
    assert store.duplicate(f"{path}/source", f"{path}/copy")
    assert place.read("run/copy") == noise(100_000)
    assert sum(request.size for request in proxy.requests) < 100
    assert not any("range" in name for request in proxy.requests for name in request.headers)


@on_servers
def test_an_upload_cut_off_by_a_crash_is_found_and_removed(place, monkeypatch):
    class Crash(BaseException):
        pass

    def crash(*arguments):
        crashed.setattr(RemoteStore, "_attempt", crash)  # nor does it clean up
        raise Crash

    store, path = place.store()
    with monkeypatch.context() as crashed, pytest.raises(Crash):
        crashed.setattr(type(store), "_complete", crash)
        store.write(f"{path}/attempt/file", *sized(noise(SMALL_PART + 1)))
    assert _unfinished(place)

    store, path = place.store()
    assert store.names(path) == ["attempt"]
    assert store.names(f"{path}/attempt") == []
    store.remove_directory(f"{path}/attempt")
    assert not _unfinished(place)
    assert place.files() == []


def _unfinished(place):
    if place.kind == "azurite":
        store, path = place.store()
        container, prefix = store._locate(path)

        async def blobs(fs):
            client = fs.service_client.get_container_client(container)
            listed = client.list_blobs(prefix, include=["uncommittedblobs"])
            return [blob.name async for blob in listed if blob.name.endswith("/file")]

        return store._wait(blobs)
    return place.uploads() if place.kind in S3 else place.files()


@on(*S3)
def test_the_users_own_upload_settings_hold(place, proxy):
    place.options["s3_additional_kwargs"] = {"Metadata": {"team": "vision"}}
    store, path = place.store()
    store.write(f"{path}/unsigned", *sized(b"data"))
    assert proxy.requests[-1].headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
    assert "x-amz-checksum-crc32" not in proxy.requests[-1].headers

    place.options["config_kwargs"] = {
        "request_checksum_calculation": "when_supported",
        "s3": {"payload_signing_enabled": True},
    }
    store, path = place.store()
    data = noise(SMALL_PART + 1)
    store.write(f"{path}/signed", *sized(data))
    parts = [request.headers for request in proxy.requests if "partNumber" in request.target]
    assert len(parts) == 2
    assert all(len(part["x-amz-content-sha256"]) == 64 for part in parts)
    assert all("x-amz-checksum-crc32" in part for part in parts)
    assert place.read("run/signed") == data
    assert place.fs.metadata(f"{place.base}/run/signed")["team"] == "vision"


@on(*S3)
def test_tls_carries_parts_and_an_untrusted_certificate_is_not_retried(place, tmp_path):
    certificate, key = make_ssl_devcert(str(tmp_path / "tls"), host="localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    proxy = Proxy(place.server.port)
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    with proxy:
        place.options["endpoint_url"] = f"https://localhost:{proxy.port}"
        store, path = place.store()
        with pytest.raises(OSError, match="certificate") as caught:
            store.names(path)
        assert "Gave up" not in str(caught.value)

        place.options["client_kwargs"] = {"verify": certificate}
        store, path = place.store()
        data = noise(SMALL_PART + 1)
        store.write(f"{path}/file", *sized(data))
        assert store.read(f"{path}/file", 0, len(data)) == place.read("run/file") == data


@on(*S3)
def test_a_listing_goes_on_past_its_first_page(place):
    for number in range(5):
        place.write(f"run/{number}/file", b"1")
    place.options["s3_additional_kwargs"] = {"MaxKeys": 2}
    store, path = place.store()
    assert store.names(path) == list("01234")


_FORK_AND_EXIT = """
import gc, multiprocessing, sys, threading
from safeckpt.storage import resolve
from safeckpt.storage.cloud import objects
from tests.storage.contents import SMALL_PART, sized

objects.PART_SIZE = SMALL_PART
store, path = resolve(sys.argv[1], eval(sys.argv[2]))
assert not {"s3fs", "gcsfs", "adlfs", "botocore", "aiohttp"} & set(sys.modules)
store.write(path + "/parent", *sized(b"1"))
assert not {"torch", "numpy"} & set(sys.modules)

def child():
    gc.collect()
    store.write(path + "/child", *sized(bytes(store.read(path + "/parent", 0, 1))))

with store._slots, store._per_process("connecting", threading.Lock):  # as in mid-save
    worker = multiprocessing.get_context("fork").Process(target=child)
    worker.start()
    worker.join()
assert store.names(path) == ["child", "parent"]

def late():
    exiting.wait()
    store, path = resolve(sys.argv[1], eval(sys.argv[2]))  # so its host has to be resolved
    store.write(path + "/late", *sized(bytes(SMALL_PART + 1)))

exiting, thread = threading.Event(), threading.Thread(target=late)
thread.start()
threading._register_atexit(lambda: (exiting.set(), thread.join()))
"""


@on_servers
def test_a_store_connects_late_survives_a_fork_and_works_during_exit(place):
    options = repr(place.options).replace("127.0.0.1", "localhost")
    done = subprocess.run(
        [sys.executable, "-c", _FORK_AND_EXIT, place.url(), options],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert place.files() == ["child", "late", "parent"]
