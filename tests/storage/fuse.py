"""A process that dies at a request to a remote store."""

import math

from safeckpt.storage.cloud.base import RemoteStore


class Fuse:
    """Once ``left`` more requests have changed the store, every request raises ``error``.

    A crash before a read leaves what a crash before the next change does, so reads do not count.
    """

    def __init__(self, monkeypatch, error):
        self.left, attempt = math.inf, RemoteStore._attempt

        def mortal(store, action, path, request):
            self.left -= action not in ("read", "list")
            if self.left < 0:
                raise error
            return attempt(store, action, path, request)

        monkeypatch.setattr(RemoteStore, "_attempt", mortal)

    def reset(self):
        """Returns whether it has blown."""
        has_blown, self.left = self.left < 0, math.inf
        return has_blown
