"""Google Cloud Storage, through gcsfs. A large file is composed of parts that are objects."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from safeckpt.storage.cloud.failures import NoBucketError, StatusError
from safeckpt.storage.cloud.objects import ObjectStore, host_of, scaffold
from safeckpt.storage.cloud.streams import Body, Filler
from safeckpt.storage.retries import TransientError
from safeckpt.threads import parallel_map

_MOST_SOURCES = 32


@dataclasses.dataclass
class _Upload:
    #: Its start in seconds as 8 hex digits, and 12 random ones.
    token: str
    #: The paths of the objects that it may have made on the way, and their sizes.
    made: dict[str, int]


class GcsStore(ObjectStore):
    protocols = ("gs", "gcs")
    package, extra = "gcsfs", "gcs"

    def _server(self) -> str:
        endpoint = self._options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        return host_of(endpoint, "googleapis.com")

    def _connect(self, kind: Any, options: dict[str, Any]) -> Any:
        return kind(**options)

    def _call(
        self,
        method: str,
        resource: str,
        size: int = 0,
        *,
        headers: dict[str, str] | None = None,
        data: Body | None = None,
        json: object = None,
        **parameters: Any,
    ) -> bytes:
        # Not through gcsfs's request, which repeats bad credentials, logs what it catches, drops
        # the status of some errors, and takes a 499 for a success.
        async def call(fs: Any) -> tuple[int, bytes]:
            await fs._set_session()
            async with fs.session.request(
                method,
                f"{fs._location}/{resource}",
                params=fs._get_params(parameters),
                headers=fs._get_headers(headers),
                data=data,
                json=json,
                timeout=fs.requests_timeout,
            ) as reply:
                return reply.status, await reply.read()

        status, body = self._wait(call, size)
        if status == HTTPStatus.NOT_FOUND:
            raise FileNotFoundError(resource)
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            raise StatusError(status, *_explanation(body))
        return body

    def _object(self, path: str) -> str:
        bucket, key = self._locate(path)
        return f"b/{quote(bucket, safe='')}/o/{quote(key, safe='')}"

    def _read(self, path: str, api: str, size: int = 0, **arguments: Any) -> bytes:
        bucket, key = self._locate(path)
        if key:
            with contextlib.suppress(FileNotFoundError):
                return self._call("GET", f"{api}/{self._object(path)}", size, **arguments)
        # A missing bucket gives a 404 as well, and so can a gateway.
        if key in self._list(bucket, key, None)[0]:
            raise TransientError("404 for an object that is listed")
        raise FileNotFoundError(path)

    def _size(self, path: str) -> int:
        return int(json.loads(self._read(path, "storage/v1"))["size"])

    def _get(self, path: str, offset: int, filler: Filler) -> None:
        headers = {"Range": f"bytes={offset}-{offset + filler.size - 1}"}
        filler.feed(
            self._read(path, "download/storage/v1", filler.size, alt="media", headers=headers)
        )

    def _list(self, bucket: str, prefix: str, token: str | None) -> tuple[list[str], str | None]:
        resource = f"storage/v1/b/{quote(bucket, safe='')}/o"
        try:
            reply = self._call("GET", resource, prefix=prefix, delimiter="/", pageToken=token)
        except FileNotFoundError:
            raise NoBucketError from None
        page = json.loads(reply)
        keys = [item["name"] for item in page.get("items", ())]
        return [*keys, *page.get("prefixes", ())], page.get("nextPageToken")

    def _delete(self, path: str) -> None:
        self._call("DELETE", f"storage/v1/{self._object(path)}")

    def _put(self, path: str, body: Body) -> None:
        bucket, key = self._locate(path)
        resource = f"upload/storage/v1/b/{quote(bucket, safe='')}/o"
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(body))}
        try:
            reply = self._call(
                "POST",
                resource,
                len(body),
                uploadType="media",
                name=key,
                headers=headers,
                data=body,
            )
        except FileNotFoundError:
            raise NoBucketError from None
        _confirm(json.loads(reply), len(body))

    def _copy(self, source: str, path: str, size: int) -> None:
        resource = f"storage/v1/{self._object(source)}/rewriteTo/{self._object(path)}"
        progress: dict[str, Any] = {"done": False}
        while not progress.get("done", True):
            token = progress.get("rewriteToken")
            progress = json.loads(self._call("POST", resource, size, json={}, rewriteToken=token))
        _confirm(progress.get("resource", {}), size)

    def _begin(self, path: str) -> _Upload:
        return _Upload(f"{int(time.time()):08x}{secrets.token_hex(6)}", {})

    def _put_part(self, path: str, upload: _Upload, number: int, body: Body) -> str:
        part = scaffold(path, f"{upload.token}-{number}")
        upload.made[part] = len(body)
        self._put(part, body)
        return part

    def _complete(self, path: str, upload: _Upload, tags: list[str]) -> None:
        # No object is changed on the way, so that all of this can be done again.
        while len(tags) > _MOST_SOURCES:
            groups = [tags[at : at + _MOST_SOURCES] for at in range(0, len(tags), _MOST_SOURCES)]
            tags = [f"{group[0]}-0" for group in groups]
            for tag, group in zip(tags, groups, strict=True):
                upload.made[tag] = sum(upload.made[part] for part in group)
                self._compose(tag, group, upload.made[tag])
        self._compose(path, tags, sum(upload.made[part] for part in tags))
        with contextlib.suppress(OSError):  # the file is whole all the same
            self._abort(path, upload)

    def _compose(self, path: str, parts: list[str], size: int) -> None:
        request = {
            "sourceObjects": [{"name": self._locate(part)[1]} for part in parts],
            "destination": {"contentType": "application/octet-stream"},
        }
        try:
            reply = self._call("POST", f"storage/v1/{self._object(path)}/compose", json=request)
        except FileNotFoundError:
            raise OSError("a part was removed before the upload was complete") from None
        _confirm(json.loads(reply), size)

    def _abort(self, path: str, upload: _Upload) -> None:
        parallel_map(self.remove, sorted(upload.made), self.threads)

    def _abort_all(self, path: str) -> None:
        """The parts are scaffolds themselves."""

    def _abort_older(self, path: str, before: float) -> None:
        bucket, prefix = self._locate(scaffold(path) + "-")
        token = None
        while True:
            keys, token = self._list(bucket, prefix, token)
            found = [re.match(r"([0-9a-f]{8})[0-9a-f]{12}-", key[len(prefix) :]) for key in keys]
            old = [each.string for each in found if each and int(each[1], 16) < before]
            parallel_map(self.remove, [scaffold(path, part) for part in old], self.threads)
            if not token:
                return


def _confirm(resource: dict[str, Any], size: int) -> None:
    if int(resource.get("size", -1)) != size:
        raise TransientError("the reply describes no object of the size that was sent")


def _explanation(body: bytes) -> tuple[str | None, str]:
    """An error's code, such as ``rateLimitExceeded``, and its message."""
    try:
        error = json.loads(body)["error"]
        return error.get("errors", [{}])[0].get("reason"), str(error["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return None, body.decode(errors="replace")
