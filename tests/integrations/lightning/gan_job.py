"""One of two ranks that train a GAN several times over, and write down what happened."""

import json
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

import safeckpt
from safeckpt.integrations.lightning import ReplicaCheck
from tests.integrations.lightning.modules import Gan, loader, trainer


def fit(home, epochs, *hooks, resume=None, drift=False, **keep):
    torch.manual_seed(1 if resume else 0)
    hooks = [ReplicaCheck(), ModelCheckpoint(home, "{epoch}", **keep), *hooks]
    strategy = DDPStrategy(find_unused_parameters=True)
    run = trainer(home, max_epochs=epochs, devices=2, strategy=strategy, callbacks=hooks)
    try:
        run.fit(Gan(drift), loader(), ckpt_path=resume)
    except safeckpt.CheckpointError as error:
        return f"{type(error).__name__}: {error}"
    return {name: value.tolist() for name, value in run.lightning_module.named_parameters()}


def poison(run, module):
    module.generator[1].running_mean.fill_(torch.nan)


def requeue(run, module):
    """As SLURM's signal does, in the middle of a step that rank 1 alone has made."""
    module.critic.bias.data += run.global_rank
    run.save_checkpoint(Path(run.default_root_dir, "hpc_ckpt_1.ckpt"))


if __name__ == "__main__":
    home, rank = Path(sys.argv[1]), sys.argv[2]
    results = {
        "whole": fit(home / "whole", 3),
        "stopped": fit(home / "resumed", 1),
        "resumed": fit(home / "resumed", 3, resume=home / "resumed" / "epoch=0.ckpt"),
        "drifted": fit(home / "drifted", 2, drift=True),
        "drifted weights": fit(home / "weights", 2, drift=True, save_weights_only=True),
        "dead": fit(home / "dead", 1, LambdaCallback(on_train_epoch_end=poison)),
        "requeued": fit(home / "requeued", 1, LambdaCallback(on_train_end=requeue)),
    }
    (home / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
