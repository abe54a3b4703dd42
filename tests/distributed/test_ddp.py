"""DDP: an exact resume, equal state stored once, and what differs kept for each rank."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import safeckpt
from safeckpt.torch_private import ddp
from tests.distributed.training import (
    DDP,
    SAMPLES,
    Net,
    Run,
    bits,
    make_loader,
    rank,
    resumes,
    same,
    seed_all,
    train,
)


class Branching(Net):
    """One layer is used in every third pass only."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(13, 1)
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.passes += 1
        return super().forward(x) + (self.rare(x) if self.passes % 3 == 1 else 0)


VIEWS = {"gradient_as_bucket_view": True}
CASES = {
    "after the first step": {"stop": 1},
    "after the second step": {"stop": 2},
    "in the second epoch, with workers": {"stop": 6, "workers": 1},
    "many buckets": {"stop": 5, "bucket_cap_mb": 0.0002},
    "many buckets, first step": {"stop": 1, "bucket_cap_mb": 0.0002},
    "static graph": {"stop": 5, "static_graph": True},
    "static graph, second step": {"stop": 2, "static_graph": True},
    "bucket views": {"stop": 5, **VIEWS},
    "bucket views that are zeroed": {"stop": 5, "keep_grads": True, **VIEWS},
    "under no_sync": {"stop": 5, "every": 3},
    "under no_sync from the start": {"stop": 2, "every": 3},
    "under no_sync with bucket views": {"stop": 5, "every": 3, **VIEWS},
    "under no_sync with zeroed views": {"stop": 5, "every": 3, "keep_grads": True, **VIEWS},
    "unused parameters": {"stop": 4, "every": 3, "net": Branching, "find_unused_parameters": True},
    "after a pass without gradients": {"stop": 8, "validate": True},
    "in the background": {"stop": 5, "manager": {"save_every": 1, "background": True}},
}
CASES = {name: {"layout": "ddp", **case} for name, case in CASES.items()}


@pytest.fixture(scope="module")
def outcomes(run, tmp_path_factory):
    return resumes(run, 3, tmp_path_factory.mktemp("ddp"), CASES)


def test_three_ranks_resume_exactly(outcomes):
    assert [name for name, (whole, resumed) in outcomes.items() if whole != resumed] == []


def train_with_fresh_buckets(root, **options):
    ddp.dictate = lambda *_: None
    return train(root, **options)


def test_without_its_buckets_ddp_would_not_resume_exactly(run, tmp_path):
    case = {"case": {"layout": "ddp", "stop": 5}}
    whole, resumed = resumes(run, 3, tmp_path, case, train_with_fresh_buckets)["case"]
    assert whole != resumed


def restore_under_hooks(root):
    Run("ddp").train(3).manager(root).save()
    job, calls = Run("ddp", 1), []
    job.model.register_comm_hook(
        None, lambda _, bucket: calls.append(0) or allreduce_hook(None, bucket)
    )
    for parameter in job.model.parameters():
        parameter.register_hook(calls.append)
    with job.manager(root) as ckpt:
        ckpt.restore()
        assert not calls
        assert all(parameter.grad is None for parameter in job.model.parameters())
        ckpt.save()  # before any pass, the buckets are still stored
    job.train(1)
    assert calls

    first = Run("ddp", static_graph=True).train(1)
    first.manager(root / "static").save()
    with pytest.warns(safeckpt.CheckpointWarning, match="one backward pass under static_graph"):
        first.manager(root / "static").restore()

    other = Run("ddp", bucket_cap_mb=1)
    other.manager(root).restore()
    assert not other.model._has_rebuilt_buckets
    again = Run("ddp")
    again.manager(root).restore()
    assert again.model._has_rebuilt_buckets
    dist.barrier()


def test_buckets_come_back_without_running_a_hook_and_only_where_they_fit(run, tmp_path):
    run(3, restore_under_hooks, tmp_path)


def one_rank_on_its_own(root):
    for start in (0, 1):
        job = Run("ddp")
        if rank() == 0:
            ckpt = job.manager(root, process_group="local")
            assert (ckpt.restore() is not None) == start
        for _ in range(3):
            job.train(1)
            if rank() == 0:
                ckpt.save()
    dist.barrier()


def test_a_local_manager_on_one_rank_leaves_ddp_in_step(run, tmp_path):
    run(2, one_rank_on_its_own, tmp_path)


class Counter:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value, f"only-{len(self.value)}": torch.ones(2)}

    def load_state_dict(self, state):
        self.value = state["value"]


def keep_what_differs(root):
    def build(seed):
        job = Run("ddp", seed)
        own = {"counter": Counter(torch.randn(rank() + 1)), "generator": random.Random(rank())}
        return job, own, job.manager(root, objects=own)

    job, own, ckpt = build(0)
    job.train(2).backward(sync=False)
    ckpt.extra["loss"] = rank() / 2
    ckpt.save()
    expected = [job.state(), own["counter"].value, [p.grad for p in job.model.parameters()]]
    draws = [torch.rand(1), random.random(), np.random.rand(), own["generator"].random()]

    job, own, ckpt = build(1)
    ckpt.restore()
    same([job.state(), own["counter"].value, [p.grad for p in job.model.parameters()]], expected)
    assert [torch.rand(1), random.random(), np.random.rand(), own["generator"].random()] == draws
    assert ckpt.extra == {"loss": rank() / 2}
    dist.barrier()
    return bits(job.bare.norm.running_mean), bits(expected[2]), draws[1]


def test_equal_state_is_written_once_by_all_ranks_and_the_rest_by_each(run, tmp_path):
    results = run(3, keep_what_differs, tmp_path)

    assert all(len(set(column)) == 3 for column in zip(*results, strict=True))
    (checkpoint,) = safeckpt.checkpoints(tmp_path)
    checkpoint.verify()
    homes = {}
    for file in tmp_path.glob("*/*.safetensors"):
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                homes.setdefault(key, []).append(file.name)
    moments = [files for key, files in homes.items() if key.startswith("optimizer/")]
    assert {len(files) for files in moments} == {1}
    assert len({files[0] for files in moments}) == 3
    assert len(homes["model/block.0.weight"]) == 1
    assert len(homes["model/norm.running_mean"]) == 3
    assert len(homes["model/~/gradients/block.0.weight"]) == 3


def drift_apart(root):
    job = Run("ddp").train(1)
    ckpt = job.manager(root)
    ckpt.save()
    if rank() == 2:
        job.bare.block[2].bias.data[3] += 1e-6
    with pytest.raises(safeckpt.MismatchError, match=r"block\.2\.bias: rank 2 differs") as caught:
        ckpt.save(5)
    assert "weight" not in str(caught.value)
    ckpt.restore()

    job.bare.head.bias.requires_grad = rank() != 1
    with pytest.raises(safeckpt.MismatchError, match=r"head\.bias: rank 1 differs"):
        ckpt.save(6)
    ckpt.close()

    ckpt = job.manager(root / "odd", objects={"own": [1]} if rank() == 1 else {})
    with pytest.raises(safeckpt.MismatchError, match="ranks 0 and 1, only one has registered own"):
        ckpt.save()


def test_replicas_that_differ_fail_the_save_and_are_named(run, tmp_path):
    run(3, drift_apart, tmp_path)

    assert [each.step for each in safeckpt.checkpoints(tmp_path)] == [0]
    assert len(list(tmp_path.glob("step-*"))) == 1


def wrap_and_unwrap(root):
    def wrapped(seed):
        seed_all(seed)
        model = Net()
        model.block = torch.compile(model.block, backend="eager")
        model.embed = checkpoint_wrapper(model.embed)
        return model, DDP(model)

    inner, model = wrapped(0)
    safeckpt.CheckpointManager(root / "wrapped", model=model).save()
    bare = Net()
    safeckpt.CheckpointManager(root / "wrapped", model=bare).restore()
    same(list(bare.parameters()), list(inner.parameters()))
    safeckpt.CheckpointManager(root / "bare", model=bare).save()
    inner, model = wrapped(1)
    safeckpt.CheckpointManager(root / "bare", model=model).restore()
    same(list(inner.parameters()), list(bare.parameters()))


def test_compiled_blocks_inside_ddp_load_into_the_bare_model_and_back(run, tmp_path):
    run(2, wrap_and_unwrap, tmp_path)


def read_on(root, batches, batch_size):
    loader, seen = make_loader(batch_size), []
    own, common = torch.Generator().manual_seed(rank() % 2), torch.Generator().manual_seed(9)
    job = Run("ddp" if dist.is_initialized() else "plain")
    with job.manager(root, loader=loader, objects={"own": own, "common": common}) as ckpt:
        ckpt.restore()
        for _ in loader.epochs(1):
            for x, y, indices in loader:
                job.backward(x, y)
                job.update()
                seen += indices.tolist()
                ckpt.step()
                if len(seen) == batches * batch_size:
                    break
            else:
                continue
            break
    streams = [random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=own)]
    return seen, list(map(float, streams)), float(torch.rand(1, generator=common))


def test_other_world_sizes_read_each_remaining_sample_once_with_streams_of_their_own(run, tmp_path):
    stages = [(2, 3, 4), (4, 2, 3), (3, 2, 4), (0, 99, 6)]
    results = [run(ranks, read_on, tmp_path, *rest) for ranks, *rest in stages]

    order = torch.utils.data.DistributedSampler(range(SAMPLES), 1, 0)
    order, offset = list(order), 0
    for stage in results:
        seen, streams, common = zip(*stage, strict=True)
        assert [index for row in zip(*seen, strict=True) for index in row] == (
            order[offset : (offset := offset + sum(map(len, seen)))]
        )
        assert all(len(set(draws)) == len(stage) for draws in zip(*streams, strict=True))
        assert len(set(common)) == 1
    assert offset == SAMPLES
