"""A trial in the first steps of what a save needs, so that trouble does not wait for the save."""

import logging
import shutil
from collections.abc import Callable

from safeckpt.engine.checkpointer import Checkpointer
from safeckpt.errors import UnsupportedTypeError, warn
from safeckpt.format.manifest import byte_size
from safeckpt.format.slim import dispensable
from safeckpt.progress import human_size
from safeckpt.state.dtensor import is_dtensor
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.snapshot import Snapshot
from safeckpt.storage.base import join, may_pass
from safeckpt.storage.staging import Leftovers, staged_path

_MOST_STEPS = 1024  # to wait for an optimizer's first step
_PROBE = b"safeckpt checks that it can write here. This file can be deleted.\n"

_log = logging.getLogger("safeckpt")


class Rehearsal:
    """The first step writes a probe, and the second captures the state.

    An optimizer has no state before it steps, so under accumulation the state is captured again
    once one has. It changes nothing in the run, and raises each finding once.
    """

    def __init__(self, checkpointer: Checkpointer, *, prepared_later: bool, tolerant: bool) -> None:
        """With ``prepared_later``, a callback may yet put the state right before each save.

        A ``tolerant`` run gets only a warning of a storage error that may pass.
        """
        self._tolerant = tolerant
        self._checkpointer, self._prepared_later = checkpointer, prepared_later
        self._steps = 0
        self._optimizer_steps = 0
        self._warned: set[str] = set()
        self.is_over = False

    def step(self, *, will_save: bool) -> None:
        """On every rank. Unless the run is known to save, findings are only logged."""
        group, registry = self._checkpointer.group, self._checkpointer.registry
        before, self._optimizer_steps = self._optimizer_steps, registry.gradients.steps
        self._steps += 1
        if self._steps == 1:
            self._checkpointer.saver.making_room(lambda: self._try(self._probe, will_save))
            return
        is_whole = self._optimizer_steps > before or not registry.of(OptimizerAdapter)
        # In mid-accumulation a sharded gradient may be partial, which is no lasting fault.
        is_due = self._steps == 2 and not any(
            is_dtensor(tensor)
            for adapter in registry.adapters.values()
            for _, tensor in adapter.parameters()
        )
        is_whole, is_due = group.agree(
            "step()",
            lambda: (is_whole, is_due),
            lambda ranks: (any(each[0] for each in ranks), all(each[1] for each in ranks)),
        )
        self.is_over = is_whole or self._steps >= _MOST_STEPS
        if is_whole or is_due:
            self._try(self._capture, will_save)

    def _try(self, trial: Callable[[], str | None], will_save: bool) -> None:
        def attempt() -> None:
            try:
                finding = trial()
            except (OSError, UnsupportedTypeError, Warning) as error:
                if will_save and not (self._tolerant and may_pass(error)):
                    raise
                finding = f"A save would fail: {error}"
            if finding and finding not in self._warned:
                self._warned.add(finding)
                (warn if will_save else _log.warning)(finding)

        self._checkpointer.group.everywhere("step()", attempt)

    def _probe(self) -> None:
        root = self._checkpointer.root
        path = staged_path(join(root.path, "probe"))
        try:
            if not root.store.os_path(root.path):  # a local one was made with the lock
                root.store.make_directory(root.path)
            if self._checkpointer.group.rank == 0:  # those of killed jobs
                Leftovers(root.store, join(root.path, "probe")).remove()
            root.store.write(path, len(_PROBE), lambda: [_PROBE])
        except OSError as error:
            # NFS may not show another node's new directory yet. A save finds an unshared root.
            if isinstance(error, FileNotFoundError) and self._checkpointer.group.rank:
                return
            text = (
                f"The root {root} cannot be written to: {error.strerror or error}. Check its "
                "permissions and free space, or choose another root."
            )
            raise (OSError(error.errno, text) if error.errno else OSError(text)) from error
        finally:
            try:
                root.store.remove(path)
            except OSError as error:  # a run with no retention never has to delete
                _log.info("Could not remove %s: %s", root.store.describe(path), error)

    def _capture(self) -> str | None:
        checkpointer = self._checkpointer
        try:
            snapshot = checkpointer.snapshot(trial=True)
        except Exception as error:  # an object may have no state to give until later
            if self._prepared_later:
                _log.warning("A save would fail, unless before_save puts this right: %s", error)
                return None
            if isinstance(error, UnsupportedTypeError | Warning):
                raise
            return (
                f"A save would fail at this point, with {type(error).__name__}: {error}. Make "
                "the state_dict() of every registered object work from the first step on."
            )
        root = checkpointer.root
        is_judge = checkpointer.group.rank == 0 and root.store.os_path(root.path)
        return self._lack_of_room(snapshot) if is_judge and self.is_over else None

    def _lack_of_room(self, snapshot: Snapshot) -> str | None:
        writer, shared, own, slimmed = self._checkpointer.writer, 0, 0, 0
        full = writer.retention.keep_full or 0
        dropped = dispensable(snapshot.objects) if full else ()
        for name, payload in snapshot.payloads.items():
            size = byte_size(name, payload.dtype, (payload.placement or payload).shape)
            if self._checkpointer.saver.incremental and snapshot.parameters.get(name) is False:
                shared += size
            elif name in dropped:
                slimmed += size
            else:
                own += size

        def size_of(count: int) -> int:  # two copies of an incremental run's frozen files alternate
            return count * own + min(count, 2) * shared + min(count, full + spare) * slimmed

        # The new checkpoint is written before an old one goes.
        spare = 2 if writer.mirror else 1  # and one that is being mirrored stays
        count = writer.retention.most_kept + spare if writer.retention.deletes else 1
        try:
            disk = shutil.disk_usage(writer.root.path)
        except OSError:
            return None
        if not disk.total or disk.free >= size_of(count):  # some mounts report no size
            return None
        held = sum(map(len, writer.catalog.survey())) if writer.retention.deletes else 0
        room = disk.free + size_of(min(held, count - 1))
        if room >= size_of(count):
            return None
        return (
            f"The disk of {writer.root} has room for {human_size(room)} of checkpoints, and this "
            f"run needs {human_size(size_of(count))}: {count} at once, of "
            f"{human_size(size_of(1))} each. Free some space, keep fewer, or choose another root."
        )
