"""The callback. All its work is in a ``Fit``, which lasts as long as the trainer's loop."""

import contextlib
from typing import Any

from safeckpt.integrations.options import split_options
from safeckpt.integrations.patching import replaced
from safeckpt.integrations.pl import limits
from safeckpt.integrations.pl.fit import Fit
from safeckpt.integrations.pl.private import Loops, check_members, screening_files
from safeckpt.integrations.pl.rates import Rates
from safeckpt.integrations.pl.takeover import Takeover
from safeckpt.manager import CheckpointManager
from safeckpt.storage import Location


class SafeCheckpoint:
    def __init__(self, root: Location, **options: Any) -> None:
        self._options = split_options({"root": root, **options}, "SafeCheckpoint")
        alone: dict[str, Any] = {"process_group": "local"}
        CheckpointManager(**self._options[0] | alone)  # which checks them now
        self._stack, self._takeover = contextlib.ExitStack(), Takeover(self._options[0])

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            limits.check(trainer)
            check_members(trainer)
            if sum(isinstance(each, SafeCheckpoint) for each in trainer.callbacks) > 1:
                raise ValueError(
                    "The trainer has two SafeCheckpoints, and can resume from only one. Keep one, "
                    "with mirror= for a second copy."
                )
            if not trainer.fast_dev_run:
                self._stack.enter_context(screening_files(trainer, self._takeover.is_wanted))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._takeover.mark(checkpoint)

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
