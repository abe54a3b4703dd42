"""Whether two payloads hold the same bytes, found out without moving those of a device."""

from collections.abc import Collection, Container
from typing import NamedTuple

from safeckpt.format.courier import reading_devices_here
from safeckpt.format.encode import TensorPayload
from safeckpt.format.writer import hash_all
from safeckpt.state.checksum import fingerprints
from safeckpt.storage.local import LocalStore


class Identity(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    fingerprint: int | None
    digests: list[str] | None

    @classmethod
    def of(cls, payload: TensorPayload) -> "Identity":
        return cls(payload.dtype, payload.shape, payload.fingerprint, payload.digests)

    def matches(self, other: "Identity | None") -> bool:
        """False too if the two were identified in different ways."""
        if other is None or (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        if self.fingerprint is not None and other.fingerprint is not None:
            return self.fingerprint == other.fingerprint
        return self.digests is not None and self.digests == other.digests


def identify(payloads: Collection[TensorPayload], by_fingerprint: Container[str]) -> None:
    """Give the named payloads their fingerprints, and the others only their digests."""
    missing = [p for p in payloads if p.name in by_fingerprint and p.fingerprint is None]
    for payload, found in zip(missing, fingerprints([p.tensor for p in missing]), strict=True):
        payload.fingerprint = found
    others = [payload for payload in payloads if payload.name not in by_fingerprint]
    for payload in others:
        payload.fingerprint = None
    reading_devices_here(others, lambda: hash_all(others, LocalStore.threads))
