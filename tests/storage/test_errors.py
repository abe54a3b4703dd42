"""A store that cannot be used says why, is never an empty root, and gives no credential away."""

import base64
import logging
import sys
import traceback

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

import safeckpt
from safeckpt.storage.cloud.redaction import redact
from tests import servers
from tests.storage.jobs import Job, litter
from tests.storage.places import S3, on, on_servers

SECRET = base64.b64encode(b"\xfb\xff a secret with a slash and a plus").decode()


def refusals(url, options, kind=OSError):
    """All that is shown of the error of each way in."""
    job = Job(url, options)
    for call in (
        job.restore,
        lambda: job.save(1),
        lambda: safeckpt.checkpoints(url, storage_options=options),
        lambda: safeckpt.open_checkpoint(url, storage_options=options),
        lambda: safeckpt.load(url, storage_options=options),
        lambda: safeckpt.load_weights(job.model, url, storage_options=options),
        lambda: safeckpt.save({"step": 1}, url, storage_options=options),
    ):
        with pytest.raises(kind) as caught:
            call()
        assert not isinstance(caught.value, FileNotFoundError)
        chain = [caught.value]
        while link := chain[-1].__cause__ or chain[-1].__context__:  # hidden ones too
            chain.append(link)
        yield "".join(traceback.format_exception(caught.value)) + repr(chain)


@on_servers
def test_a_mistyped_bucket_is_an_error_and_is_not_created(place):
    url = f"{place.server.protocol}://chekpoints/run"
    for shown in refusals(url, place.options):
        assert f"{url}: its bucket or container does not exist" in shown
    assert not place.fs.exists("chekpoints")


@on_servers
def test_bad_credentials_are_an_error_that_does_not_show_them(place, proxy, caplog, quick_retries):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "safeckpt")
    if place.kind in S3:
        place.options["secret"] = SECRET
    elif place.kind == "azurite":
        place.options["connection_string"] += f"AccountKey={SECRET};"
    if place.kind in ("moto", "gcs"):  # they take any credentials
        proxy.fault = lambda request: 403
    for shown in refusals(place.url(), place.options, PermissionError):
        assert "Check the credentials" in shown
        assert SECRET not in shown + caplog.text


@on(*S3)
def test_credentials_that_are_limited_to_the_root_will_do(place, proxy):
    """The proxy answers as S3 does under a policy for one prefix: 403, where it would say 404."""
    prefix, written, hidden = f"{place.base.partition('/')[2]}/run/", set(), "no name"

    def policy(request):
        key = request.target.partition("?")[0]
        if prefix not in request.target or hidden in key:
            return 403
        if request.changes:
            written.add(key)
        return None if key in written or "list-type" in request.target else 403

    proxy.fault = policy
    job = Job.at(place, keep_last=1)
    assert job.restore() is None
    job.save(1)
    place.write("run/step-000000000-w0-0123456789abcdef-1/model-00000.safetensors", b"crashed")
    job.save(2)
    assert (Job.at(place).restore(), litter(place)) == (2, [])
    hidden = "manifest.json"  # one that is there, and forbidden, is not missing
    with pytest.raises(PermissionError):
        Job.at(place).restore()


@pytest.mark.parametrize(
    ("protocol", "package", "extra"),
    [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")],
)
def test_a_missing_package_names_its_extra(monkeypatch, protocol, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(_registry, protocol, raising=False)
    for shown in refusals(f"{protocol}://bucket/run", None):
        assert f"safeckpt[{extra}]" in shown


def test_a_mistyped_protocol_is_named():
    for shown in refusals("s4://bucket/run", None):
        assert "fsspec knows no s4://" in shown


def test_a_mistyped_option_is_named():
    options = {"endpoint_url": f"http://127.0.0.1:{servers.free_port()}", "secert": SECRET}
    for shown in refusals("s3://bucket/run", options):
        assert "'secert'" in shown and SECRET not in shown


@pytest.mark.parametrize("error", [ConnectionError, RuntimeError, ValueError])
@pytest.mark.parametrize("when", ["connecting", "asking"])
def test_a_client_that_tells_all_is_not_repeated(monkeypatch, caplog, impatient, error, when):
    secrets = ["hunter2", "in-the-query", "in-an-option", "nested", "in-the-environment"]
    url = f"leaky://me:{secrets[0]}@host/run?token={secrets[1]}"
    options = {"pat": secrets[2], "client": {"headers": [{"x": f"Bearer {secrets[3]}"}]}}

    class Leaky(MemoryFileSystem):
        protocol = "leaky"

        def __init__(self, **options):
            super().__init__()
            if when == "connecting":
                self.tell_all()

        def tell_all(self, *arguments, **keywords):
            raise error(f"{url} {options} {' '.join(secrets)}") from KeyError(*secrets)

        info = ls = makedirs = tell_all

    monkeypatch.setitem(_registry, "leaky", Leaky)
    monkeypatch.setenv("AWS_SESSION_TOKEN", secrets[4])
    caplog.set_level(logging.DEBUG, "safeckpt")
    for shown in refusals(url, options):
        assert "leaky://host" in shown
        assert not [secret for secret in secrets if secret in shown + caplog.text]


def test_secrets_are_hidden_however_a_message_spells_them():
    options = {"secret": "a/b+c", "pin": "key", "connection_string": "Name=me;AccountKey=Zm9v=="}
    text = "a/b+c a%2Fb%2Bc Zm9v== https://u:p@host/x?sig=abc&sp=r, the key of a monkey"
    expected = "*** *** *** https://host/x?sig=***&sp=r, the *** of a monkey"
    assert redact(text, "s3://bucket", options) == expected


@on(*S3)
def test_credentials_in_a_url_work_and_reach_no_file_path_or_log(place, caplog):
    caplog.set_level(logging.DEBUG, "safeckpt")
    key, secret = place.options.pop("key"), place.options.pop("secret")
    job = Job(place.url().replace("://", f"://{key}:{secret}@"), place.options)
    saved = job.save(1)
    assert job.restore() == 1
    assert saved.path.startswith(place.url())
    files = [place.read(f"run/{name}").decode("latin-1") for name in place.files()]
    shown = " ".join([repr(saved), repr(job.manager), caplog.text, *files])
    assert key not in shown and secret not in shown
