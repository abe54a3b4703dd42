"""An optimizer's groups and its scheduler, when a model is split into other stages."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safeckpt

SPLITS = {1: ["abcdef"], 2: ["abc", "def"], 3: ["ab", "cd", "ef"]}
RATES = {"a": 0.1, "bcde": 0.001, "f": 0.02}


def stage(root, count, group, *, keep_empty=False, loose=False):
    model = nn.ModuleDict({key: nn.Linear(2, 2) for key in SPLITS[count][dist.get_rank()]})
    groups = [
        {"params": [p for name, p in model.named_parameters() if name[0] in keys], "lr": rate}
        for keys, rate in RATES.items()
    ]
    groups[2]["params"] += [nn.Parameter(torch.ones(()))] * (loose and "f" in model)
    optimizer = torch.optim.Adam([each for each in groups if each["params"] or keep_empty])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return optimizer, scheduler, safeckpt.CheckpointManager(root, **objects, process_group=group)


def saved_by_two(root, group, **options):
    if dist.get_rank() < 2:
        optimizer, scheduler, ckpt = stage(root, 2, group, **options)
        with ckpt:
            optimizer.step(), scheduler.step(), ckpt.save()
    dist.barrier()


def other_splits(root):
    two = dist.new_group([0, 1])
    for keep_empty in (False, True):
        saved_by_two(place := root / str(keep_empty), two, keep_empty=keep_empty)
        for count, group in [(3, None), (1, "local")][: 1 if dist.get_rank() else 2]:
            optimizer, scheduler, ckpt = stage(place, count, group, keep_empty=keep_empty)
            built = scheduler.get_last_lr()
            with pytest.raises(safeckpt.MismatchError, match="hyperparameters in a later one"):
                ckpt.restore(new_hyperparameters=True)
            ckpt.restore()
            assert scheduler.get_last_lr() == [rate / 2 for rate in built]
            optimizer.step(), scheduler.step(), ckpt.close()
            assert [each["lr"] for each in optimizer.param_groups] == [rate / 4 for rate in built]
    saved_by_two(root / "loose", two, loose=True)
    if not dist.get_rank():
        with pytest.raises(safeckpt.MismatchError, match="a tensor of no registered module"):
            stage(root / "loose", 1, "local", loose=True)[2].restore()


def test_rates_follow_their_groups_and_what_cannot_is_refused(run, tmp_path):
    run(3, other_splits, tmp_path)
