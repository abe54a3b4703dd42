"""What the audit does at each of safeckpt's hooks. It loads torch only once a manager is built."""

import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from safeckpt import hooks
from safeckpt.audit.recording.batches import LoaderTracer, is_inner_loader
from safeckpt.audit.recording.roots import Roots, as_text
from safeckpt.audit.records import Folder
from safeckpt.catalog import parse_which
from safeckpt.checkpoint import Checkpoint
from safeckpt.storage import describe, resolve
from safeckpt.version import __version__

if TYPE_CHECKING:
    from safeckpt.audit.recording.session import Session
    from safeckpt.distributed.group import Group
    from safeckpt.manager import CheckpointManager
    from safeckpt.state.registry import Registry
    from safeckpt.storage.root import Root

#: Ends the script, which cannot catch that, and tells the audit why.
Refuse = Callable[[str], NoReturn]


def install(directory: str, refuse: Refuse) -> None:
    """Watch this process for the run whose directory that is."""
    roots = Roots(Folder(directory))
    if roots.plan.version != __version__:
        refuse(f"it is version {__version__}, and the audit is of {roots.plan.version}")
    recorder = hooks.observer = Recorder(roots, refuse)
    resolve(directory)
    if not recorder.was_asked:
        refuse("it does not ask where to read and write")
    threading.settrace(recorder.tracer.trace)  # a prefetcher may start before any manager does


class Recorder(hooks.Observer):
    def __init__(self, roots: Roots, refuse: Refuse) -> None:
        self._roots, self._refuse = roots, refuse
        self._sessions: dict[int, Session] = {}  # by process, so that a forked worker has none
        self.tracer = LoaderTracer(self.on_batch)
        self.was_asked = False

    @property
    def _session(self) -> "Session":
        from safeckpt.audit.recording.session import Session

        if os.getpid() not in self._sessions:
            self._sessions[os.getpid()] = Session(self._roots, self.tracer.watch_this_thread)
        return self._sessions[os.getpid()]

    def stand_in(self, location: str, use: hooks.Use) -> str | None:
        self.was_asked = True
        if use == "root":
            return str(self._session.track(as_text(location)).path)
        path = self._roots.stand_in(location, writing=use == "write")
        return str(path) if path else None

    def on_build(
        self, manager: "CheckpointManager", root: "Root", registry: "Registry", group: "Group"
    ) -> None:
        path = root.store.os_path(root.path)
        track = self._session.track_at(Path(path)) if path else None
        if track is None:
            self._refuse(f"its manager did not ask for a stand-in for {root}")
        self._session.built(track, manager, registry, group)

    def before_restore(self, manager: "CheckpointManager", which: Any) -> Any:
        if isinstance(which, str | os.PathLike | Checkpoint) and parse_which(which) is None:
            path = self._roots.stand_in(
                which.path if isinstance(which, Checkpoint) else describe(which)
            )
            if path is not None and self._session.track_of(manager).path in (path, path.parent):
                return "latest"  # that checkpoint of the real root is not here
        return which

    def on_restore(self, manager: "CheckpointManager", checkpoint: Checkpoint | None) -> None:
        track = self._session.track_of(manager)
        source = self._session.track_at(Path(checkpoint.path).parent) if checkpoint else None
        self._session.asked_to_restore(track, from_own_root=source is track)

    def on_step(self, manager: "CheckpointManager", *, has_saved: bool) -> None:
        self._session.called(manager, _caller(), is_step=True, has_saved=has_saved)

    def on_save_call(self, manager: "CheckpointManager") -> None:
        self._session.called(manager, _caller(), is_step=False, has_saved=True)

    def on_batch(self, source: Any, batch: Any) -> None:
        """``source`` is safeckpt's loader, or the iterator of one of torch's."""
        session = self._sessions.get(os.getpid())
        if session and session.is_recording and not is_inner_loader(sys._getframe()):
            session.handed_out(source, batch)


def _caller() -> FrameType:
    """The script's frame that has called into safeckpt."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("safeckpt."):
        frame = frame.f_back
    return frame
