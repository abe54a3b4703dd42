"""Pipeline stages, local experts, ZeRO and other optimizers that deal their state."""

import copy
import os
import pickle
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel as DDP

import safeckpt
from safeckpt import CheckpointManager, MismatchError
from safeckpt.cli import main
from safeckpt.distributed import tiers
from safeckpt.storage import root as roots
from safeckpt.storage.local import LocalStore
from tests.distributed.training import bits, holds, rank, same, seed_all, size, whole


class Layers(nn.Module):
    """Six blocks, of which it keeps the part that is asked for."""

    def __init__(self, part=0, parts=1, dropout=0.0):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(dropout)) for _ in range(6)
        ]
        for block in blocks:
            block.register_buffer("calls", torch.zeros(()))
        self.blocks = nn.ModuleDict(
            {str(k): v for k, v in enumerate(blocks) if k * parts // 6 == part}
        )

    def forward(self, x):
        for block in self.blocks.values():
            block.calls += self.training and torch.is_grad_enabled()
            x = block(x)
        return x


class Dealt(torch.optim.Optimizer):
    """As distributed Muon: each parameter is updated by one rank."""

    def __init__(self, parameters, **_):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for at, each in enumerate(p for group in self.param_groups for p in group["params"]):
            if at % size() == rank():
                if "momentum" not in self.state[each]:
                    self.state[each]["momentum"] = torch.zeros_like(each)
                each -= 0.1 * self.state[each]["momentum"].mul_(0.9).add_(each.grad)
            if size() > 1:
                dist.broadcast(each, at % size())


def groups(model):
    by_rank = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    return [
        {"params": some, "weight_decay": decay}
        for some, decay in zip(by_rank, (0.1, 0), strict=True)
    ]


def build(kind, dropout):
    """The model, its optimizer, and what computes the gradients."""
    if kind == "pipeline" and size() > 1:
        model = Layers(rank(), size(), dropout)
        shapes = {
            "input_args": torch.ones(2, 4, requires_grad=rank() > 0),
            "output_args": torch.ones(2, 4, requires_grad=True),
        }
        stage = PipelineStage(model, rank(), size(), torch.device("cpu"), **shapes)
        schedule = ScheduleGPipe(stage, 1 + 1, nn.functional.mse_loss)

        def backward(x):
            schedule.step(
                *[x] * (rank() == 0), **{"target": x.sin()} if rank() == size() - 1 else {}
            )

        return model, torch.optim.AdamW(groups(model)), backward
    model = Layers(dropout=dropout)
    if kind == "experts":
        model.blocks["5"][0].weight.data += rank()
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["blocks.5.0.weight"])
        model = DDP(model)

    def backward(x):
        for half in x.chunk(2):
            (nn.functional.mse_loss(model(half), half.sin()) / 2).backward()

    if kind == "zero" and size() > 1:
        return model, ZeroRedundancyOptimizer(groups(model), torch.optim.AdamW), backward
    return model, (Dealt if kind == "dealt" else torch.optim.AdamW)(groups(model)), backward


def train(root, kind, steps, *, dropout=0.0, dies_at=None, idle=False):
    seed_all(0)
    model, optimizer, backward = build(kind, dropout)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    local = "model.blocks.5.*.weight" if kind == "experts" else ()
    ckpt = CheckpointManager(
        root, model=model, optimizer=optimizer, scheduler=scheduler, per_rank=local, keep_full=2
    )
    ckpt.restore()
    if idle:
        ckpt.save()
    for step in range(ckpt.global_step + 1, steps + 1):
        optimizer.zero_grad()
        backward(torch.arange(16.0).view(4, 4).mul(step).cos())
        optimizer.step(), scheduler.step()
        if step == dies_at and rank() == 1:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        ckpt.save(step)
    ckpt.close()
    state = getattr(optimizer, "optim", optimizer).state
    return (
        whole(dict(model.state_dict())),
        bits(list(state.values()) and sorted(map(bits, state.values()))),
        len(state),
    )


@pytest.mark.parametrize("kind", ["pipeline", "experts", "zero", "dealt"])
def test_a_rank_that_is_killed_in_a_save_costs_nothing(run, tmp_path, kind):
    dropout = 0.2 * (kind in ("pipeline", "experts"))
    expected = run(2, train, tmp_path / "whole", kind, 5, dropout=dropout)
    run(2, train, tmp_path / "run", kind, 5, dropout=dropout, dies_at=4, statuses=[1, -9])
    for found, before in zip(
        run(2, train, tmp_path / "run", kind, 5, dropout=dropout), expected, strict=True
    ):
        same(found[0], before[0])
        assert found[1:] == before[1:]
    assert main(["verify", str(tmp_path / "run")]) == 0


@pytest.mark.parametrize("kind", ["pipeline", "zero", "dealt"])
def test_a_run_goes_on_over_any_number_of_ranks(run, tmp_path, kind):
    expected = run(0, train, tmp_path / "whole", kind, 8)[0][0]
    run(2, train, tmp_path / "run", kind, 2)
    run(3, train, tmp_path / "run", kind, 2, idle=True)
    assert sum(count for *_, count in run(3, train, tmp_path / "run", kind, 4)) == 24
    run(2, train, tmp_path / "run", kind, 6)
    safeckpt.load_weights(Layers(), tmp_path / "run")
    found = run(0, train, tmp_path / "run", kind, 8)[0][0]
    for key in found:
        if "calls" not in key:
            torch.testing.assert_close(found[key], expected[key], rtol=0, atol=1e-6)


def test_a_whole_model_goes_on_in_stages_and_under_zero(run, tmp_path):
    for kind in ("pipeline", "zero"):
        expected = run(0, train, tmp_path / kind / "whole", kind, 4)[0][0]
        run(0, train, tmp_path / kind / "run", kind, 2)
        for found, *_ in run(3, train, tmp_path / kind / "run", kind, 4):
            for key in (key for key in found if "calls" not in key):
                torch.testing.assert_close(found[key], expected[key], rtol=0, atol=1e-6)


def replicated_stages(root, layout, restores):
    seed_all(int(restores))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))["data"]
    bare = Layers(rank() // 2, 2)
    model = (
        fully_shard(bare, mesh=mesh)
        if layout == "fsdp"
        else DDP(bare, process_group=mesh.get_group())
    )
    optimizer = torch.optim.AdamW(groups(model), foreach=False)
    ckpt = CheckpointManager(root, model=model, optimizer=optimizer)
    if restores:
        ckpt.restore()
    else:
        model(torch.rand(4, 4) + rank()).sum().backward()
        optimizer.step()
        ckpt.save()
    return whole(dict(bare.state_dict())), bits(optimizer.state_dict()["state"])


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_stages_that_are_replicated_or_sharded(run, tmp_path, layout):
    saved, restored = (run(4, replicated_stages, tmp_path, layout, each) for each in (False, True))
    for before, after in zip(saved, restored, strict=True):
        same(before[0], after[0])
        assert before[1] == after[1]
    safeckpt.load_weights(model := Layers(), tmp_path)
    holds(dict(model.state_dict()), saved[0][0] | saved[2][0])


def misuse(root):
    seed_all(0)
    with pytest.raises(ValueError, match="matches no parameter"):
        CheckpointManager(root, model=Layers(rank(), 2), per_rank="model.experts")
    CheckpointManager(root / "a", model=Layers(rank(), 2), per_rank="model.blocks.5").save()
    with pytest.raises(MismatchError, match=r"blocks\.5.*only in the checkpoint"):
        CheckpointManager(root / "a", model=Layers(rank(), 3)).restore()
    model = DDP(Layers())
    ckpt = CheckpointManager(root / "b", model=model)
    if rank():
        model.module.register_buffer("late", torch.ones(1))
    with pytest.raises(MismatchError, match="under one DDP"):
        ckpt.save()
    totals = CheckpointManager(root / "c")
    totals.extra["seen"] = rank()
    totals.save()


def test_what_does_not_add_up_is_named(run, tmp_path, capsys):
    run(2, misuse, tmp_path)
    with pytest.warns(safeckpt.CheckpointWarning, match="extra differed between the 2 ranks"):
        CheckpointManager(tmp_path / "c").restore()
    run(2, train, root := tmp_path / "experts", "experts", 1)
    for refused in (
        lambda: CheckpointManager(root, model=Layers()).restore(skip=["optimizer", "scheduler"]),
        lambda: safeckpt.load_weights(Layers(), root),
        lambda: safeckpt.average([root]),
    ):
        with pytest.raises(MismatchError, match=r"blocks\.5\.0\.weight"):
            refused()
    assert main(["export", str(root), str(tmp_path / "out.safetensors")]) == 2
    safeckpt.load_weights(Layers(), root, skip="blocks.5")


def in_blocks(root, dies):
    tiers.BLOCK, roots._MANY_FILES = 2, 2
    seed_all(0)
    model, removing, remove = Layers(), threading.Event(), LocalStore.remove
    LocalStore.remove = lambda store, path: (
        "rank-" in path and removing.wait(60),
        remove(store, path),
    )
    with CheckpointManager(root, model=model, keep_last=1, background=True, save_every=4) as ckpt:
        ckpt.restore()
        ckpt.extra["rank"] = ckpt.extra.get("rank", 0) + rank()
        for _ in range(8):
            if dies and rank() == 3:
                os._exit(9)
            ckpt.step()
        ckpt.wait()  # which the deletion of the first does not hold up
        removing.set()
    return ckpt.extra["rank"]


def test_many_ranks_connect_in_blocks_and_wait_for_no_deletion(run, tmp_path):
    assert run(5, in_blocks, tmp_path, False) == [0, 1, 2, 3, 4]
    assert len(list(tmp_path.glob("step-*"))) == 1
    run(5, in_blocks, tmp_path, True, statuses=[1, 1, 1, 9, 1])
    assert max(tiers.peers(each, 4096) for each in range(4096)) == 126


class Foreign(torch.optim.AdamW):
    pass


def from_zero(root):
    model = Layers()
    for each in model.parameters():
        dist.broadcast(each.data, 0)
        each.grad = torch.ones_like(each)
    (zero := ZeroRedundancyOptimizer(model.parameters(), Foreign)).step()
    CheckpointManager(root, model=model, optimizer=zero).save()
    inner = Foreign(model.parameters())
    CheckpointManager(root, model=model, optimizer=inner).restore()
    return len(inner.state)


def test_any_inner_class_gets_all_of_zeros_state(run, tmp_path):
    assert run(2, from_zero, tmp_path) == [24, 24]


def inferring(root, steps):
    model = Layers(rank(), size())
    schedule = ScheduleGPipe(
        PipelineStage(model, rank(), size(), torch.device("cpu")), 2, nn.functional.mse_loss
    )
    with CheckpointManager(root, model=model) as ckpt:
        ckpt.restore()
        twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        while ckpt.global_step < steps:
            x = torch.ones(4, 4)
            schedule.step(target=x) if rank() else schedule.step(x)
            twin(x)
            ckpt.step()
    return [int(each) for each in model.buffers()]


def inferring_twice(root):
    inferring(root / "run", 1)
    return inferring(root / "run", 2), inferring(root / "whole", 2)


def test_a_pipeline_that_infers_its_shapes_resumes_exactly(run, tmp_path):
    assert all(resumed == unbroken for resumed, unbroken in run(2, inferring_twice, tmp_path))


def restaged(root):
    def stage(parts):
        model = nn.ModuleDict({key: nn.Linear(2, 2) for key in parts[rank()]})
        return model, CheckpointManager(root, model=model, objects={"own": {"keys": [*model]}})

    model, ckpt = stage(["ab", "c"])
    model.train(rank() == 1)
    ckpt.save(), ckpt.close()
    model, ckpt = stage(["ab", "c"])
    ckpt.restore()
    with pytest.warns(safeckpt.CheckpointWarning, match="own differed between the stages"):
        stage(["a", "bc"])[1].restore()
    return model.training


def test_a_stage_keeps_its_mode_and_another_split_warns_of_its_objects(run, tmp_path):
    assert run(2, restaged, tmp_path) == [False, True]


def onto_stages(root):
    seed_all(0)
    model = Layers().requires_grad_(False)
    if rank() == 0:
        CheckpointManager(root, model=model, save_frozen=False, process_group="local").save(3)
    dist.barrier(), seed_all(0)
    stage = Layers(rank(), size()).requires_grad_(False)
    return CheckpointManager(root, model=stage).restore().step


def test_stages_check_a_base_that_the_whole_model_left_out(run, tmp_path):
    assert run(2, onto_stages, tmp_path) == [3, 3]


def beside_its_state_dict(root):
    def job():
        seed_all(0)
        model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (size(),)))
        best = {"weights": model.state_dict()}
        return model, best, CheckpointManager(root, model=model, objects={"best": best})

    model, best, ckpt = job()
    best["weights"] = copy.deepcopy(best["weights"])
    model.bias.detach().fill_(7)
    ckpt.save(), ckpt.close()
    model, best, ckpt = job()
    ckpt.restore()
    return [each.full_tensor().eq(7).all().item() for each in (model.bias, best["weights"]["bias"])]


def test_a_held_state_dict_does_not_overwrite_a_sharded_model(run, tmp_path):
    assert run(2, beside_its_state_dict, tmp_path) == [[True, False]] * 2
