"""``save_on_error`` and the resume check on several ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import safeckpt
from safeckpt.engine import rescue
from tests.rescue.crashes import Crash
from tests.state.jobs import bits


def train(root, kind, crash_at=None, shift=0, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    model[3].register_forward_pre_hook(
        lambda *_: (ckpt.global_step == crash_at and crash()) or None
    )
    model = fully_shard(model) if kind == "fsdp" else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    samples = torch.arange(256.0).view(64, 4).sin() + shift
    loader = safeckpt.DataLoader(samples, batch_size=4, shuffle=True)
    with safeckpt.CheckpointManager(
        root, model=model, optimizer=optimizer, loader=loader, **options
    ) as ckpt:
        ckpt.restore()
        first = ckpt.global_step
        for _ in loader.epochs(2):
            for x in loader:
                model(x).square().mean().backward()
                optimizer.step(), optimizer.zero_grad(), ckpt.step()
    state = model.state_dict().values()
    return first, bits([each.to_local() if hasattr(each, "to_local") else each for each in state])


def crash():
    raise Crash


def all_crash(root):
    for kind, at in (("ddp", 1), ("ddp", 5), ("fsdp", 5)):
        with pytest.raises(Crash):
            train(root / f"{kind}{at}", kind, at, save_on_error=True)
        assert train(root / f"{kind}{at}", kind) == (at, train(root / f"whole{kind}{at}", kind)[1])


def test_ranks_that_all_raise_save_the_last_step(run, tmp_path):
    run(2, all_crash, tmp_path)


def accumulating(root):
    model = fully_shard(nn.Embedding(1000, 2))
    manager = safeckpt.CheckpointManager(root, model=model, save_on_error=True)
    with pytest.raises(Crash), manager:
        model(torch.tensor([3])).sum().backward()
        manager.step()
        model(torch.tensor([3])).sum().backward()
        raise Crash
    assert not safeckpt.checkpoints(root)


def test_sharded_gradients_that_have_grown_since_the_step_mean_no_save(run, tmp_path):
    run(2, accumulating, tmp_path)


def one_crashes(root):
    patience, rescue.PATIENCE = rescue.PATIENCE, 0.5
    with pytest.raises(Crash), safeckpt.CheckpointManager(root, save_on_error=True) as ckpt:
        ckpt.step()
        if dist.get_rank():
            dist.barrier()  # as in an all-reduce that the other will not come to
        raise Crash
    if not dist.get_rank():
        dist.barrier()
    rescue.PATIENCE = patience
    assert not safeckpt.checkpoints(root)


def test_a_rank_that_does_not_come_means_no_save_and_no_hang(run, tmp_path):
    run(2, one_crashes, tmp_path)


def resumes(root):
    for name, shift in (("same", 0), ("other", dist.get_rank())):
        with pytest.raises(Crash):
            train(root / name, "ddp", 14, save_every=10)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(root / name, "ddp", shift=shift)
        texts = [str(each.message) for each in caught if each.category is safeckpt.ResumeWarning]
        assert ["batch from loader on rank 1" in text for text in texts] == [True] * (
            name != "same"
        )


def test_the_resume_check_names_the_rank(run, tmp_path):
    run(2, resumes, tmp_path)
