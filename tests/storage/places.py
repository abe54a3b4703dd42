"""Empty directories on every back end, and a view of them that does not go through safeckpt."""

import dataclasses
import functools
import os
import secrets

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from safeckpt.storage import resolve
from tests import servers

LOCAL = ["disk", "file", "memory", "renaming", "bare"]
S3 = [name for name in servers.CHOSEN if name in ("moto", "minio")]
#: For sweeps over every request: one server for each cloud, and the real one if there is a choice.
SWEPT = [name for name in servers.CHOSEN if name not in S3[:-1]]


def on(*kinds):
    """Runs a test on these back ends alone."""
    return pytest.mark.parametrize("place", kinds, indirect=True)


on_servers = on(*servers.CHOSEN)


class RenamingFileSystem(LocalFileSystem):
    """Like SFTP: real directories, a rename, and a file that shows from its first byte on."""

    protocol = "renaming"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}://"))

    def cp_file(self, path1, path2, **kwargs):
        raise NotImplementedError


class BareFileSystem(RenamingFileSystem):
    """The same with no rename."""

    protocol = "bare"

    def mv(self, path1, path2, **kwargs):
        raise NotImplementedError


fsspec.register_implementation("renaming", RenamingFileSystem, clobber=True)
fsspec.register_implementation("bare", BareFileSystem, clobber=True)

_outside = functools.cache(servers.Server.filesystem)


class Place:
    def __init__(self, kind, tmp_path, server=None):
        self.kind, self.server = kind, server
        self.options = server.options if server else None
        if server:
            self.fs, self.base = _outside(server), f"{servers.BUCKET}/{secrets.token_hex(4)}"
            self._prefix = f"{server.protocol}://"
        elif kind == "memory":
            self.fs, self.base = fsspec.filesystem("memory"), f"/{secrets.token_hex(4)}"
            self._prefix = "memory:/"
        else:
            self.fs, self.base = LocalFileSystem(auto_mkdir=True), f"{tmp_path.resolve()}/place"
            self._prefix = "" if kind == "disk" else f"{kind}://"
            os.mkdir(self.base)

    def url(self, path="run"):
        path = path.replace("%", "%25") if self.kind == "file" else path
        return f"{self._prefix}{self.base}/{path}"

    def relative(self, url):
        """The path under this place of a URL that safeckpt gave."""
        return url.partition(self.base.lstrip("/") + "/")[2]

    def store(self, path="run"):
        return resolve(self.url(path), self.options)

    def go_through(self, port):
        self.options = dataclasses.replace(self.server, port=port).options

    def files(self, path="run"):
        """Every file under a directory, at any depth."""
        top = f"{self.base}/{path}".rstrip("/") + "/"
        return sorted(name[len(top) :] for name in self.fs.find(top) if name.startswith(top))

    def directories(self, path="run"):
        """Those right inside a directory, empty ones too."""
        if isinstance(self.fs, LocalFileSystem):
            top = f"{self.base}/{path}"
            return sorted(next(os.walk(top))[1]) if os.path.isdir(top) else []
        return sorted({name.split("/")[0] for name in self.files(path) if "/" in name})

    def uploads(self):
        """The keys of the unfinished multipart uploads, on S3."""
        if self.kind not in S3:
            return []
        uploads = self.fs.call_s3("list_multipart_uploads", Bucket=servers.BUCKET).get(
            "Uploads", []
        )
        prefix = self.base.partition("/")[2] + "/"
        return [upload["Key"] for upload in uploads if upload["Key"].startswith(prefix)]

    def read(self, path):
        return bytes(self.fs.cat_file(f"{self.base}/{path}"))

    def write(self, path, data):
        if self.kind == "gcs":  # the emulator changes the line ends in gcsfs's kind of upload
            bucket, _, key = f"{self.base}/{path}".partition("/")
            url = f"{self.server.endpoint}/upload/storage/v1/b/{bucket}/o"
            self.fs.call("POST", url, uploadType="media", name=key, data=data)
        else:
            self.fs.pipe_file(f"{self.base}/{path}", data)

    def delete(self, path):
        self.fs.rm_file(f"{self.base}/{path}")

    def release(self):
        if self.kind == "memory":
            self.fs.store.clear()
            self.fs.pseudo_dirs[:] = [""]
        elif self.kind == "gcs":  # it slows down with each object
            self.fs.call("GET", f"{self.server.endpoint}/wipe?keep-buckets=true")
