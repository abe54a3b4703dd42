"""The manager that a script gets under audit."""

import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

from safeckpt import manager
from safeckpt.audit.recording.batches import watch_loaders
from safeckpt.audit.recording.roots import roots, spelled
from safeckpt.audit.recording.session import Session, loaders_of
from safeckpt.catalog import parse_which
from safeckpt.checkpoint import Checkpoint
from safeckpt.storage import Location

_LONGEST_SOCKET_DIRECTORY = 80  # a socket's whole path has about 100 bytes
_sessions: dict[int, Session] = {}  # by process, so that a forked worker has none


def install(module: ModuleType) -> None:
    def tell(source: Any, batch: Any) -> None:
        if session := _sessions.get(os.getpid()):
            session.handed_out(source, batch)

    vars(module)["CheckpointManager"] = CheckpointManager
    watch_loaders(tell)


def _session() -> Session:
    if os.getpid() not in _sessions:
        joined = dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if joined else int(os.environ.get("RANK", "0"))
        _sessions[os.getpid()] = Session(roots(), rank)
        _keep_sockets_in(roots().folder.path.parent)
    return _sessions[os.getpid()]


def _keep_sockets_in(directory: Path) -> None:
    """Workers are ended before they can remove the directories that they would make for them."""
    settings = vars(multiprocessing.current_process()).get("_config", {})
    if len(str(directory)) < _LONGEST_SOCKET_DIRECTORY:
        settings.setdefault("tempdir", str(directory))


class CheckpointManager(manager.CheckpointManager):
    def __init__(self, root: Location, **options: Any) -> None:
        self.__options = options.get("storage_options")
        self.__session = _session()
        self.__track = track = self.__session.track(spelled(root, self.__options))
        super().__init__(track.path, **options)
        track.manager = self
        track.epoch_length = self._checkpointer.group.from_first(
            "construction", self.__epoch_length
        )

    def __epoch_length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):  # a stream has none
            return next(map(len, loaders_of(self).values()), None)
        return None

    def restore(self, which: Any = "latest", **options: Any) -> Checkpoint | None:
        own = self.__track.path
        if isinstance(which, str | os.PathLike | Checkpoint) and parse_which(which) is None:
            location = which.path if isinstance(which, Checkpoint) else which
            stand_in = roots().stand_in(spelled(location, self.__options_for(str(location))))
            if stand_in is not None and own in (stand_in, stand_in.parent):
                which = "latest"  # that checkpoint of the real root is not here
            elif not isinstance(which, Checkpoint):
                self._checkpointer._storage_options = self.__options_for(str(location))
        found = super().restore(which, **options)
        is_own = found is not None and Path(found.path).parent.resolve() == own.resolve()
        self.__session.asked_to_restore(self.__track, from_own_root=is_own)
        return found

    def __options_for(self, location: str) -> Any:
        """A local stand-in must not make the options of one store go to another."""
        scheme, is_url, _ = self.__track.tally.root.partition("://")
        return self.__options if not is_url or location.startswith(scheme + "://") else None

    def step(self) -> None:
        super().step()
        self.__session.called(self.__track, sys._getframe(1), super().save)

    def save(self, step: int | None = None, **options: Any) -> Checkpoint:
        checkpoint = super().save(step, **options)
        self.__session.called(self.__track, sys._getframe(1), None)
        return checkpoint

    def async_save(self, step: int | None = None, **options: Any) -> "Future[Checkpoint]":
        future = super().async_save(step, **options)
        self.__session.called(self.__track, sys._getframe(1), None)
        return future
