"""S3 and the servers that speak its protocol, through s3fs."""

import functools
import importlib
import math
import os
import secrets
from typing import Any, NamedTuple
from urllib.parse import unquote

from safeckpt.storage.cloud.failures import answer
from safeckpt.storage.cloud.objects import ObjectStore, host_of
from safeckpt.storage.cloud.streams import Body, Filler
from safeckpt.storage.retries import TransientError

#: The user's own ``config_kwargs`` come first.
_CONFIG = {
    "retries": {"total_max_attempts": 1},  # ours are bounded in time
    "max_pool_connections": 32,
    # Every byte carries a checksum of ours, and these would hash it twice more.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_TOKEN = "safeckpt-upload"


class _Upload(NamedTuple):
    id: str
    #: Goes into the object's metadata, where it shows which upload made the object.
    token: str


class S3Store(ObjectStore):
    protocols = ("s3", "s3a")
    package, extra = "s3fs", "s3"

    def _options_in_url(self) -> dict[str, Any]:
        key, colon, secret = self._address.userinfo.removesuffix("@").partition(":")
        if colon and not self._address.query:
            return {"key": unquote(key), "secret": unquote(secret)}
        return super()._options_in_url()

    def _server(self) -> str:
        endpoint = (
            self._options.get("endpoint_url")
            or (self._options.get("client_kwargs") or {}).get("endpoint_url")
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
        )
        return host_of(endpoint, "amazonaws.com")

    def _connect(self, kind: Any, options: dict[str, Any]) -> Any:
        fs = kind(**options)
        fs.retries = 1
        # Before 2026.9, s3fs leaves requester_pays to each of its own methods.
        fs.s3_additional_kwargs = {**fs.req_kw, **fs.s3_additional_kwargs}
        fs.config_kwargs = {**_CONFIG, **fs.config_kwargs}
        fs.config_kwargs["s3"] = {
            "payload_signing_enabled": False,
            **fs.config_kwargs.get("s3", {}),
        }
        if fs.session is None:
            fs.session = _session(**fs.kwargs)
        fs.connect()
        return fs

    def _locate(self, path: str) -> tuple[str, str]:
        bucket = self._fs.split_path(path)[0]  # an access point's name holds a slash
        return bucket, path[len(bucket) + 2 :]

    def _call(self, method: str, path: str, size: int = 0, **arguments: Any) -> Any:
        bucket, key = self._locate(path)
        return self._wait(lambda fs: fs._call_s3(method, Bucket=bucket, Key=key, **arguments), size)

    def _size(self, path: str) -> int:
        if not self._locate(path)[1]:
            raise FileNotFoundError(path)
        try:
            return int(_confirm(self._call("head_object", path))["ContentLength"])
        except OSError as error:
            if answer(error)[0] not in (400, 403, 404):
                raise
        # The reply to a HEAD has no body that could say why: no file, no bucket, or no right.
        self._get(path, 0, Filler([memoryview(bytearray(1))]))
        raise TransientError("HEAD failed for a file that can be read")

    def _get(self, path: str, offset: int, filler: Filler) -> None:
        bucket, key = self._locate(path)

        async def get(fs: Any) -> None:
            wanted = f"bytes={offset}-{offset + filler.size - 1}"
            reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=wanted)
            async with reply["Body"]:
                while chunk := await reply["Body"].read(1 << 20):
                    filler.feed(chunk)

        self._wait(get, filler.size)

    def _list(self, bucket: str, prefix: str, token: str | None) -> tuple[list[str], str | None]:
        arguments = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        if token:
            arguments["ContinuationToken"] = token
        page = self._wait(lambda fs: fs._call_s3("list_objects_v2", **arguments))
        if "IsTruncated" not in page:  # an empty reply parses as an empty listing
            raise TransientError("the reply is not a listing")
        keys = [item["Key"] for item in page.get("Contents", ())]
        keys += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return keys, page["NextContinuationToken"] if page["IsTruncated"] else None

    def _delete(self, path: str) -> None:
        self._call("delete_object", path)

    def _put(self, path: str, body: Body) -> None:
        body.seek(0)
        _confirm(self._call("put_object", path, len(body), Body=body if len(body) else b""))

    def _copy(self, source: str, path: str, size: int) -> None:
        bucket, key = self._locate(source)
        _confirm(self._call("copy_object", path, size, CopySource={"Bucket": bucket, "Key": key}))

    def _begin(self, path: str) -> _Upload:
        token = secrets.token_hex(8)
        metadata = {**self._fs.s3_additional_kwargs.get("Metadata", {}), _TOKEN: token}
        reply = self._call("create_multipart_upload", path, Metadata=metadata)
        if "UploadId" not in reply:
            raise TransientError("the reply names no upload")
        return _Upload(reply["UploadId"], token)

    def _put_part(self, path: str, upload: _Upload, number: int, body: Body) -> dict[str, Any]:
        body.seek(0)
        arguments = {"UploadId": upload.id, "PartNumber": number, "Body": body}
        reply = _confirm(self._call("upload_part", path, len(body), **arguments))
        # An upload that names a checksum has to be completed with that of each part.
        algorithm = self._fs.s3_additional_kwargs.get("ChecksumAlgorithm", "").upper()
        kept = [name for name in ("ETag", f"Checksum{algorithm}") if name in reply]
        return {"PartNumber": number, **{name: reply[name] for name in kept}}

    def _complete(self, path: str, upload: _Upload, tags: list[dict[str, Any]]) -> None:
        arguments = {"UploadId": upload.id, "MultipartUpload": {"Parts": tags}}
        try:
            _confirm(self._call("complete_multipart_upload", path, len(tags) << 20, **arguments))
        except OSError as error:
            # An upload is unknown once it is complete, as it may be if a reply was lost.
            if answer(error)[1] != "NoSuchUpload" or not self._was_made_by(path, upload):
                raise

    def _was_made_by(self, path: str, upload: _Upload) -> bool:
        try:
            metadata = self._call("head_object", path)["Metadata"]
        except FileNotFoundError:
            return False
        return upload.token in metadata.values()

    def _abort(self, path: str, upload: _Upload) -> None:
        try:
            self._call("abort_multipart_upload", path, UploadId=upload.id)
        except OSError as error:
            if answer(error)[1] != "NoSuchUpload":
                raise

    def _abort_all(self, path: str) -> None:
        self._abort_older(path, math.inf)

    def _abort_older(self, path: str, before: float) -> None:
        bucket, key = self._locate(path)
        try:
            uploads = self._uploads(bucket, key)  # MinIO finds them by the whole key alone
        except OSError as error:
            if answer(error)[0] != 400:
                raise
            uploads = self._uploads(bucket, key[: key.rfind("/") + 1])  # and S3 Express does not
        for item in uploads:
            if item["Key"] == key and item["Initiated"].timestamp() < before:
                self._abort(path, _Upload(item["UploadId"], ""))

    def _uploads(self, bucket: str, prefix: str) -> list[dict[str, Any]]:
        uploads, arguments = [], {"Bucket": bucket, "Prefix": prefix}
        while True:
            page = self._wait(lambda fs: fs._call_s3("list_multipart_uploads", **arguments))
            uploads += page.get("Uploads", ())
            if not (page.get("IsTruncated") and page.get("NextKeyMarker")):
                return uploads
            for marker in ("KeyMarker", "UploadIdMarker"):
                if page.get(f"Next{marker}"):
                    arguments[marker] = page[f"Next{marker}"]


def _session(**options: Any) -> Any:
    """A new session, so new credentials, that need not parse S3's API description again."""
    session = importlib.import_module("aiobotocore.session").AioSession(**options)
    session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
    return session


@functools.cache
def _loader(search_path: str | None) -> Any:
    return importlib.import_module("botocore.loaders").create_loader(search_path)


def _confirm(reply: dict[str, Any]) -> dict[str, Any]:
    """A 200 proves nothing: S3 says so to a long request before it knows the outcome."""
    if "ETag" not in reply.get("CopyObjectResult", reply):
        raise TransientError("the reply ended before its outcome")
    return reply
