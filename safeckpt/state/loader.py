"""safeckpt's own loader."""

from collections.abc import Iterator
from typing import Any

from safeckpt.errors import MismatchError
from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved


class LoaderAdapter(Adapter[Any]):
    kind = "loader"
    keeps_device = True  # its state holds the marks of the other objects
    #: Set for the save at the end of training, which resumes where the loop stopped.
    stopping = False

    def capture(self) -> Captured:
        return Captured(self.target._capture(stopping=self.stopping))

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        return iter(())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        try:
            self.target._check(saved.state)
        except MismatchError as error:
            restoring.problems.append(f"{self.name}: {error}")
        return lambda: self.target.load_state_dict(saved.state)
