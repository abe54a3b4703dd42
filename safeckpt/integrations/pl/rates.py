"""The settings of optimizers and schedulers before ``ckpt_path`` is loaded into them.

The manager notes what the script has built, and warns if a resume builds something else. With
``ckpt_path="last"``, each job would seem to.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from safeckpt.state.copies import copied


class Rates:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._groups = [{k: v for k, v in x.items() if k != "params"} for x in self._live_groups()]
        self._states = [copied(x.scheduler.state_dict()) for x in trainer.lr_scheduler_configs]

    def _live_groups(self) -> list[dict[str, Any]]:
        return [group for each in self._trainer.optimizers for group in each.param_groups]

    def put(self) -> None:
        for config, state in zip(self._trainer.lr_scheduler_configs, self._states, strict=False):
            config.scheduler.load_state_dict(state)
        for group, values in zip(self._live_groups(), self._groups, strict=False):
            group.update(values)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        now = Rates(self._trainer)
        self.put()
        try:
            yield
        finally:
            now.put()
