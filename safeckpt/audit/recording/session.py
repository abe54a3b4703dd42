"""One process of the script under audit: when it saves, what it records, and when it stops."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from filelock import FileLock

from safeckpt.audit.recording import transplant
from safeckpt.audit.recording.live import Variable, variables
from safeckpt.audit.recording.registered import registered_state
from safeckpt.audit.recording.roots import FILES, Roots
from safeckpt.audit.recording.saves import Saves, site_of
from safeckpt.audit.recording.window import Window, default_window
from safeckpt.audit.records import Batches, Moment, Site, Status, Tally, Value, copy_root
from safeckpt.data.loader import DataLoader
from safeckpt.distributed.group import Group
from safeckpt.errors import CheckpointWarning
from safeckpt.manager import CheckpointManager
from safeckpt.state.digests import text_of
from safeckpt.state.registry import Registry
from safeckpt.torch_private.audited import dataset_of

_MOST_CALLS = 1000
_LONGEST_SOCKET_DIRECTORY = 80  # a socket's whole path has about 100 bytes


class Built(NamedTuple):
    """A manager, and what its hook has told of it."""

    manager: CheckpointManager
    registry: Registry
    group: Group

    @property
    def loaders(self) -> dict[str, Any]:
        targets = ((name, adapter.target) for name, adapter in self.registry.adapters.items())
        return {
            name: each for name, each in targets if isinstance(each, torch.utils.data.DataLoader)
        }


@dataclass(eq=False)
class Track:
    """The managers of one root."""

    index: int
    tally: Tally
    path: Path
    own_saves: Saves
    built: Built | None = None  # the latest
    epoch_length: int | None = None
    batches: dict[str, Batches] = field(default_factory=dict)
    saves: int = 0


class Session:
    def __init__(self, roots: Roots, watch_loaders: Callable[[], None]) -> None:
        """``watch_loaders`` slows the calling thread, so it waits until there is a record."""
        joined = dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if joined else int(os.environ.get("RANK", "0"))
        self._watch_loaders, self._thread = watch_loaders, threading.get_ident()
        self._roots, self._folder, self._plan = roots, roots.folder, roots.plan
        self._status = Status(rank=rank)
        self._first = self._plan.first.get(rank, Status()) if self._plan.first else None
        self._tracks: list[Track] = []
        self._saving: list[Track] = []  # those that have saved, while the checkpoint's step lasts
        self._saved_progress, self._is_saving = 0, False
        self._by_manager = weakref.WeakKeyDictionary[CheckpointManager, Track]()
        _keep_sockets_in(roots.folder.path.parent)

    @property
    def is_recording(self) -> bool:
        return self._first is not None or self._status.lead is not None

    def track(self, root: str) -> Track:
        for track in self._tracks:
            if track.tally.root == root:
                return track
        index, before = len(self._tracks), self._first.managers if self._first else []
        # A root that is named after the time is still the same run's.
        same = before[index] if index < len(before) and before[index].asked_to_restore else None
        tally = Tally(root=root, scratch=self._roots.add(root, same.scratch if same else None))
        tally.steps = any(each.steps for each in before if each.scratch == tally.scratch)
        path = self._folder.roots / tally.scratch
        self._tracks.append(Track(index, tally, path, Saves(self._status.sites)))
        self._status.managers.append(tally)
        self._folder.write_status(self._status)
        return self._tracks[-1]

    def track_at(self, path: Path) -> Track | None:
        """The one whose root this directory stands in for."""
        return next((each for each in self._tracks if each.path.resolve() == path.resolve()), None)

    def track_of(self, manager: CheckpointManager) -> Track:
        return self._by_manager[manager]

    def built(
        self, track: Track, manager: CheckpointManager, registry: Registry, group: Group
    ) -> None:
        built = track.built = Built(manager, registry, group)
        self._by_manager[manager] = track

        def epoch_length() -> int | None:
            with contextlib.suppress(TypeError, NotImplementedError):  # a stream has none
                return next(map(len, built.loaders.values()), None)
            return None

        track.epoch_length = group.from_first("construction", epoch_length)

    def handed_out(self, source: Any, batch: Any) -> None:
        """``source`` is safeckpt's loader, or a torch iterator, which knows only its dataset."""
        dataset = source.dataset if isinstance(source, DataLoader) else dataset_of(source)
        names = [
            name
            for built in self._built()
            for name, loader in built.loaders.items()
            if (
                loader is source
                if isinstance(source, DataLoader) or isinstance(loader, DataLoader)
                else loader.dataset is dataset
            )
        ]
        if not names and not torch.is_grad_enabled():  # validation, in whatever order
            return
        name = names[0] if names else f"a loader of {type(dataset).__name__}"
        threaded, digest = threading.get_ident() != self._thread, text_of([batch])
        for track in self._tracks:
            track.batches.setdefault(name, Batches([], bool(names), threaded)).digests.append(
                digest
            )

    def asked_to_restore(self, track: Track, *, from_own_root: bool) -> None:
        track.tally.asked_to_restore = True
        if from_own_root and self._first is not None and not track.tally.restored:
            track.tally.restored = True
            self._record(track, "restored", 0, None)
        self._folder.write_status(self._status)

    def called(
        self, manager: CheckpointManager, frame: FrameType, *, is_step: bool, has_saved: bool
    ) -> None:
        """After a ``step()`` or a ``save()``, which ``frame`` has called."""
        track = self.track_of(manager)
        tally = track.tally
        if self._is_saving:  # the audit's own save() ends here too
            return
        if is_step and not tally.steps:
            tally.steps, tally.calls = True, []
        step = manager.global_step if tally.steps else max(manager.global_step, track.saves)
        track.saves += not tally.steps
        site = site_of(frame, step, is_scheduled=is_step) if has_saved else None
        if self._first is None and tally.asked_to_restore:
            self._sort_save(track, site, is_step=is_step)
        if track in self._saving or (self._plan.site and is_step):
            self._saving = []
        if self._first is None and (self._saving or self._is_due(track, step, site)):
            if is_step:
                self._save(manager)
            self._keep_checkpoint(track, step, frame, site)
        elif self.is_recording and (is_step or not tally.steps):
            tally.compared += 1
            self._record(track, "step", step, frame)
            if self._has_enough(track, step):
                self._status.closer = track.index
                self._stop()
            if tally.compared == 1:
                self._after_first_step(track, frame)
        elif self._plan.site and not self.is_recording and step > (self._plan.at or 0):
            self._status.closer = track.index  # that save has not come this time
            self._stop()
        if (is_step or not tally.steps) and not tally.compared and len(tally.calls) < _MOST_CALLS:
            tally.calls.append(step)
        self._folder.write_status(self._status)

    def _sort_save(self, track: Track, site: Site | None, *, is_step: bool) -> None:
        if track.built and (site or track.own_saves.open):
            state = registered_state(track.built.registry, track.built.manager.global_step)
            if is_step or not track.tally.steps:
                self._check_kind(track.built, track.own_saves.stepped(state))
            if site:
                track.own_saves.add(site, state)

    def _check_kind(self, built: Built, closed: dict[Site, Site]) -> None:
        """A save's kind shows only at the next step. If it is not the wanted one, wait on."""
        status, wanted = self._status, self._plan.site
        if status.site in closed:
            found = status.site = closed[status.site]
            if wanted and not built.group.from_first("step()", lambda: _are_alike(found, wanted)):
                status.lead = status.saved_at = status.site = None
                self._saving = []
                self._folder.forget_moments()

    def _save(self, manager: CheckpointManager) -> None:
        self._is_saving = True
        try:
            with warnings.catch_warnings():  # the script has not asked for this save
                warnings.simplefilter("ignore", CheckpointWarning)
                CheckpointManager.save(manager)  # a subclass's may want other arguments
        finally:
            self._is_saving = False

    def _after_first_step(self, track: Track, frame: FrameType) -> None:
        """By now the script has made all its variables, so this is where they are put back."""
        assert track.built is not None
        manager, values = track.built.manager, self._folder.values / str(self._status.rank)
        if self._first is None and track.index == self._status.lead:
            if track.tally.steps:
                self._save(manager)
            self._copy(track, self._folder.next)
            transplant.take(self._variables(frame), values)
        elif self._plan.put_back is not None and (self._folder.next / track.tally.scratch).exists():
            CheckpointManager.restore(manager, self._folder.next / track.tally.scratch)
            transplant.put_back(self._variables(frame), self._plan.put_back, values)

    def _copy(self, track: Track, folder: Path) -> None:
        if track.built is not None:
            track.built.manager.wait()
            if track.built.group.rank == 0:
                copy_root(track.path, folder / track.tally.scratch)

    def _variables(self, frame: FrameType | None) -> dict[str, Variable]:
        return variables(frame, [each.registry for each in self._built()]) if frame else {}

    def _defaults(self) -> Window:
        """One for all managers, so that those which step together also save together."""
        lengths = (track.epoch_length for track in self._tracks)
        return default_window(next(filter(None, lengths), None))

    def _progress(self, track: Track, step: int) -> int:
        """For the defaults. A script that only saves may count epochs, and not steps."""
        if track.tally.steps or not track.epoch_length or track.built is None:
            return step
        loader = next(iter(track.built.loaders.values()))
        batches = getattr(loader, "epoch", 0) * track.epoch_length + getattr(loader, "position", 0)
        return max(step, batches)

    def _is_due(self, track: Track, step: int, site: Site | None) -> bool:
        def standing(each: Track) -> tuple[bool, bool]:  # one for the best model has neither
            return each.tally.steps, each.tally.asked_to_restore

        if self._plan.site or (site and track.tally.steps and not site.is_scheduled):
            wanted = self._plan.site  # at whatever step: a script may save by the clock
            is_it = site and wanted and site.chain == wanted.chain
            return self._status.lead is None and bool(is_it)
        if self._status.lead is not None or standing(track) < max(map(standing, self._tracks)):
            return False
        if self._plan.at is not None:
            return step >= self._plan.at
        return self._progress(track, step) >= self._defaults().at

    def _keep_checkpoint(
        self, track: Track, step: int, frame: FrameType, site: Site | None
    ) -> None:
        """The lead saves, and so does each other manager that is called in the same step."""
        leads = not self._saving
        for each in self._tracks if leads else [track]:
            if each is track or (each.built and each.built.group.rank == 0):
                self._copy(each, self._folder.kept)
        if leads:
            if not self._status.rank:
                copy_root(self._folder.roots / FILES, self._folder.kept / FILES)
            self._status.lead, self._status.saved_at, self._status.site = track.index, step, site
            self._saved_progress = self._progress(track, step)
        self._saving.append(track)
        self._record(track, "saved", step, frame)

    def _has_enough(self, track: Track, step: int) -> bool:
        count, first = track.tally.compared, self._first
        if first is not None:
            scratches = [tally.scratch for tally in first.managers]
            if track.tally.scratch not in scratches:
                return False
            index = scratches.index(track.tally.scratch)
            # If the first run came to its end, one step more shows that this one does not.
            spare = 0 if index == first.closer else 1 if index == first.lead else 2
            return count >= first.managers[index].compared + spare
        steps = self._plan.steps or self._defaults().steps
        if track.index != self._status.lead:
            return count > steps
        if self._plan.steps is None:
            return count >= steps or (
                count > 1 and self._progress(track, step) >= self._saved_progress + steps
            )
        return count >= steps or step >= (self._status.saved_at or 0) + steps

    def _built(self) -> list[Built]:
        return [track.built for track in self._tracks if track.built is not None]

    def _record(self, track: Track, event: str, step: int, frame: FrameType | None) -> None:
        assert track.built is not None
        batches, track.batches, self._thread = track.batches, {}, threading.get_ident()
        moment = Moment(
            manager=track.index,
            event=event,
            step=step,
            batches=batches,
            state=registered_state(track.built.registry, track.built.manager.global_step),
            live={name: Value(v.kind, v.text) for name, v in self._variables(frame).items()},
        )
        self._folder.append(moment)
        self._watch_loaders()

    def _stop(self) -> NoReturn:
        """Wait to be ended. Going on or unwinding would let the script write its final files."""
        with contextlib.suppress(ValueError):  # off the main thread
            for name in {"SIGTERM", "SIGCHLD"} & set(signal.Signals.__members__):
                signal.signal(signal.Signals[name], signal.SIG_DFL)
        for worker in multiprocessing.active_children():
            worker.kill()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        try:
            self._folder.write_status(self._status)
            FileLock(self._folder.lock).acquire()  # in case the audit itself is killed
        finally:
            os._exit(1)


def _are_alike(found: Site, wanted: Site) -> bool:
    return wanted.changes in ("", found.changes)


def _keep_sockets_in(directory: Path) -> None:
    """Workers are ended before they can remove the directories that they would make for them."""
    settings = vars(multiprocessing.current_process()).get("_config", {})
    if len(str(directory)) < _LONGEST_SOCKET_DIRECTORY:
        settings.setdefault("tempdir", str(directory))
