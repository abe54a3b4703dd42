"""Says what a client's exception means, as an ``OSError``.

Clients are optional and slow to import, so their exceptions are known by name and by attribute.
"""

import errno
import itertools
import re
from collections.abc import Callable, Iterator
from http import HTTPStatus

from safeckpt.storage.base import OUTAGES
from safeckpt.storage.retries import TransientError

_NO_FILE = {"NoSuchKey", "BlobNotFound"}
_NO_BUCKET = {"NoSuchBucket", "ContainerNotFound"}
_PASSING_CODES = {
    *("RequestTimeout", "RequestTimeoutException", "InternalError", "ServiceUnavailable"),
    *("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),  # damaged on the way
    *("OperationAborted", "PriorRequestNotComplete", "TransactionInProgressException"),
}
#: Servers have many codes for throttling, and send them with any status.
_THROTTLING_CODE = re.compile(
    r"Throttl|SlowDown|TooManyRequests|(Request|Rate|Bandwidth|^)LimitExceeded|ThroughputExceeded",
    re.IGNORECASE,
)
# A 200 that is an error did not come from the store, or was cut short.
_PASSING_STATUSES = {200, 408, 429, 499, 500, 502, 503, 504, 509, *range(520, 525)}
_PASSING_NUMBERS = {*OUTAGES, errno.EBUSY}
_PASSING_CLASSES = {
    *("ConnectionError", "TimeoutError", "EOFError", "gaierror", "TransientError"),
    *("JSONDecodeError", "ParseError"),  # a reply that was cut short
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ServiceRequestError", "ServiceResponseError", "DecodeError"),  # Azure
    *("Timeout", "ChunkedEncodingError"),  # requests
    "TransportError",  # Google and httpx
    *("SSHException", "NoValidConnectionsError", "ConnectionLost"),  # paramiko and asyncssh
    *("error_temp", "error_reply"),  # FTP
}
_PASSING_WORDS = re.compile("Socket is closed|reduce your request rate")
_CERTIFICATE_CLASSES = {"SSLCertVerificationError", "ClientConnectorCertificateError"}
#: Credentials that may have been good, and replaced since. S3's, then Azure's.
_STALE_CODES = {
    *("ExpiredToken", "ExpiredTokenException", "InvalidToken", "TokenRefreshRequired"),
    *("InvalidAccessKeyId", "InvalidTokenId", "SignatureDoesNotMatch"),
    "AuthenticationFailed",
}
_DENIED_CODES = {*_STALE_CODES, "AuthorizationHeaderMalformed"}
_DENIED_CLASSES = {
    *("PermissionError", "NoCredentialsError", "PartialCredentialsError"),
    *("ClientAuthenticationError", "RefreshError", "DefaultCredentialsError"),
    *("AuthenticationException", "BadHostKeyException"),
}
_DENIED_WORDS = re.compile("^No authentication methods|^530 ")  # SFTP, FTP
_LONGEST_REASON = 600


class NoBucketError(OSError):
    """For a store whose answer does not say whether the file or the bucket is missing."""


class UnconfirmedError(OSError):
    """A "not found" that no listing bears out."""


class StatusError(OSError):
    """A server's answer, where the client would not tell it as it came."""

    def __init__(self, status: int, error_code: str | None, message: str) -> None:
        super().__init__(f"{status} {message}")
        self.status, self.error_code = status, error_code


def diagnose(error: Exception, action: str, url: str, redact: Callable[[str], str]) -> OSError:
    """The error to raise in place of a client's. It does not refer to that one."""
    chain = list(_causes(error))
    classes = {base.__name__ for link in chain for base in type(link).__mro__}
    status, code = answer(error)
    # With a server's answer at hand, a number is only the client's guess.
    numbers = [link.errno for link in chain if isinstance(link, OSError) and link.errno]
    numbers = numbers if status is None else []
    reason = " ".join(redact(f"{type(chain[-1]).__name__}: {chain[-1]}").split())
    failed = f"Could not {action} {url}: {reason[:_LONGEST_REASON].rstrip('.: ')}."

    if code in _NO_BUCKET or "NoBucketError" in classes:
        return OSError(
            f"Could not {action} {url}: its bucket or container does not exist. Check the "
            "spelling and the endpoint, or create it: safeckpt never does."
        )
    if (
        code in _PASSING_CODES
        or _THROTTLING_CODE.search(code or "")
        or _PASSING_WORDS.search(str(chain[-1]))
        or any(getattr(link, "retryable", None) is True for link in chain)  # Google's token service
    ):
        return TransientError(failed)
    if status == HTTPStatus.INSUFFICIENT_STORAGE:
        return OSError(errno.ENOSPC, failed)
    if "quotaexceeded" in (code or "").lower():
        return OSError(errno.EDQUOT, failed)
    is_denied = status in (401, 403) or code in _DENIED_CODES or classes & _DENIED_CLASSES
    if is_denied or _DENIED_WORDS.search(str(chain[-1])):
        remedy = "Check the credentials (in storage_options or the environment) and their rights."
        return PermissionError(errno.EACCES, f"{failed} {remedy}")
    if not classes & _CERTIFICATE_CLASSES and (
        status in _PASSING_STATUSES
        or classes & _PASSING_CLASSES
        or _PASSING_NUMBERS.intersection(numbers)
    ):
        return TransientError(failed)
    if isinstance(error, UnconfirmedError):
        return OSError(
            f"{failed} Nothing above it can be listed either, so this is no empty directory. Check "
            "the URL, and that the credentials may see it."
        )
    # Some clients say FileNotFoundError whatever went wrong, and a gateway can say 404 too.
    is_not_found = isinstance(error, FileNotFoundError) and status in (None, 404)
    if code in _NO_FILE or (is_not_found and code is None):
        return FileNotFoundError(errno.ENOENT, "No such file", url)
    if numbers and numbers[-1] != errno.ENOENT:
        return OSError(numbers[-1], failed)
    return OSError(failed)


def says_missing(error: Exception) -> bool:
    """Whether nothing in a client's error tells of another cause than a missing file."""
    return isinstance(diagnose(error, "", "", str), FileNotFoundError)


def rejects_credentials(error: Exception) -> bool:
    """Whether the credentials themselves were refused, as opposed to their rights."""
    status, code = answer(error)
    return status == HTTPStatus.UNAUTHORIZED or code in _STALE_CODES


def answer(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and the store's own error code, if a server answered at all."""
    for link in _causes(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status, response.get("Error", {}).get("Code")
        for holder, name in itertools.product((link, response), ("status_code", "status", "code")):
            status = getattr(holder, name, None)
            if isinstance(status, int) and status >= HTTPStatus.OK:
                code = getattr(link, "error_code", None)
                code = getattr(code, "value", code)
                return status, code if isinstance(code, str) else None
    return None, None


def _causes(error: BaseException) -> Iterator[BaseException]:
    link: object = error
    for _ in range(8):  # a chain can be a loop
        if not isinstance(link, BaseException):
            return
        yield link
        link = link.__cause__ or getattr(link, "kwargs", {}).get("error")  # botocore's cause
