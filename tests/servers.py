"""Real storage servers on loopback, each in a process of its own, for tests and benchmarks.

    with moto() as server:
        manager = CheckpointManager(server.url("run"), storage_options=server.options)

MinIO and Azurite come from ``.ci/install-stores``, or from the PATH.
"""

import base64
import contextlib
import dataclasses
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from tests import loopback  # noqa: F401  (the benchmarks come here without conftest.py)

BUCKET = "checkpoints"
_TOOLS = Path(__file__).parent.parent / ".tools"
_KEY, _SECRET = "loopback-key", "loopback/secret+0123456789"
_ACCOUNT, _ACCOUNT_KEY = "loopback", base64.b64encode(b"a key for tests on loopback").decode()


@dataclasses.dataclass(frozen=True)
class Server:
    """A running server with one empty bucket."""

    protocol: str
    port: int
    host: str = "127.0.0.1"

    @property
    def endpoint(self):
        return f"http://{self.host}:{self.port}"

    def url(self, path=""):
        return f"{self.protocol}://{BUCKET}/{path}"

    @property
    def options(self):
        """The ``storage_options`` that reach it. They are plain JSON."""
        if self.protocol == "s3":
            return {"endpoint_url": self.endpoint, "key": _KEY, "secret": _SECRET}
        if self.protocol == "gs":
            return {"endpoint_url": self.endpoint, "token": "anon", "project": "tests"}
        return {
            "connection_string": f"DefaultEndpointsProtocol=http;AccountName={_ACCOUNT};"
            f"AccountKey={_ACCOUNT_KEY};BlobEndpoint={self.endpoint}/{_ACCOUNT};"
        }

    def filesystem(self):
        """A plain fsspec client, to look at the bucket from outside."""
        import fsspec

        fresh = {"skip_instance_cache": True, "use_listings_cache": False}
        return fsspec.filesystem(self.protocol, **self.options, **fresh)


@contextlib.contextmanager
def moto():
    """An S3 imitation from PyPI. It accepts any credentials."""
    server = Server("s3", free_port())
    command = [sys.executable, "-m", "moto.server", "-H", server.host, "-p", str(server.port)]
    with _running(server, lambda _: command, "/moto-api/"):
        server.filesystem().mkdir(BUCKET)
        yield server


@contextlib.contextmanager
def minio(parent=None):
    """A real S3 server, with its data in a temporary directory under ``parent``."""
    server = Server("s3", free_port())
    program = _find("minio", "minio/bin")
    address = f"{server.host}:{server.port}"
    environment = {
        "MINIO_ROOT_USER": _KEY,
        "MINIO_ROOT_PASSWORD": _SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }

    def command(home):
        certificates = f"--certs-dir={home}/certs"
        return [program, "server", f"{home}/data", f"--address={address}", certificates, "--quiet"]

    with _running(server, command, "/minio/health/cluster", environment, parent):
        server.filesystem().mkdir(BUCKET)
        yield server


@contextlib.contextmanager
def azurite():
    """Microsoft's emulator of Azure Blob Storage."""
    server = Server("az", free_port())
    command = [
        _find("azurite-blob", "azurite/node_modules/.bin"),
        *("--blobHost", server.host, "--blobPort", str(server.port), "--silent"),
        *("--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"),
        "--disableProductStyleUrl",
    ]
    with _running(
        server, lambda _: command, "/", {"AZURITE_ACCOUNTS": f"{_ACCOUNT}:{_ACCOUNT_KEY}"}
    ):
        server.filesystem().mkdir(BUCKET)
        yield server


@contextlib.contextmanager
def gcs():
    """PyPI's gcp-storage-emulator. It accepts any credentials, and serves one request at a time."""
    server = Server("gs", free_port())
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host", server.host, "--port", str(server.port)]
    with _running(server, lambda _: command, "/"):
        fs = server.filesystem()
        fs.call("POST", "b", json={"name": BUCKET})
        # It would keep what is deleted, and slow down with each object.
        fs.call(
            "PATCH", f"b/{BUCKET}", json={"softDeletePolicy": {"retentionDurationSeconds": "0"}}
        )
        yield server


SERVERS = {"moto": moto, "minio": minio, "azurite": azurite, "gcs": gcs}
#: The servers that this run of the tests uses.
CHOSEN = list(SERVERS) if os.environ.get("SAFECKPT_TEST_STORES") == "all" else ["moto"]

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _find(program, directory):
    found = shutil.which(program, path=_TOOLS / directory) or shutil.which(program)
    if found is None:
        raise RuntimeError(f"{program} is not installed. Run .ci/install-stores.")
    return found


@contextlib.contextmanager
def _running(server, command, health, environment=None, parent=None):
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix="server-") as home,
        open(Path(home, "log"), "wb") as log,
    ):
        process = subprocess.Popen(
            command(home),
            cwd=home,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + 120
            while not _answers(server.endpoint + health):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield
        finally:
            process.kill()
            process.wait()


def _answers(url):
    try:
        _direct.open(url, timeout=10).close()
    except urllib.error.HTTPError as error:
        error.close()
        return error.code < 500
    except OSError:
        return False
    return True
