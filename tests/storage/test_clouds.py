"""What S3 and GCS answer in real use, given by a proxy in front of the tests' servers."""

import json
from urllib.parse import parse_qsl

import pytest
from fsspec.registry import _registry

import safeckpt
from safeckpt.storage import may_pass, resolve
from safeckpt.storage.cloud import objects
from safeckpt.storage.cloud.base import RemoteStore
from safeckpt.storage.cloud.generic import GenericStore
from safeckpt.storage.cloud.s3 import S3Store
from tests.storage.contents import SMALL_PART, noise, sized
from tests.storage.jobs import Job, litter, steps
from tests.storage.places import S3, on, on_servers

LARGE = noise(SMALL_PART + 1)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, quick_retries):
    monkeypatch.setattr(objects, "PART_SIZE", SMALL_PART)


def s3_error(status, code, message="No"):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def gcs_error(status, message, reason="other"):
    error = {"code": status, "message": message, "errors": [{"reason": reason}]}
    return status, json.dumps({"error": error}).encode()


def kill_an_upload(place, write):
    class Crash(BaseException):
        pass

    def crash(*arguments):
        crashed.setattr(RemoteStore, "_attempt", crash)  # nor does it clean up
        raise Crash

    store, path = place.store()
    with pytest.MonkeyPatch.context() as crashed, pytest.raises(Crash):
        crashed.setattr(type(store), "_complete", crash)
        write(store, path)


@on("moto")
def test_whatever_botocore_retries_is_retried(place, proxy):
    from botocore.retries import standard

    codes = [
        *standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES,
        *standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES,
    ]
    others = [(409, "OperationAborted"), (403, "RequestThrottled"), (509, "Any"), (522, "Any")]
    store, path = place.store()
    for status, code in [*others, *((400, code) for code in codes)]:
        proxy.fail_once(s3_error(status, code))
        store.write(f"{path}/{code}", *sized(b"data"))
        assert place.read(f"run/{code}") == b"data"
    assert len(proxy.faults) > 15


@on("moto")
def test_errors_say_whether_they_may_pass(place, proxy, impatient):
    store, path = place.store()
    for fault, passes in {
        503: True,
        "reset": True,
        s3_error(400, "Throttling"): True,
        s3_error(507, "XMinioStorageFull"): True,
        s3_error(403, "QuotaExceeded"): True,
        s3_error(404, "NoSuchBucket"): False,
        s3_error(403, "AccessDenied"): False,
        s3_error(400, "ExpiredToken"): False,
        s3_error(400, "SomethingNew"): False,
    }.items():
        proxy.fault = lambda request, fault=fault: fault
        with pytest.raises(OSError) as caught:
            store.write(f"{path}/file", *sized(b"data"))
        assert may_pass(caught.value) == passes, fault
    assert not may_pass(safeckpt.CheckpointNotFoundError("x")) and not may_pass(ValueError())


@on("moto")
@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_credentials_that_were_replaced_are_read_again(
    place, proxy, tmp_path, monkeypatch, refusal
):
    def log_in(key):
        credentials.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=x\n")
        proxy.fault = lambda request: (
            None if key in request.headers["authorization"] else s3_error(*refusal)
        )

    credentials = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    log_in("FIRST")
    job = Job(place.url(), {"endpoint_url": place.options["endpoint_url"]}, keep_last=1)
    job.save(1)
    log_in("SECOND")
    job.save(2)
    log_in("THIRD")
    assert (job.restore(), steps(place), litter(place)) == (2, [2], [])


@on_servers
def test_credentials_that_stay_refused_are_tried_a_few_times(place, proxy):
    proxy.fault = lambda request: 401
    store, path = place.store()
    with pytest.raises(PermissionError, match="Check the credentials"):
        store.write(f"{path}/file", *sized(b"data"))
    assert len(proxy.requests) == 4


@on("moto")
def test_s3_express_has_its_unfinished_uploads_removed(place, proxy):
    def express(request):
        query = dict(parse_qsl(request.target.partition("?")[2], keep_blank_values=True))
        if not query.get("prefix", "/").endswith("/"):
            return s3_error(400, "InvalidRequest")
        return None

    proxy.fault = express
    name = "step-000000000-w0-0123456789abcdef-1/model-00000.safetensors"
    kill_an_upload(place, lambda store, path: store.write(f"{path}/{name}", *sized(LARGE)))
    assert place.uploads()
    job = Job.at(place, keep_last=1, table_bytes=SMALL_PART + 8)
    job.save(1)
    job.save(2)
    assert (job.restore(), steps(place), litter(place)) == (2, [2], [])


@on(*dict.fromkeys([*S3, "gcs"]))
def test_the_upload_of_a_killed_single_file_goes_once_it_is_old(place, monkeypatch):
    def unfinished():
        return place.uploads() or [name for name in place.files() if name != "file"]

    kill_an_upload(place, lambda store, path: store.publish(f"{path}/file", *sized(LARGE)))
    store, path = place.store()
    if place.kind != "moto":  # which dates every upload in 2010
        store.publish(f"{path}/file", *sized(LARGE))
    assert unfinished()  # it may be a live job's
    monkeypatch.setattr(objects, "ABANDONED_AFTER", -60)
    store.publish(f"{path}/file", *sized(LARGE))
    assert not unfinished()
    assert place.read("run/file") == LARGE


@on(*S3)
@pytest.mark.parametrize("algorithm", ["SHA256", "CRC32"])
def test_an_upload_in_parts_carries_the_users_checksum(place, algorithm):
    place.options["s3_additional_kwargs"] = {"ChecksumAlgorithm": algorithm}
    store, path = place.store()
    for name, data in {"large": LARGE, "small": b"data"}.items():
        store.write(f"{path}/{name}", *sized(data))
        assert store.read(f"{path}/{name}", 0, len(data)) == data


@on("moto")
def test_the_requester_pays_for_every_request(place, proxy):
    place.options["requester_pays"] = True
    job = Job.at(place, keep_last=1, table_bytes=SMALL_PART + 8)
    job.save(1)
    job.save(2)
    assert job.restore() == 2
    assert all("x-amz-request-payer" in request.headers for request in proxy.requests)


@on("moto")
@pytest.mark.parametrize("changes_methods", [False, True])
def test_s3fs_under_another_name_works_and_creates_no_bucket(place, monkeypatch, changes_methods):
    import s3fs

    class Preset(s3fs.S3FileSystem):
        protocol = "second"

        def __init__(self, **options):
            super().__init__(**place.options, **options)

    class Watching(Preset):
        def _open(self, path, *arguments, **options):
            opened.append(path)
            return super()._open(path, *arguments, **options)

    opened = []
    monkeypatch.setitem(_registry, "second", Watching if changes_methods else Preset)
    url = f"second://{place.base}/run"
    assert type(resolve(url)[0]) is (GenericStore if changes_methods else S3Store)
    job = Job(url, keep_last=1)
    assert job.restore() is None
    job.save(1)
    job.save(2)
    assert (Job(url).restore(), steps(place), litter(place)) == (2, [2], [])
    assert bool(opened) == changes_methods
    for call in (Job("second://typo/run").restore, lambda: safeckpt.save({}, "second://typo/m")):
        with pytest.raises(OSError, match="bucket or container does not exist"):
            call()
    assert not place.fs.exists("typo")


@on("gcs")
def test_no_answer_of_gcs_is_a_success_but_the_object_itself(place, proxy):
    store, path = place.store()
    for number, fault in enumerate(
        [
            gcs_error(499, "The operation was cancelled."),
            gcs_error(401, "Invalid Credentials"),
            gcs_error(403, "Too many changes", "userRateLimitExceeded"),
            gcs_error(503, "The back end is invalid for now"),
            (200, b"{}"),
        ]
    ):
        proxy.fail_once(fault, lambda request: request.method == "POST")
        store.publish(f"{path}/{number}", *sized(LARGE))
        assert place.read(f"run/{number}") == LARGE
        proxy.fault = lambda request, fault=fault: fault if request.changes else None
        assert not store.duplicate(f"{path}/0", f"{path}/copy")
        proxy.fail_once(fault, lambda request, fault=fault: fault[0] != 200)
        assert store.names(path) == list("01234"[: number + 1])
        assert store.read(f"{path}/{number}", 0, 99) == LARGE[:99]
    assert place.files() == list("01234")


@on("gcs")
@pytest.mark.parametrize("retryable", [True, False])
def test_a_token_service_that_is_away_is_waited_for_and_a_refusal_is_not(place, retryable):
    from google.auth import credentials, exceptions

    class Token(credentials.Credentials):
        def refresh(self, request):
            if failures:
                raise exceptions.RefreshError(failures.pop(), retryable=retryable)
            self.token = "token"

    failures = ["No token for now"] * 9
    store, path = resolve(place.url(), {**place.options, "token": Token()})
    if retryable:
        assert (store.names(path), failures) == ([], [])
    else:
        with pytest.raises(PermissionError, match="No token"):
            store.names(path)
