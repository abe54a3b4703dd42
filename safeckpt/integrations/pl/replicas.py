"""A Lightning callback that compares the ranks before a save. A plugin hears only of rank 0."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from safeckpt.distributed.ranks import join
from safeckpt.errors import MismatchError, bullets
from safeckpt.format.encode import StateEncoder
from safeckpt.format.writer import hash_all
from safeckpt.integrations.pl.limits import is_a
from safeckpt.state.dtensor import Unsharder
from safeckpt.storage.local import LocalStore

Digests = dict[str, Any]


class ReplicaCheck:
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        replicated = is_a(strategy, "DDPStrategy") and not is_a(strategy, "DeepSpeedStrategy")
        if replicated and not isinstance(strategy.save_checkpoint, _CheckedSave):
            # Not on_save_checkpoint, which is skipped for save_weights_only and is told no path.
            vars(strategy)["save_checkpoint"] = _CheckedSave(trainer, strategy.save_checkpoint)


class _CheckedSave:
    def __init__(self, trainer: Any, save: Callable[..., None]) -> None:
        self._trainer, self._save, self._group = trainer, save, join(None)

    def __call__(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        def save() -> None:
            self._save(checkpoint, filepath, storage_options=storage_options)

        # After an exception or on SLURM's signal the ranks are anywhere in a step, and some may
        # never come. That save must not wait for them.
        is_requeue = os.path.basename(filepath).startswith("hpc_ckpt_")
        if self._trainer.interrupted or is_requeue or not dist.is_initialized():
            save()
            return
        self._group.agree("a save's comparison of the ranks", self._digests, _judge)
        self._group.everywhere("a save", save)  # so that rank 0's failure ends the others too

    def _digests(self) -> Digests:
        encoder = StateEncoder(Unsharder(None))
        named = self._trainer.lightning_module.named_parameters()
        encoder.encode({name: each.detach() for name, each in named}, "parameters")  # no attributes
        hash_all(encoder.payloads.values(), LocalStore.threads)
        return {name: (p.dtype, p.shape, p.digests) for name, p in encoder.payloads.items()}


def _judge(ranks: list[Digests]) -> None:
    faults: dict[str, str] = {}
    for rank, found in enumerate(ranks):
        for name in ranks[0] | found:
            if found.get(name) != ranks[0].get(name):
                faults.setdefault(name, f"{name}: rank {rank} differs from rank 0")
    if faults:
        raise MismatchError(
            "The ranks hold different weights, and the file would have only rank 0's:\n"
            f"{bullets(list(faults.values()))}\nTheir gradients are not averaged, or something "
            "else changes them. With manual optimization, call self.manual_backward(loss), not "
            "loss.backward(). Nothing was saved."
        )
