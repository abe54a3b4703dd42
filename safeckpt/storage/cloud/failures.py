"""Says what a client's exception means, as an ``OSError``.

Clients are optional and slow to import, so their exceptions are known by name and by attribute.
"""

import errno
from collections.abc import Callable, Iterator
from http import HTTPStatus

from safeckpt.storage.retries import TransientError

_NO_FILE = {"NoSuchKey", "BlobNotFound"}
_NO_BUCKET = {"NoSuchBucket", "ContainerNotFound"}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "InternalError", "SlowDown", "BadDigest"}
# A 200 that is an error did not come from the store, or was cut short.
_PASSING_STATUSES = {200, 408, 429, 499, 500, 502, 503, 504}
_PASSING_NUMBERS = {errno.EAGAIN, errno.EBUSY, errno.ENETUNREACH, errno.EHOSTUNREACH}
_PASSING_CLASSES = {
    *("ConnectionError", "TimeoutError", "EOFError", "gaierror", "TransientError"),
    *("JSONDecodeError", "ParseError"),  # a reply that was cut short
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ServiceRequestError", "ServiceResponseError", "DecodeError"),  # Azure
    "TransportError",  # Google
}
_CERTIFICATE_CLASSES = {"SSLCertVerificationError", "ClientConnectorCertificateError"}
_DENIED_CODES = {"ExpiredToken", "InvalidToken", "AuthorizationHeaderMalformed"}
_DENIED_CLASSES = {
    *("PermissionError", "NoCredentialsError", "PartialCredentialsError"),
    *("ClientAuthenticationError", "RefreshError", "DefaultCredentialsError"),
}
_LONGEST_REASON = 600


class NoBucketError(OSError):
    """For a store whose answer does not say whether the file or the bucket is missing."""


def diagnose(error: Exception, action: str, url: str, redact: Callable[[str], str]) -> OSError:
    """The error to raise in place of a client's. It does not refer to that one."""
    chain = list(_causes(error))
    classes = {base.__name__ for link in chain for base in type(link).__mro__}
    numbers = [link.errno for link in chain if isinstance(link, OSError) and link.errno]
    status, code = answer(error)
    reason = " ".join(redact(f"{type(chain[-1]).__name__}: {chain[-1]}").split())
    failed = f"Could not {action} {url}: {reason[:_LONGEST_REASON].rstrip('.: ')}."

    if code in _NO_BUCKET or "NoBucketError" in classes:
        return OSError(
            f"Could not {action} {url}: its bucket or container does not exist. Check the "
            "spelling and the endpoint, or create it: safeckpt never does."
        )
    if status in (401, 403) or code in _DENIED_CODES or classes & _DENIED_CLASSES:
        remedy = "Check the credentials (in storage_options or the environment) and their rights."
        return PermissionError(errno.EACCES, f"{failed} {remedy}")
    if not classes & _CERTIFICATE_CLASSES and (
        status in _PASSING_STATUSES
        or code in _PASSING_CODES
        or classes & _PASSING_CLASSES
        or _PASSING_NUMBERS.intersection(numbers)
    ):
        return TransientError(failed)
    # Some clients say FileNotFoundError whatever went wrong, and a gateway can say 404 too.
    says_missing = isinstance(error, FileNotFoundError) and status in (None, 404)
    if code in _NO_FILE or (says_missing and code is None):
        return FileNotFoundError(errno.ENOENT, "No such file", url)
    if status == HTTPStatus.INSUFFICIENT_STORAGE:
        return OSError(errno.ENOSPC, failed)
    if numbers and numbers[-1] != errno.ENOENT and status is None:
        return OSError(numbers[-1], failed)
    return OSError(failed)


def answer(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and the store's own error code, if a server answered at all."""
    for link in _causes(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status, response.get("Error", {}).get("Code")
        for name in ("status_code", "status", "code"):
            status = getattr(link, name, None)
            if isinstance(status, int) and status >= HTTPStatus.OK:
                code = getattr(link, "error_code", None)
                return status, getattr(code, "value", code)
    return None, None


def _causes(error: BaseException) -> Iterator[BaseException]:
    link: object = error
    for _ in range(8):  # a chain can be a loop
        if not isinstance(link, BaseException):
            return
        yield link
        link = link.__cause__ or getattr(link, "kwargs", {}).get("error")  # botocore's cause
