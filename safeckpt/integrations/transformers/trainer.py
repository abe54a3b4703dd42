"""The two public classes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import transformers

from safeckpt.integrations.transformers import limits
from safeckpt.integrations.transformers.hooks import hooked
from safeckpt.integrations.transformers.options import Options
from safeckpt.integrations.transformers.private import Overrides, hub_ignoring


class SafeCheckpointMixin(Overrides):
    """Put it before any subclass of ``Trainer``: ``class SFT(SafeCheckpointMixin, SFTTrainer)``.

    Args:
        checkpoint_options: Arguments of ``CheckpointManager`` and of its ``restore``.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = [each for each in cls.__mro__ if each in (Overrides, transformers.Trainer)]
        if order[0] is not Overrides:
            raise TypeError(
                f"{cls.__name__} has SafeCheckpointMixin after the trainer among its bases, where "
                "it would do nothing. Put SafeCheckpointMixin first."
            )

    def __init__(
        self, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        limits.check_version(transformers.__version__, transformers.Trainer)
        self._checkpoint_options = Options(checkpoint_options)
        super().__init__(*args, **kwargs)
        limits.check_setup(self)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Resumes from the root if that has a checkpoint, else from ``resume_from_checkpoint``."""
        self._resume_request = resume_from_checkpoint
        with hooked(self, lambda: self._safe_run):
            return super().train(None, *args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Uploads ``output_dir``, less the root."""
        with hub_ignoring(self._checkpoint_options.patterns(self.args)):
            return super().push_to_hub(*args, **kwargs)


if TYPE_CHECKING:  # where the mixin has the trainer for its base
    _Stock = object
else:
    _Stock = transformers.Trainer


class Trainer(SafeCheckpointMixin, _Stock):
    """A drop-in for ``transformers.Trainer`` that saves safely, also on SIGTERM, and resumes."""
