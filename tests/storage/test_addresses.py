"""URLs as people write them, and file systems other than the three clouds."""

import errno
import functools
import io
import itertools
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile

import safeckpt
from safeckpt.storage import resolve, same_place
from safeckpt.storage.cloud.address import Address
from safeckpt.storage.cloud.base import RemoteStore
from safeckpt.storage.cloud.generic import GenericStore
from safeckpt.storage.local import LocalStore
from tests import servers
from tests.storage.contents import MIB, failing, noise, sized
from tests.storage.jobs import Job
from tests.storage.places import BareFileSystem, RenamingFileSystem, on, on_servers


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/run/", "s3://bucket/run"),
        ("s3://bucket", "s3://bucket"),
        ("s3://bucket/me@host/lr?x=1#2", "s3://bucket/me@host/lr?x=1#2"),
        ("s3://bucket/a::b", "s3://bucket/a::b"),
        ("s3://KEY:se/cr+et@bucket/run", "s3://bucket/run"),
        ("s3://arn:aws:s3:x:1:accesspoint/a/r@1", "s3://arn:aws:s3:x:1:accesspoint/a/r@1"),
        ("abfs://box@me.dfs.core.windows.net/run", "abfs://box@me.dfs.core.windows.net/run"),
        ("az://box/run?sv=2025&sig=abc%2F&sp=rw", "az://box/run"),
        ("sftp://me:p@ss@host:22/home/run", "sftp://host:22/home/run"),
        ("https://token@host:8443/a@b/model.pt?X=1", "https://host:8443/a@b/model.pt"),
        ("memory:///run", "memory:///run"),
        ("simplecache::s3://bucket/run", "s3://bucket/run"),
        ("zip://a.pt::s3://KEY:secret@bucket/all.zip", "zip://a.pt::s3://bucket/all.zip"),
    ],
)
def test_a_url_is_shown_as_written_less_its_credentials(url, shown):
    store, path = resolve(url)
    assert store.describe(path) == shown


@pytest.mark.parametrize(
    "url", ["s3://", "gs://me:hunter2@bucket/run", "s3://bucket/a?X-Amz-Signature=hunter2"]
)
def test_a_url_that_cannot_work_is_refused_at_once(url):
    with pytest.raises(ValueError, match=r"no bucket|storage_options") as caught:
        resolve(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("existing", "written", "meant"),
    [
        ([], "my%20runs/%C3%A9", "my runs/é"),
        (["my runs"], "my%20runs/a", "my runs/a"),
        (["my%20runs"], "my%20runs/a", "my%20runs/a"),
        (["my%20runs/a", "my runs/a"], "my%20runs/a", "my%20runs/a"),  # release 0.1.0 saved there
        (["my%20runs/a", "my runs/b"], "my%20runs/b", "my runs/b"),
        ([], "10%25", "10%"),
        *[([], name, name) for name in ("10%_a%20b", "top5%acc", "a%2Fb", "a%00", "a?b#c")],
    ],
)
def test_a_file_url_is_decoded_unless_it_is_meant_as_written(tmp_path, existing, written, meant):
    for name in existing:
        (tmp_path / name).mkdir(parents=True)
    for prefix in ("file://", "file://localhost", "simplecache::file://"):
        assert resolve(f"{prefix}{tmp_path}/{written}")[1] == str(tmp_path.resolve() / meant)
    assert resolve(tmp_path / written)[1] == str(tmp_path.resolve() / written)


def test_options_must_be_a_mapping():
    with pytest.raises(TypeError, match="storage_options must be a mapping"):
        Address.parse("s3://bucket", "key=hunter2")


def test_azure_takes_the_account_and_the_signature_from_a_url():
    for url in ("box@me.dfs.core.windows.net/a/b", "me.dfs.core.windows.net/box/a/b"):
        store, path = resolve(f"abfs://{url}?sv=2025&sig=abc")
        assert store._blob(path).url == "https://me.blob.core.windows.net/box/a/b?sv=2025&sig=abc"


@on_servers
def test_a_cache_in_front_of_a_url_is_left_out(place, tmp_path):
    options = {place.server.protocol: place.options, "simplecache": {"cache_storage": tmp_path}}
    store, path = resolve(f"simplecache::{place.url('file')}", options)
    for data in (b"old", b"new"):
        place.write("file", data)
        assert store.read(path, 0, 3) == data
    store, path = resolve(f"filecache::file://{tmp_path}")
    assert isinstance(store, LocalStore) and path == str(tmp_path.resolve())


@on("memory")
def test_a_chain_reads_from_inside_an_archive(place):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("run/file", b"packed")
    place.write("all.zip", archive.getvalue())
    store, path = resolve(f"zip://run::{place.url('all.zip')}")
    assert store.names(path) == ["file"]
    assert store.read(f"{path}/file", 2, 4) == b"cked"


def test_a_web_server_serves_files_and_its_absence_is_no_missing_file(tmp_path, impatient):
    (tmp_path / "file").write_bytes(b"0123456789")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)  # it ignores ranges
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        store, path = resolve(f"{url}/file?sig=hunter2")
        assert (store.size(path), store.read(path, 3, 4)) == (10, b"3456")
        assert not store.is_file(f"{path}-absent")
        server.shutdown()
    store, path = resolve(f"http://127.0.0.1:{servers.free_port()}/file?sig=hunter2")
    with pytest.raises(OSError, match="Gave up") as caught:
        store.is_file(path)
    assert "hunter2" not in str(caught.value)


class _Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final:
            self.fs.published.append(self.path)
            MemoryFileSystem().pipe_file(self.path, b"".join(self.parts))


class _Buffered(MemoryFileSystem):
    """Like most object stores' clients: closing a file publishes it, however it is closed."""

    protocol = "buffered"
    published = []  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.partition("://")[2] or path)

    def _open(self, path, mode="rb", **kwargs):
        return _Upload(self, path, mode)


@on("memory")
def test_a_buffered_file_is_discarded_and_a_name_can_be_taken_over(place, monkeypatch):
    monkeypatch.setitem(_registry, "s3", _Buffered)
    store, path = resolve(f"s3:/{place.base}/file")
    assert isinstance(store, GenericStore)
    with pytest.raises(KeyboardInterrupt):
        store.write(path, *failing(noise(9 * MIB), KeyboardInterrupt()))
    assert _Buffered.published == []
    store.publish(path, *sized(noise(9 * MIB)))
    assert place.files("") == ["file"]
    assert place.read("file") == noise(9 * MIB)


@on("renaming")
def test_a_rename_whose_reply_was_lost_still_publishes(place, monkeypatch, quick_retries):
    def rename_and_fail(self, source, path):
        monkeypatch.setattr(RenamingFileSystem, "mv", rename)
        rename(self, source, path)
        raise ConnectionResetError

    rename = RenamingFileSystem.mv
    monkeypatch.setattr(RenamingFileSystem, "mv", rename_and_fail)
    store, path = place.store("file")
    store.publish(path, *sized(b"data"))
    assert place.files("") == ["file"]


@on("bare")
def test_without_a_rename_a_failed_new_file_is_removed_and_its_errno_kept(place, monkeypatch):
    def open_and_fail(self, path, mode, **kwargs):
        file = real(self, path, mode, **kwargs)
        if path.endswith("/file"):
            file.close()
            raise OSError(errno.ENOSPC, "No space left on device")
        return file

    real = BareFileSystem._open
    monkeypatch.setattr(BareFileSystem, "_open", open_and_fail)
    store, path = place.store("file")
    with pytest.raises(OSError, match=r"Could not write bare://.*No space") as caught:
        store.publish(path, *sized(b"data"))
    assert caught.value.errno == errno.ENOSPC
    assert place.files("") == []


_MINIO, _ACCOUNT = {"endpoint_url": "http://127.0.0.1:9"}, {"account_name": "me"}
#: Each list holds spellings of one place.
PLACES = [
    [("s3://b/run", None), ("s3a://k:s@b/run/", {"endpoint_url": "https://s3.amazonaws.com"})],
    [("s3://b/run", _MINIO), ("s3://b/run", {"client_kwargs": {"endpoint_url": "localhost:9/"}})],
    [("s3://b/run2", None), ("simplecache::s3://b/run2", None)],
    [("gs://b/run", None), ("gcs://b/run", {"project": "p"})],
    [
        ("az://b/run", _ACCOUNT),
        ("abfss://b@me.dfs.core.windows.net/run", None),
        ("abfs://b/run", {"connection_string": "AccountName=me;AccountKey=eA=="}),
    ],
    [("az://b/run", {"account_name": "other"})],
    [("memory://b/run", None), ("memory:///b/run/", None)],
    [("sftp://me@host/run", None), ("ssh://host/run", None)],
    [("sftp://host/run", {"port": 2222})],
    [("/b/run", None), ("file:///b/x/../%72un", None)],
]


def test_spellings_of_one_place_are_told_from_other_places_with_no_request(monkeypatch):
    monkeypatch.setattr(RemoteStore, "_per_process", None)  # so no client can be made
    found = [(n, resolve(*spelling)) for n, place in enumerate(PLACES) for spelling in place]
    for (first, one), (second, other) in itertools.product(found, found):
        assert same_place(one, other) == (first == second), (one, other)


@on("memory", *servers.CHOSEN)
def test_a_checkpoint_of_the_own_root_under_another_spelling_continues_the_run(place):
    Job.at(place).save(1)
    url = place.url()
    for old, new in {
        "memory://": "memory:///",
        "s3:": "s3a:",
        "gs:": "gcs:",
        "az:": "abfs:",
    }.items():
        url = url.replace(old, new)
    job = Job.at(place)
    assert job.restore(safeckpt.open_checkpoint(url, storage_options=place.options)) == 1
    assert job.save(2).step == 2
