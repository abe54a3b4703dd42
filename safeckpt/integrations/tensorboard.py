"""A TensorBoard log that has each step once, however often the run resumes."""

import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

try:
    from tensorboard.compat import tf
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
except ModuleNotFoundError as error:
    if error.name != "tensorboard":
        raise
    raise ModuleNotFoundError(
        "safeckpt.integrations.tensorboard needs tensorboard: pip install 'safeckpt[tensorboard]'",
        name="tensorboard",
    ) from None

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from torch.utils.tensorboard import SummaryWriter

from safeckpt.callbacks import Callback
from safeckpt.checkpoint import Checkpoint
from safeckpt.integrations.trackers import is_first_rank
from safeckpt.manager import CheckpointManager
from safeckpt.torch_private.summaries import file_writer

__all__ = ["TensorBoardCallback"]


class TensorBoardCallback(Callback):
    """Flushes ``writer`` before each save, and purges the steps that a resume repeats.

    Takes the arguments of a ``SummaryWriter``, or a writer that exists already.
    """

    def __init__(self, log_dir: "str | os.PathLike[str] | SummaryWriter", **options: Any) -> None:
        self._writer: Any = None
        self._purges: list[_Purge] = []
        if isinstance(log_dir, str | os.PathLike):
            self._options = {"log_dir": os.fspath(log_dir), **options}
        elif hasattr(log_dir, "add_scalar") and not options:
            self._writer = log_dir
        else:
            raise TypeError(
                "TensorBoardCallback takes a directory with SummaryWriter's options, or a writer "
                f"alone, and got a {type(log_dir).__name__}. Every job of a run must name the same."
            )

    @property
    def writer(self) -> SummaryWriter:
        """On ranks other than 0, one that writes nothing."""
        if self._writer is None:
            self._writer = SummaryWriter(**self._options) if is_first_rank() else _Silent()
        return self._writer  # type: ignore[no-any-return]

    def on_restore(self, manager: CheckpointManager, checkpoint: Checkpoint | None) -> None:
        while self._purges:
            self._purges.pop().end()
        step, held = manager.global_step if checkpoint else None, weakref.ref(manager)
        if file_writer(writer := self.writer):
            writer.all_writers = _Watched(  # type: ignore[assignment, unused-ignore]
                writer.all_writers, lambda files: self._purges.append(_Purge(files, held, step))
            )

    def before_save(self, manager: CheckpointManager) -> None:
        for each in self._purges:
            each.try_now()
        self.writer.flush()


class _Silent:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class _Watched(dict[str, Any]):
    """A writer's files by folder. ``add_scalars`` adds one for each curve, as it first logs it."""

    def __init__(self, found: Any, watch: Callable[[Any], None]) -> None:
        self._watch = watch
        for folder, files in found.items():
            self[folder] = files

    def __setitem__(self, folder: str, files: Any) -> None:
        super().__setitem__(folder, files)
        self._watch(files)


class _Purge:
    """Watches the events after a restore, and purges once training has gone on from there.

    Not sooner, since the best checkpoint may be restored only to be tested. And only then is it
    known whether the loop logs the restored step again, as one does that counts from 0.
    """

    def __init__(
        self, files: Any, manager: weakref.ref[CheckpointManager], step: int | None
    ) -> None:
        """Without a restored ``step``, the script may yet set one, to take over another's run."""
        self._files, self._add = files, files.add_event
        self._manager, self._step = manager, step
        self._since: list[Any] | None = []
        #: As of the last purge, the tags that were logged again at the restored step.
        self._repeated: set[str] | None = None
        files.add_event = self._watch

    def _watch(self, event: Any, *args: Any, **kwargs: Any) -> None:
        self._add(event, *args, **kwargs)
        if event.HasField("summary"):
            self.try_now(event)

    def try_now(self, event: Any = None) -> None:
        since, manager = self._since, self._manager()
        if since is None or manager is None:
            return
        now = manager.global_step
        if self._step is None:
            self._step = now - 1 if event and event.step == now - 1 else now
        if event and event.step >= self._step:
            since.append(event)
        is_over = now > self._step + 1  # till then, a loop may log a step that it has counted
        if now > self._step and (is_over or self._repeated is None or not event):
            self._purge(since, self._step)
        if is_over:
            self.end()

    def _purge(self, since: list[Any], step: int) -> None:
        """TensorBoard purges whole steps, so what must stay is written again."""
        repeated = {one.tag for each in since if each.step == step for one in each.summary.value}
        if repeated == self._repeated:
            return
        self._repeated, staying = repeated, []
        if repeated:
            self._files.flush()
            found = _points_at(step, self._files.get_logdir())
            staying = [each for tag in found if tag not in repeated for each in found[tag]]
        first = step if repeated else step + 1
        for _ in range(2):  # TensorBoard takes a log's first one for its beginning
            self._add(Event(step=first, session_log=SessionLog(status=SessionLog.START)))
        for each in staying + since:
            self._add(each, walltime=each.wall_time)

    def end(self) -> None:
        if self._since is not None:
            self._since, self._files.add_event = None, self._add


def _points_at(step: int, folder: str) -> dict[str, list[Any]]:
    """By tag, those that no purge has taken, from the last job that logged the tag there."""
    found: dict[str, list[Any]] = {}
    for name in sorted(each for each in tf.io.gfile.listdir(folder) if "tfevents" in each):
        own: dict[str, list[Any]] = {}
        for event in _events(os.path.join(folder, name)):
            if event.step <= step and event.session_log.status == SessionLog.START:
                found, own = {}, {}
            for value in event.summary.value if event.step == step else ():
                point = Event(step=step, wall_time=event.wall_time, summary={"value": [value]})
                own.setdefault(value.tag, []).append(point)
        found |= own
    return found


def _events(path: str) -> Iterator[Any]:
    """Up to where a kill tore the file. TensorBoard's own reader takes minutes for a gigabyte."""
    left = tf.io.gfile.stat(path).length
    with tf.io.gfile.GFile(path, "rb") as file:
        # A record is a length of 8 bytes and an event, each followed by a checksum of 4.
        while 0 < (length := int.from_bytes(file.read(12)[:8], "little")) <= left - 16:
            left -= length + 16
            try:
                yield Event.FromString(file.read(length + 4)[:length])
            except DecodeError:
                return
