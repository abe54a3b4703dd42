"""The steps after a save go into a note, and a run that resumes from it compares its own.

Nothing that goes wrong in here is an error: there is then just no note, or no comparison.
"""

import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from safeckpt.engine.checkpointer import Checkpointer, Reading
from safeckpt.errors import bullets
from safeckpt.format.notes import in_turn, read_note, write_note
from safeckpt.state.trace import Trace, Tracer, far_weights, other_inputs
from safeckpt.storage.base import Store, join

T = TypeVar("T")

STEPS = 3
_KIND, _WHAT = "check", "step()'s resume check"
_WAIT_SECONDS = 5.0

_log = logging.getLogger("safeckpt")


def _quietly(work: Callable[[], T]) -> T | None:
    try:
        return work()
    except Exception:
        _log.debug("The resume check has left something out.", exc_info=True)
        return None


class ResumeCheck:
    """Every rank makes the same calls. Rank 0 alone has the note."""

    def __init__(self, engine: Checkpointer) -> None:
        self._engine = engine
        self._tracer: Tracer | None = None
        #: How many steps it has yet to look at.
        self.steps_left = 0
        self._is_comparing = False
        self._traces: list[Trace | None] = []
        self._note: dict[str, Any] | None = None
        self._directory: str | None = None  # of the checkpoint, once that is committed
        self._writing: threading.Thread | None = None

    def stop(self, *, forget: bool = False) -> None:
        """With ``forget``, a note that still waits for its checkpoint goes too."""
        if forget:
            self._note = self._directory = None
        if self._tracer:
            self._tracer.close()
        self._tracer, self.steps_left, self._traces = None, 0, []

    def _start(self, *, is_comparing: bool) -> None:
        self.stop(forget=True)
        self._tracer = _quietly(lambda: Tracer(self._engine.registry))
        self.steps_left, self._is_comparing, self._is_exact = STEPS, is_comparing, True

    def step(self) -> tuple[bool, str | None]:
        """Returns whether the ranks have met, and what to warn of."""
        tracer, step = self._tracer, int(self._engine.step)
        self._traces.append(_quietly(lambda: {**tracer.take(), "step": step}) if tracer else None)
        self.steps_left -= 1
        if self._is_comparing:
            return True, self._compare()
        if not self.steps_left:
            self._engine.group.agree(_WHAT, self._report, self._collect)
            self.stop()
        return not self.steps_left, None

    def _report(self) -> dict[str, Any]:
        return {"steps": self._traces, "setup": self._tracer and _quietly(self._tracer.setup)}

    # After a save.

    def record(self) -> None:
        """As a save begins."""
        self._start(is_comparing=False)

    def _collect(self, ranks: list[dict[str, Any]]) -> None:
        self._note = {"ranks": ranks}
        self._write()

    def saved(self) -> None:
        engine = self._engine
        if engine.group.rank == 0 and (name := engine.writer.keeper.latest):
            self._directory = engine.root.directory(name)
            self._write()

    def _write(self) -> None:
        """In a thread, since a store may be far away, or down."""
        store, directory, note = self._engine.root.store, self._directory, self._note
        if directory and note and not (self._writing and self._writing.is_alive()):
            self._note = self._directory = None
            self._writing = threading.Thread(
                target=_quietly,
                args=[lambda: write_note(store, directory, _KIND, note)],
                name="safeckpt-note",
                daemon=True,
            )
            _quietly(self._writing.start)

    def wait(self) -> None:
        if self._writing and self._writing.is_alive():
            self._writing.join(_WAIT_SECONDS)

    # After a restore.

    def restored(self, reading: Reading) -> None:
        group, notes = self._engine.group, []

        def find() -> bool:
            store, directory = cast(Store, reading.stored.source), reading.stored.path
            for name in in_turn(store.names(directory), _KIND)[:1]:
                notes.append(read_note(store, join(directory, name)))
            return any(note and len(note["ranks"]) == group.size for note in notes)

        if group.from_first("restore()", lambda: _quietly(find)):
            self._start(is_comparing=True)
            self._note, self._where = next(iter(notes), None), reading.checkpoint.path
            self._first = self._tracer and _quietly(self._tracer.weights)

    def _compare(self) -> str | None:
        tracer = self._tracer

        def report() -> dict[str, Any]:
            assert tracer
            more = {"first": self._first, "roundings": tracer.roundings()}
            return self._report() | more | {"is_repeatable": tracer.is_repeatable()}

        found = self._engine.group.agree(
            _WHAT, lambda: _quietly(report), lambda ranks: _quietly(lambda: self._judge(ranks))
        )
        if found != [] or not self.steps_left:
            self.stop(forget=True)
        if not found:
            return None
        return (
            f"This run does not repeat the one that saved {self._where}. At step "
            f"{self._engine.step}, these differ from what that run had:\n{bullets(found, 6)}\n"
            "Unless you changed them on purpose, some state is not registered, or is built "
            "differently in each process. `safeckpt audit -- python train.py` finds the cause."
        )

    def _judge(self, ranks: list[Any]) -> list[str] | None:
        """What differs, or None if the two runs cannot be compared."""
        assert self._note
        inputs, weights = [], []
        for rank, (old, new) in enumerate(zip(self._note["ranks"], ranks, strict=True)):
            then, now = old["steps"][len(new["steps"]) - 1], new["steps"][-1]
            if old["setup"] != new["setup"] or then["step"] != now["step"]:
                return None
            where = f" on rank {rank}" if len(ranks) > 1 else ""
            inputs += [each + where for each in other_inputs(then, now)]
            self._is_exact &= then["weights"] == now["weights"]
            if new["is_repeatable"]:
                far = far_weights(then, now, new["first"], new["roundings"])
                weights += [f"the weights of {name}{where}" for name in far]
        if not (inputs or weights or self.steps_left):
            but = "" if self._is_exact else ", but for the weights, whose last bits may be rounding"
            _log.info("The %d steps after %s repeat the saved run's%s", STEPS, self._where, but)
        return inputs or weights
