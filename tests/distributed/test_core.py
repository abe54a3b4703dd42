"""Callbacks, the rehearsal, and what integrations ask, on several ranks."""

import errno
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safeckpt
from safeckpt import CheckpointManager
from safeckpt.engine.choice import choose
from safeckpt.manager import signal_on_any_rank
from safeckpt.storage.local import LocalStore
from tests.distributed.training import rank


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def call_back(root):
    events = []

    class Together(safeckpt.Callback):
        def on_save(self, manager, checkpoint):
            dist.barrier()  # so the ranks must get here in the same call
            events.append((checkpoint.step, manager.global_step))

        def on_preempt(self, manager, signal):
            events.append((signal.name, manager.preempted))

    class Failing(safeckpt.Callback):
        def on_save(self, manager, checkpoint):
            if checkpoint.step == 3:
                raise ZeroDivisionError

    callbacks = [Together(), *[Failing()] * rank()]
    with pytest.raises(safeckpt.Preempted), CheckpointManager(root, callbacks=callbacks) as ckpt:
        for step in range(1, 30):
            try:
                ckpt.step()
            except ZeroDivisionError:
                ckpt.extra["failed"] = True
            if step == 3:
                ckpt.async_save().result()
        assert events and not signal_on_any_rank(ckpt) and ckpt.extra.get("failed", 0) == rank()
        if rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        assert signal_on_any_rank(ckpt) == signal.SIGTERM
    return events


def test_callbacks_run_on_every_rank_at_the_same_step(run, tmp_path):
    events, others = run(2, call_back, tmp_path)
    assert events == others and events[0][0] == 3
    assert events[1:] == [(29, 29), ("SIGTERM", True)]


def fail_on_one_rank(root):
    with pytest.MonkeyPatch.context() as patch:
        if rank() == 1:
            patch.setattr(LocalStore, "write", full_disk)
        ckpt = CheckpointManager(root, save_every=1000)
        with pytest.raises(OSError, match="cannot be written"):
            ckpt.step()
        ckpt.extra["hook"] = print if rank() else None
        with pytest.raises(safeckpt.UnsupportedTypeError, match="hook"):
            ckpt.step()
        ckpt.extra.clear()
        assert isinstance(ckpt.async_save().exception(), OSError)
    with pytest.raises(OSError, match="No space"):
        ckpt.save()
    return safeckpt.open_checkpoint(root).step


def test_one_ranks_trouble_shows_on_all_in_the_rehearsal_and_cancels_no_later_save(run, tmp_path):
    assert run(2, fail_on_one_rank, tmp_path) == [2, 2]


def sharded(seed, mesh_shape):
    torch.manual_seed(seed)
    names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
    return fully_shard(torch.nn.Linear(4, 7), mesh=mesh)


def accumulate_over_a_2d_mesh(root):
    model = sharded(0, (2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with CheckpointManager(root, model=model, optimizer=optimizer, save_every=3) as ckpt:
        for step in range(1, 4):
            model.set_requires_all_reduce(step == 3)
            model(torch.ones(4)).sum().backward()
            if step == 3:
                optimizer.step()
            ckpt.step()
    return safeckpt.open_checkpoint(root).step


def test_partial_gradients_between_saves_do_not_fail_the_rehearsal(run, tmp_path):
    assert run(4, accumulate_over_a_2d_mesh, tmp_path) == [3] * 4


def save_shards(root):
    model = sharded(0, (dist.get_world_size(),))
    with CheckpointManager(root, model=model) as ckpt:
        ckpt.extra["rank"] = rank()
        ckpt.save(5)
    return model.weight.full_tensor().tolist()


def choose_then_build(root):
    chosen = choose(root)
    saved_by = chosen.load("extra")["rank"]
    dist.barrier()
    if rank() == 0:  # so that a second read would fail
        shutil.rmtree(chosen.path)
    dist.barrier()
    model = sharded(1, (dist.get_world_size(),))
    with CheckpointManager(root, model=model) as ckpt:
        ckpt.restore(chosen)
    return saved_by, model.weight.full_tensor().tolist()


@pytest.mark.parametrize("size", [2, 3])
def test_a_chosen_checkpoints_shards_are_read_once(run, tmp_path, size):
    weight = run(2, save_shards, tmp_path)[0]
    assert run(size, choose_then_build, tmp_path) == [(at % 2, weight) for at in range(size)]
