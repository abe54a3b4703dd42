"""The callback. All its work is in a ``Fit``, which lasts as long as the trainer's loop."""

import contextlib
from typing import Any

from safeckpt.integrations.options import split_options
from safeckpt.integrations.patching import replaced
from safeckpt.integrations.pl import limits
from safeckpt.integrations.pl.fit import Fit
from safeckpt.integrations.pl.private import Loops
from safeckpt.integrations.pl.rates import Rates
from safeckpt.manager import CheckpointManager
from safeckpt.storage import Location


class SafeCheckpoint:
    def __init__(self, root: Location, **options: Any) -> None:
        self._options = split_options({"root": root, **options}, "SafeCheckpoint")
        alone: dict[str, Any] = {"process_group": "local"}
        CheckpointManager(**self._options[0] | alone)  # which checks them now
        self._stack = contextlib.ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            limits.check(trainer)
            if sum(isinstance(each, SafeCheckpoint) for each in trainer.callbacks) > 1:
                raise ValueError(
                    "The trainer has two SafeCheckpoints, and can resume from only one. Keep one, "
                    "with mirror= for a second copy."
                )

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        loops, as_built, stock = Loops(trainer), Rates(trainer), trainer.fit_loop.run

        def run() -> None:
            # The tuner runs the loop too, without the callbacks.
            if trainer.fast_dev_run or not any(each is self for each in trainer.callbacks):
                stock()
                return
            with Fit(trainer, loops, as_built, *self._options).stack:
                stock()

        self._stack.enter_context(replaced(trainer.fit_loop, "run", run))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stack.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stack.close()
