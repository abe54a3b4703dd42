"""Ranks with GPUs. Their own collectives go over gloo."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safeckpt
from safeckpt.errors import MismatchError
from tests.distributed.training import DDP, Net, bits, rank, seed_all, size
from tests.gpus.support import busy_stream, gpu_of, layers, size_of, slow_copies


def train(root, layout, background, stop, seed):
    torch.cuda.set_device(gpu_of(rank()))
    seed_all(seed)
    model = torch.nn.Sequential(Net(), torch.nn.Linear(1, 2048)).cuda()
    if layout == "ddp":
        model = DDP(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cuda", (size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    seed_all(10 * seed + rank())
    options = {"model": model, "optimizer": optimizer, "background": background, "save_every": 3}
    ckpt = safeckpt.CheckpointManager(root, **options)
    ckpt.restore()
    start = ckpt.global_step
    while ckpt.global_step < stop:
        model(torch.randn(4, 13, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ckpt.step()
    ckpt.close()
    return start, bits(model.state_dict(), optimizer.state_dict()["state"])


def stopped(root, layout, background):
    train(root / "run", layout, background, 4, 0)
    return 3, train(root / "whole", layout, False, 7, 0)[1]


@pytest.mark.parametrize("background", [False, True, "overlap"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_resume_is_exact(run, tmp_path, layout, background):
    expected = run(2, stopped, tmp_path, layout, background)
    assert run(2, train, tmp_path / "run", layout, background, 7, 1) == expected


def replica(root, count=16, **options):
    seed_all(0)
    model = layers(count).to(gpu_of(rank())).requires_grad_(False)
    return model, safeckpt.CheckpointManager(root, model=model, **options)


def moved(root):
    from tests.gpus.pretend import driver

    shares = []
    for background in (False, True, "overlap"):
        model, ckpt = replica(root / str(background), background=background, save_every=1)
        driver.count_anew()
        ckpt.step()
        ckpt.close()
        shares.append(driver.counters.arrived_bytes / size_of(model))
        saved = safeckpt.open_checkpoint(root / str(background)).load("model")
        assert bits(dict(saved)) == bits(dict(model.state_dict()))
    return max(shares), driver.contexts()


@pytest.mark.pretend
def test_a_replica_moves_only_its_share_and_starts_no_other_gpu(run, tmp_path):
    shares, contexts = zip(*run(4, moved, tmp_path), strict=True)
    assert max(shares) <= 1.3 / 4
    assert contexts == ([0], [1], [0], [1])


def without_set_device(root):
    from tests.gpus.pretend import driver

    model, ckpt = replica(root, 1)
    if not ckpt.restore():
        ckpt.extra["sum"] = torch.zeros(1, device=gpu_of(rank()))
        model[0].register_buffer("late", torch.ones(1, device=gpu_of(rank())))
        ckpt.save()
    return ckpt.extra["sum"].device.index, model[0].late.device.index, driver.contexts()


@pytest.mark.pretend
def test_a_rank_that_never_calls_set_device_gets_its_tensors_on_its_own_gpu(run, tmp_path):
    for _ in range(2):
        assert run(2, without_set_device, tmp_path) == [(0, 0, [0]), (1, 1, [1])]


def drifted(root):
    model, ckpt = replica(root, 2)
    weight = model[1].weight.view(-1)
    original, messages = weight.clone(), []
    changes = (
        lambda: weight.view(torch.int32)[7].bitwise_xor_(1),
        lambda: weight[:2].copy_(original[:2].flip(0)),  # a sum would miss these two
        lambda: weight[:2].neg_(),
    )
    for change, save in zip(changes, (ckpt.save, ckpt.async_save, ckpt.save), strict=True):
        weight.copy_(original)
        if rank():
            change()
        with pytest.raises(MismatchError) as caught:
            save()
        messages.append(str(caught.value))
    ckpt.close()
    return messages


def test_replicas_that_differ_in_one_bit_or_in_order_are_named(run, tmp_path):
    for messages in run(2, drifted, tmp_path):
        assert all("model/1.weight: rank 1 differs" in message for message in messages)


def partly_on_the_cpu(root):
    for holder in (0, 1):
        seed_all(0)
        model = layers(2).to(gpu_of(rank()) if rank() == holder else "cpu")
        ckpt = safeckpt.CheckpointManager(root / str(holder), model=model)
        assert bits(dict(ckpt.save().load("model"))) == bits(dict(model.state_dict()))
        ckpt.close()


def test_a_replica_on_the_cpu_equals_one_on_a_gpu(run, tmp_path):
    run(2, partly_on_the_cpu, tmp_path)


def updated_on_a_side_stream(root):
    model, ckpt = replica(root, 4)
    with busy_stream(gpu_of(rank())):
        for weight in model.parameters():
            weight.fill_(1)
    saved = ckpt.save().load("model")
    ckpt.close()
    return all((weight == 1).all() for weight in saved.values())


def test_a_save_waits_for_kernels_on_any_stream(run, tmp_path):
    assert run(2, updated_on_a_side_stream, tmp_path) == [True, True]


def overtaken_on_one_rank(root):
    model, ckpt = replica(root, 4, background="overlap", save_every=10)
    ckpt.global_step = 9
    with slow_copies():
        ckpt.step()
        for weight in model.parameters() if rank() else ():
            weight.zero_()
    dist.barrier()
    for weight in model.parameters():
        weight.zero_()
    ckpt.wait()
    while ckpt.global_step < 19:
        ckpt.step()
    ckpt.close()


@pytest.mark.pretend
def test_a_copy_that_is_overtaken_on_one_rank_is_made_again_by_all(run, tmp_path):
    run(2, overtaken_on_one_rank, tmp_path)
    (saved,) = safeckpt.checkpoints(tmp_path)
    assert 10 < saved.step < 19
    assert not any(weight.any() for weight in saved.load("model").values())
