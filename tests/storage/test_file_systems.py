"""SFTP, FTP, HDFS, the Hub, and file systems of the user's own."""

import io
import itertools
import os
import threading

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import safeckpt
from safeckpt.storage import may_pass, resolve
from safeckpt.storage.cloud.generic import GenericStore
from tests.storage import hosts
from tests.storage.contents import noise, sized
from tests.storage.jobs import Job, litter, steps
from tests.storage.places import Place, RenamingFileSystem, on


def at(*kinds):
    return pytest.mark.parametrize("host", kinds, indirect=True)


@pytest.fixture
def place(request, tmp_path):
    """The server's directory, seen from outside."""
    return Place(getattr(request, "param", "disk"), tmp_path)


@pytest.fixture
def host(request, place, quick_retries):
    with getattr(hosts, request.param)(place.base) as host:
        host.job = lambda **options: Job(f"{host.url}/new/run", host.options, **options)
        yield host


@at("sftp", "ftp", "webhdfs", "arrow")
def test_a_run_starts_saves_expires_and_resumes(host, place):
    job = host.job(keep_last=1, table_bytes=200_000)
    assert job.restore() is None
    job.manager.step()
    job.save(1)
    place.write("new/run/step-000000000-w0-0123456789abcdef-1/model-00000.safetensors", b"crashed")
    job.save(2)
    assert host.job(table_bytes=200_000).restore() == 2
    assert (steps(place, "new/run"), litter(place, "new/run")) == ([2], [])


@at("sftp", "ftp", "webhdfs", "arrow")
def test_a_single_file_is_replaced(host, place):
    for epoch in (1, 2, 3):
        safeckpt.save({"epoch": epoch}, f"{host.url}/best", storage_options=host.options)
        assert (place.files(""), safeckpt.load(place.url("best"))) == (["best"], {"epoch": epoch})
    with pytest.raises(FileNotFoundError):
        safeckpt.load(f"{host.url}/absent", storage_options=host.options)


@at("arrow")
def test_hdfs_is_read_by_range(host, place, monkeypatch):
    from fsspec.implementations.arrow import ArrowFile

    def read(file, *size):
        sizes.append(len(data := file.stream.read(*size)))
        return data

    sizes, data = [], noise(1000)
    place.write("file", data)
    monkeypatch.setattr(ArrowFile, "read", read)
    store, path = resolve(f"{host.url}/file")
    assert [store.read(path, offset, 10) for offset in (0, 500)] == [data[:10], data[500:510]]
    assert sizes == [10, 10]


@at("webhdfs")
@pytest.mark.parametrize("on_data_node", [False, True])
def test_a_busy_name_node_or_a_failing_data_node_is_waited_for(host, on_data_node):
    failure = (500, "IOException") if on_data_node else (403, "StandbyException")
    seen = set()

    def fault(operation, node):
        if node == on_data_node and operation not in seen:
            seen.add(operation)
            return failure
        return None

    host.fault = fault
    host.job().save(1)
    assert host.job().restore() == 1
    assert "OPEN" in seen


@at("sftp")
def test_connections_that_were_dropped_while_idle_are_made_anew(host, place):
    job = host.job(keep_last=1)
    job.save(1)
    host.hang_up()
    job.save(2)
    host.hang_up()
    assert (job.restore(), litter(place, "new/run")) == (2, [])


@at("sftp")
def test_a_file_that_the_server_loses_at_its_close_is_not_reported_as_saved(host, impatient):
    job = host.job(keep_last=1)
    job.save(1)
    host.loses_data = lambda: True
    with pytest.raises(OSError, match="does not hold the file"):
        job.save(2)
    host.loses_data = bool
    assert job.restore() == 1


@at("sftp")
def test_an_sftp_server_needs_no_rename_and_a_wrong_password_is_not_repeated(host, place):
    host.renames = False
    host.job().save(1)
    assert (host.job().restore(), litter(place, "new/run")) == (1, [])
    with pytest.raises(PermissionError):
        Job(host.url.replace(hosts.PASSWORD, "wrong") + "/run", host.options).restore()


@at("ftp")
@pytest.mark.parametrize("reply", ["425 No data connection", "550 Permission denied"])
@pytest.mark.parametrize("where", ["", "/new", "step-"])
def test_an_ftp_listing_that_fails_is_no_empty_root(host, place, impatient, reply, where):
    host.job().save(1)
    host.refuse = lambda command, path: command in ("MLSD", "LIST") and where in path and reply
    with pytest.raises(OSError) as caught:
        host.job().restore()
    assert not isinstance(caught.value, FileNotFoundError)
    assert (steps(place, "new/run"), litter(place, "new/run")) == ([1], [])


def test_a_repository_that_the_token_cannot_see_is_no_empty_root():
    with hosts.web(lambda target, sent: (404, {}, {"X-Error-Code": "RepoNotFound"})) as address:
        options = {"endpoint": f"http://{address}", "token": "hf_lacks_access"}
        with pytest.raises(OSError, match=r"hf://me/private/run.*no empty directory") as caught:
            Job("hf://me/private/run", options).restore()
    assert not may_pass(caught.value) and not isinstance(caught.value, FileNotFoundError)


@on("renaming")
def test_no_false_not_found_makes_a_restore_start_over_or_fall_back(place, monkeypatch, impatient):
    def lying(call):
        def run(fs, path, *arguments, **options):
            if not inside and lies(next(calls)):
                raise FileNotFoundError(path)
            inside.append(call)
            try:
                return call(fs, path, *arguments, **options)
            finally:
                inside.pop()

        return run

    monkeypatch.setattr(GenericStore, "threads", 1)
    monkeypatch.setattr("safeckpt.manager.ResumeCheck.restored", lambda *_: None)  # it never raises
    job, inside = Job.at(place), []
    job.save(1)
    job.save(2)
    for name in ("ls", "info", "cat_file"):
        monkeypatch.setattr(RenamingFileSystem, name, lying(getattr(RenamingFileSystem, name)))
    monkeypatch.setattr("safeckpt.storage.retries.FIRST_PAUSE", 0.001)
    for first in itertools.count():
        calls, lies = itertools.count(), lambda call, first=first: call == first
        assert Job.at(place).restore() == 2
        if next(calls) <= first:
            break
        if first % 4 == 0:
            calls, lies = itertools.count(), lambda call, first=first: call >= first
            with pytest.raises(OSError, match="not found") as caught:
                Job.at(place).restore()
            assert may_pass(caught.value)
    assert first > 10


@on("renaming")
@pytest.mark.parametrize("ignored", [("mv",), ("cp_file",), ("mv", "cp_file")])
def test_a_rename_or_a_copy_that_does_nothing_is_found_out(place, monkeypatch, ignored):
    def unsupported(*arguments):
        raise NotImplementedError

    monkeypatch.setattr(RenamingFileSystem, "mv", unsupported)
    for name in ignored:
        monkeypatch.setattr(RenamingFileSystem, name, lambda *arguments: None)
    store, path = place.store("file")
    for data in (b"old", b"new"):
        store.publish(path, *sized(data))
        assert (place.files(""), place.read("file")) == (["file"], data)
    assert not store.duplicate(path, f"{path}-copy")


class _Private(MemoryFileSystem):
    protocol = "private"

    def __init__(self, **options):
        super().__init__(**options)
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("private://"))


class _Upload(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            self.fs.store[self.path] = self.buffer.getvalue()
        return final


class _Minimal(AbstractFileSystem):
    """It has no directories, so it lists nothing while it is empty. It is not thread-safe."""

    protocol = "private"

    def __init__(self, **options):
        super().__init__(**options)
        self.store, self._busy = {}, threading.Lock()

    def ls(self, path, detail=True, **options):
        assert self._busy.acquire(blocking=False)
        os.sched_yield()
        prefix, found = f"{path}/".lstrip("/"), {}
        for name in (name for name in self.store if name.startswith(prefix)):
            head, slash, _ = name[len(prefix) :].partition("/")
            kind = "directory" if slash else "file"
            found[head] = {"name": prefix + head, "size": len(self.store[name]), "type": kind}
        self._busy.release()
        if not found:
            raise FileNotFoundError(path)
        return list(found.values())

    def _open(self, path, mode="rb", **options):
        if mode == "rb":
            return io.BytesIO(self.store[path])
        return _Upload(self, path, mode)

    def _rm(self, path):
        self.store.pop(path, None)


@pytest.mark.parametrize("kind", [_Private, _Minimal])
def test_a_file_system_may_keep_its_files_on_its_instance(monkeypatch, kind):
    monkeypatch.setitem(_registry, "private", kind)
    kind.clear_instance_cache()
    for step in (1, 2):
        job = Job("private://all/run", keep_last=1, background=True)
        assert job.restore() == (step - 1 or None)
        job.become(step)
        job.manager.async_save(step).result()
    assert (safeckpt.load("private://all/run")["table"] == torch.tensor(2)).all()
    assert len([name for name in fsspec.filesystem("private").store if "manifest" in name]) == 1


@on("renaming")
def test_an_unknown_file_system_gets_a_new_client_after_a_failure(place, monkeypatch, impatient):
    def broken(*arguments, **options):
        raise ConnectionResetError

    job = Job.at(place)
    job.save(1)
    cached = fsspec.filesystem("renaming")
    for name in ("ls", "info", "open"):
        monkeypatch.setattr(cached, name, broken)
    job.save(2)
    assert job.restore() == 2
