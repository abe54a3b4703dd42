"""Signals, timers, groups, and the other features with several ranks."""

import os
import signal
import time
from pathlib import Path

import pytest
import s3fs  # noqa: F401  (once in the server, and not in each rank)
import torch
import torch.distributed as dist

import safeckpt
from safeckpt import CheckpointManager
from safeckpt.distributed import ranks
from tests import servers
from tests.distributed.launcher import until
from tests.distributed.training import DDP, Net, Run, bits, rank, same, whole


def steps(root):
    return [each.step for each in safeckpt.checkpoints(root)]


def signal_one_rank(root):
    def train(name, at, **options):
        with (
            pytest.raises(safeckpt.Preempted) as stopped,
            CheckpointManager(root / name, objects={"t": torch.ones(2)}, **options) as ckpt,
        ):
            for step in range(1, 41):
                if rank() == 2 and step == at:
                    signal.raise_signal(signal.SIGTERM)
                ckpt.step()
        assert stopped.value.code == 143
        assert steps(root / name)[-1] == ckpt.global_step
        return ckpt.global_step - at

    delays = [train("plain", 20), train("due", 4, background=True, save_every=2), train("last", 40)]
    ranks._PULSE_MS = 0  # as if the steps were long
    return [*delays, train("slow", 20)]


def test_a_signal_on_one_rank_makes_all_save_and_stop_at_the_same_step(run, tmp_path):
    delays, *others = run(3, signal_one_rank, tmp_path)

    assert others == [delays] * 2
    assert 1 <= delays[0] <= 8
    assert delays[1:] == [0, 0, 1]


def run_out_of_time_on_one_rank(root):
    ckpt = CheckpointManager(root, objects={"t": torch.ones(2)}, save_every="1h")
    for step in range(1, 41):
        if rank() == 1 and step == 10:
            ckpt._schedule.deadline = time.monotonic()
        ckpt.step()
    ckpt.close()


def test_a_timer_on_one_rank_makes_all_save_once(run, tmp_path):
    run(2, run_out_of_time_on_one_rank, tmp_path)

    (step,) = steps(tmp_path)
    assert 11 <= step <= 18


def lag(root):
    with CheckpointManager(root / "run", objects={"t": torch.ones(2)}) as ckpt:
        ckpt.step(), ckpt.step()  # the rehearsal
        if rank() == 1:
            until((root / "stepped").exists, "rank 0 to come out of its step")
        ckpt.step()
        (root / "stepped").touch()


def test_a_step_does_not_wait_for_the_other_ranks_to_get_there(run, tmp_path):
    run(2, lag, tmp_path)


def split_up(root):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    mine, other = pairs[rank() % 2], pairs[1 - rank() % 2]
    with pytest.raises(TypeError, match="a group that this rank is in"):
        CheckpointManager(root, process_group=other)

    def build(seed):
        torch.manual_seed(seed + rank())
        model = DDP(Net(), process_group=mine)
        return model, CheckpointManager(root / str(rank() % 2), model=model, process_group=mine)

    model, ckpt = build(0)
    for _ in range(1 + rank() % 2):  # the pairs do not keep in step
        model(torch.randn(4, 13)).sum().backward()
        ckpt.step()
        ckpt.save()
    fresh, ckpt = build(9)
    assert ckpt.restore().step == 1 + rank() % 2
    same(fresh.state_dict(), model.state_dict())

    alone = CheckpointManager(root / f"alone-{rank()}", model=Net(), process_group="local")
    for _ in range(rank()):
        alone.save()
    assert len(steps(root / f"alone-{rank()}")) == rank()
    assert CheckpointManager(root / "world", objects={"t": [rank()]}).save(5).step == 5


def test_subgroups_and_local_managers_go_their_own_ways(run, tmp_path):
    run(4, split_up, tmp_path)


def build_many(root):
    def resources():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    closed, before = [], resources()
    for step in range(6):
        ckpt = CheckpointManager(root, objects={"t": torch.ones(2)})
        ckpt.restore()
        ckpt.async_save(step).result()
        ckpt.step()
        if step % 2:
            ckpt.close()
            closed.append(ckpt)
        dist.barrier()
    until(lambda: resources() == before, "sockets and threads to be freed")
    assert closed[0].restore().step == 5


def test_managers_that_are_closed_or_dropped_keep_no_sockets_or_threads(run, tmp_path):
    run(2, build_many, tmp_path)


def save_incrementally(root, layout):
    job = Run(layout, net=frozen_net)
    with job.manager(root / layout, incremental=True, keep_last=3, background=True) as ckpt:
        for _ in range(4):
            job.train(1)
            expected = bits(job.state())
            ckpt.step()
            ckpt.async_save()
        job.train(1)  # while it is written
    fresh = Run(layout, 1, net=frozen_net)
    latest = fresh.manager(root / layout).restore()
    assert bits(fresh.state()) == expected
    return {file.name: file.stat().st_nlink for file in Path(latest.path).glob("*frozen*")}


def frozen_net():
    net = Net()
    net.block.requires_grad_(False)
    return net


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_each_rank_links_its_frozen_tensors_in_background_saves(run, tmp_path, layout):
    links = run(2, save_incrementally, tmp_path, layout)[0]

    assert list(links.values()) == [2, 2]
    assert steps(tmp_path / layout) == [2, 3, 4]


def use_bucket(url, options):
    job = Run("fsdp", dist.get_world_size())
    with job.manager(url, storage_options=options, keep_last=1, background=True, save_every=1) as c:
        c.restore()
        restored = whole(job.state())["moments"]
        for _ in range(2):
            job.train(1)
            c.step()
    return restored, whole(job.state())["moments"]


def test_ranks_save_to_an_object_store_and_reshard_from_it(run):
    with servers.moto() as server:
        url, options = server.url("run"), server.options
        _, saved = run(2, use_bucket, url, options)[0]
        restored, _ = run(3, use_bucket, url, options)[0]
        (checkpoint,) = safeckpt.checkpoints(url, storage_options=options)
        checkpoint.verify()

        same(restored, saved)
        assert checkpoint.step == 4
        assert len(server.filesystem().ls(url)) == 1


def configure(root):
    def manager(lr):
        return CheckpointManager(root, config={"local_rank": rank(), "lr": lr})

    manager(0.1).save()
    assert manager(0.1).restore().config == {"local_rank": 0, "lr": 0.1}
    with pytest.raises(safeckpt.MismatchError, match=r"lr: 0\.1 in the checkpoint"):
        manager(0.2).restore()


def test_a_config_that_holds_the_rank_resumes_and_another_is_refused_on_all(run, tmp_path):
    run(2, configure, tmp_path)
