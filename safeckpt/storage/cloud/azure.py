"""Azure Blob Storage, through adlfs."""

import asyncio
import contextlib
import os
import re
import secrets
import weakref
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from safeckpt.storage.cloud.failures import answer
from safeckpt.storage.cloud.objects import ObjectStore
from safeckpt.storage.cloud.streams import Body, Filler
from safeckpt.storage.retries import TransientError

T = TypeVar("T")

_ONCE = {"retry_total": 0}  # the client's own retries take minutes
_SMALL = 1 << 20


class AzureStore(ObjectStore):
    protocols = ("az", "abfs", "abfss")
    package, extra = "adlfs", "azure"
    read_size = 8 << 20  # the client holds a few copies of each reply

    def identity(self, path: str) -> Hashable:
        return self.package, self._server(), *self._locate(path)

    def remove_directory(self, path: str) -> None:
        super().remove_directory(path)
        # An account with a hierarchical namespace has real directories.
        with contextlib.suppress(FileNotFoundError):
            properties = self._request("remove", path, lambda: self._properties(path))
            if _is_directory(properties) and not self.names(path):
                self.remove(path)

    def _options_in_url(self) -> dict[str, Any]:
        if self._address.query and not self._address.userinfo:
            return {"sas_token": self._address.query}
        return super()._options_in_url()

    def _server(self) -> str:
        options, host = self._options, self._address.path.split("/")[1]
        connection = options.get("connection_string") or os.getenv(
            "AZURE_STORAGE_CONNECTION_STRING"
        )
        found = re.search(r"AccountName=(\w+)", connection or "") or re.search(
            r"(\w+)\.\w+\.core\.windows\.net$", host
        )
        named = options.get("account_name") or os.getenv("AZURE_STORAGE_ACCOUNT_NAME", "")
        return found[1] if found else str(named)

    def _connect(self, kind: Any, options: dict[str, Any]) -> Any:
        host = self._address.path.split("/")[1]
        fs = kind(**{**kind._get_kwargs_from_urls(f"abfs://{host}"), **options})
        # adlfs holds on to each file system until exit, and with it to its connections.
        weakref.finalize(self, _close, fs, os.getpid()).atexit = False
        return fs

    def _locate(self, path: str) -> tuple[str, str]:
        host, key = super()._locate(path)
        if "@" not in host and host.endswith(".core.windows.net"):  # account/container/key
            return super()._locate("/" + key)
        return host.partition("@")[0], key

    def _blob(self, path: str) -> Any:
        return self._fs.service_client.get_blob_client(*self._locate(path))

    def _call(self, path: str, request: Callable[[Any], Awaitable[T]], size: int = 0) -> T:
        blob = self._blob(path)
        return self._wait(lambda _: request(blob), size)

    def _properties(self, path: str) -> Any:
        return self._call(path, lambda blob: blob.get_blob_properties(**_ONCE))

    def _size(self, path: str) -> int:
        if not self._locate(path)[1] or _is_directory(properties := self._properties(path)):
            raise FileNotFoundError(path)
        if not properties.etag:
            raise TransientError("the reply describes no blob")
        return int(properties.size)

    def _get(self, path: str, offset: int, filler: Filler) -> None:
        async def get(blob: Any) -> None:
            download = await blob.download_blob(offset, filler.size, **_ONCE)
            async for chunk in download.chunks():
                filler.feed(chunk)

        self._call(path, get, filler.size)

    def _list(self, bucket: str, prefix: str, token: str | None) -> tuple[list[str], str | None]:
        async def page(fs: Any) -> tuple[list[str], str | None]:
            container = fs.service_client.get_container_client(bucket)
            pages = container.walk_blobs(prefix or None, **_ONCE).by_page(token)
            try:
                return [item.name async for item in await anext(pages)], pages.continuation_token
            except (AttributeError, TypeError):  # how the client fails on an empty reply
                raise TransientError("the reply is not a listing") from None

        return self._wait(page)

    def _delete(self, path: str) -> None:
        self._call(path, lambda blob: blob.delete_blob(**_ONCE))

    def _put(self, path: str, body: Body) -> None:
        if len(body) > _SMALL:  # upload_blob needs a copy, and a block does not
            self._complete(path, "", [self._put_part(path, self._begin(path), 1, body)])
            return
        body.seek(0)
        data = body.read()
        self._call(path, lambda blob: blob.upload_blob(data, overwrite=True, **_ONCE), len(body))

    def _copy(self, source: str, path: str, size: int) -> None:
        url = self._blob(source).url

        async def copy(blob: Any) -> None:
            started = await blob.start_copy_from_url(url, **_ONCE)
            status = started["copy_status"]
            while status == "pending":
                await asyncio.sleep(0.5)
                status = (await blob.get_blob_properties(**_ONCE)).copy.status
            if status != "success":
                raise OSError(f"the copy ended as {status}")

        self._call(path, copy, size)

    def _begin(self, path: str) -> str:
        return secrets.token_hex(8)

    def _put_part(self, path: str, upload: str, number: int, body: Body) -> str:
        block = f"{upload}{number:016x}"  # the blocks of a blob need names of one length
        body.seek(0)
        self._call(path, lambda blob: blob.stage_block(block, body, len(body), **_ONCE), len(body))
        return block

    def _complete(self, path: str, upload: str, tags: list[str]) -> None:
        self._call(path, lambda blob: blob.commit_block_list(tags, **_ONCE))

    def _abort(self, path: str, upload: str) -> None:
        """Blocks cannot be dropped singly. The next write does it, or Azure after a week."""

    def _abort_all(self, path: str) -> None:
        try:
            self._properties(path)
        except Exception as error:
            if answer(error)[1] != "BlobNotFound":
                raise
            self._delete(path)  # blocks that were never committed go with their blob

    def _abort_older(self, path: str, before: float) -> None:
        """A commit drops all the other blocks."""


def _is_directory(properties: Any) -> bool:
    return any(k.lower() == "hdi_isfolder" and v == "true" for k, v in properties.metadata.items())


def _close(fs: Any, owner: int) -> None:
    if os.getpid() == owner:
        asyncio.run_coroutine_threadsafe(fs.service_client.close(), fs.loop)
