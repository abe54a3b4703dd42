"""A TensorBoard log that has each step once, however often the run resumes."""

import os
import weakref
from collections.abc import Callable
from typing import Any

try:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
except ModuleNotFoundError as error:
    if error.name != "tensorboard":
        raise
    raise ModuleNotFoundError(
        "safeckpt.integrations.tensorboard needs tensorboard: pip install 'safeckpt[tensorboard]'",
        name="tensorboard",
    ) from None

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
        self._purge: _Purge | None = None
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
        if self._purge:
            self._purge.end()
        files, step = file_writer(self.writer), manager.global_step if checkpoint else None
        self._purge = _Purge(files, manager, step) if files else None

    def before_save(self, manager: CheckpointManager) -> None:
        if self._purge:
            self._purge.try_now()
        self.writer.flush()


class _Silent:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class _Purge:
    """Watches the events after a restore, and purges once training has gone on from there.

    Not sooner, since the best checkpoint may be restored only to be tested. And only then is it
    known whether the loop logs the restored step again, as one does that counts from 0.
    """

    def __init__(self, files: Any, manager: CheckpointManager, step: int | None) -> None:
        """Without a restored ``step``, the script may yet set one, to take over another's run."""
        self._files, self._add = files, files.add_event
        self._manager, self._step = weakref.ref(manager), step
        self._since: list[Any] | None = []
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
        if now > self._step:
            self.end()
            first = min([self._step + 1, *(each.step for each in since)])
            for _ in range(2):  # TensorBoard takes a log's first one for its beginning
                self._add(Event(step=first, session_log=SessionLog(status=SessionLog.START)))
            for each in since:  # they are purged too
                self._add(each, walltime=each.wall_time)

    def end(self) -> None:
        if self._since is not None:
            self._since, self._files.add_event = None, self._add
