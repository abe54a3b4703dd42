"""Google Cloud Storage, through gcsfs. A large file is composed of parts that are objects."""

import contextlib
import dataclasses
import inspect
import json
import secrets
from typing import Any
from urllib.parse import quote

from safeckpt.storage.cloud.failures import NoBucketError
from safeckpt.storage.cloud.objects import ObjectStore, scaffold
from safeckpt.storage.cloud.streams import Body, Filler
from safeckpt.storage.retries import TransientError
from safeckpt.threads import parallel_map

_MOST_SOURCES = 32


@dataclasses.dataclass
class _Upload:
    token: str
    #: The paths of the objects that it may have made on the way.
    made: set[str]


class GcsStore(ObjectStore):
    protocols = ("gs", "gcs")
    package, extra = "gcsfs", "gcs"

    def _connect(self, kind: Any, options: dict[str, Any]) -> Any:
        return kind(**options)

    def _call(self, method: str, resource: str, size: int = 0, **arguments: Any) -> bytes:
        def call(fs: Any) -> Any:
            # Without gcsfs's own retries, which repeat bad credentials and log what they catch.
            request = inspect.unwrap(type(fs)._request)
            return request(fs, method, f"{fs._location}/{resource}", **arguments)

        try:
            reply: bytes = self._wait(call, size)[-1]
        except OSError as error:
            if str(error).startswith("Forbidden"):
                raise PermissionError(str(error)) from None
            if type(error).__name__ == "ProxyError":
                raise TransientError("502 Bad Gateway") from None
            raise
        return reply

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
        if int(json.loads(reply)["size"]) != len(body):
            raise TransientError("the object was stored with another size")

    def _copy(self, source: str, path: str, size: int) -> None:
        resource = f"storage/v1/{self._object(source)}/rewriteTo/{self._object(path)}"
        progress: dict[str, Any] = {"done": False}
        while not progress["done"]:
            token = progress.get("rewriteToken")
            progress = json.loads(self._call("POST", resource, size, json={}, rewriteToken=token))

    def _begin(self, path: str) -> _Upload:
        return _Upload(secrets.token_hex(8), set())

    def _put_part(self, path: str, upload: _Upload, number: int, body: Body) -> str:
        part = scaffold(path, f"{upload.token}-{number}")
        upload.made.add(part)
        self._put(part, body)
        return part

    def _complete(self, path: str, upload: _Upload, tags: list[str]) -> None:
        # No object is changed on the way, so that all of this can be done again.
        while len(tags) > _MOST_SOURCES:
            groups = [tags[at : at + _MOST_SOURCES] for at in range(0, len(tags), _MOST_SOURCES)]
            tags = [f"{group[0]}-0" for group in groups]
            upload.made.update(tags)
            for tag, group in zip(tags, groups, strict=True):
                self._compose(tag, group)
        self._compose(path, tags)
        with contextlib.suppress(OSError):  # the file is whole all the same
            self._abort(path, upload)

    def _compose(self, path: str, parts: list[str]) -> None:
        request = {
            "sourceObjects": [{"name": self._locate(part)[1]} for part in parts],
            "destination": {"contentType": "application/octet-stream"},
        }
        try:
            json.loads(self._call("POST", f"storage/v1/{self._object(path)}/compose", json=request))
        except FileNotFoundError:
            raise OSError("a part was removed before the upload was complete") from None

    def _abort(self, path: str, upload: _Upload) -> None:
        parallel_map(self.remove, sorted(upload.made), self.threads)

    def _abort_all(self, path: str) -> None:
        """The parts are scaffolds themselves."""
