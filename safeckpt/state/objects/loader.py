"""safeckpt's own loader."""

from collections.abc import Collection, Iterator
from typing import Any

from safeckpt import rng
from safeckpt.data.loader import Attached
from safeckpt.errors import MismatchError
from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved


class LoaderAdapter(Adapter[Any]):
    kind = "loader"
    keeps_device = True  # its state holds the marks of the other objects
    #: Set for the save at the end of training, which resumes where the loop stopped.
    stopping = False
    attached: Attached  # by the registry

    def capture(self) -> Captured:
        return Captured(self.attached.capture(stopping=self.stopping))

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        return iter(())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        try:
            self.attached.check(saved.state)
        except MismatchError as error:
            restoring.problems.append(f"{self.name}: {error}")
        _drop_marks(saved.state, restoring.skipped)
        return lambda: self.attached.load(saved.state)


def _drop_marks(state: Any, names: Collection[str]) -> None:
    """A skipped object may be quite another, and later checkpoints would pass its old mark on."""
    if type(state) is dict and state.keys() == {"rng", "objects"}:
        state["objects"] = {k: v for k, v in state["objects"].items() if k not in names}
        if "rng" in names:
            state["rng"] = rng.get_global_state()
    elif type(state) is dict:
        for value in state.values():
            _drop_marks(value, names)
