"""Small training runs in every parallel layout, and ways to look at their state."""

import contextlib
import copy
import gc
import random

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import safeckpt

SAMPLES = 96


def warm_up():
    """Import in the server what each rank would otherwise import for itself."""
    torch.optim.AdamW(Net().parameters())  # a step would start CUDA, which no fork survives
    assert safeckpt.CheckpointManager
    gc.freeze()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Net(nn.Module):
    """Its sizes divide by no number of ranks, two weights are tied, and one has a single row."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(7, 1)  # declared out of order, so that DDP reorders its buckets
        self.embed = nn.Linear(13, 7)
        self.norm = nn.BatchNorm1d(7)
        self.block = nn.Sequential(nn.Linear(7, 24), nn.Tanh(), nn.Linear(24, 7), nn.Dropout(0.1))
        self.back = nn.Linear(13, 7)
        self.back.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.block(self.norm(self.embed(x))) + self.back(x))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        x = torch.arange(13.0).mul(index + 1).sin()
        return x + 0.1 * torch.randn(13), x.sum(0, keepdim=True), index


def make_loader(batch_size=4, **options):
    sampler = torch.utils.data.DistributedSampler(Noisy(), size(), rank())
    return safeckpt.DataLoader(sampler.dataset, batch_size, sampler=sampler, **options)


def parallel(model, layout, **options):
    if layout == "plain":
        return model
    if layout == "ddp":
        return DDP(model, **options)
    if layout in ("fsdp", "columns"):
        mesh = init_device_mesh("cpu", (size(),))
    else:
        mesh = init_device_mesh("cpu", (size() // 2, 2), mesh_dim_names=("outer", "inner"))
    if layout == "columns":
        options["shard_placement_fn"] = lambda p: Shard(1) if p.shape == (7, 24) else None
    if layout in ("tp", "fsdp+tp"):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model.block, mesh["inner"], plan)
        if layout == "tp":  # the other pair of ranks is a replica on a mesh of its own
            return model
        mesh = mesh["outer"]
    fully_shard(model.block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def whole(value):
    """A tree with copies of whole tensors for its shards. It is collective."""
    if isinstance(value, DTensor):
        return value.full_tensor().detach()
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value


def bits(*trees):
    """A checksum of this rank's own bytes."""
    hasher = xxhash.xxh3_64()
    for leaf in torch.utils._pytree.tree_leaves(trees):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.to_local() if isinstance(leaf, DTensor) else leaf
            hasher.update(repr(leaf.flatten().tolist()).encode())
    return hasher.hexdigest()


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def holds(state, expected):
    """Check this rank's shards against whole tensors, which torch cuts without communicating."""
    if isinstance(state, dict):
        assert state.keys() == expected.keys()
        for key in state:
            holds(state[key], expected[key])
    elif isinstance(state, DTensor):
        cut = distribute_tensor(expected, state.device_mesh, state.placements, src_data_rank=None)
        same(state.to_local().flatten(), cut.to_local().flatten())
    else:
        same(state, expected)


@contextlib.contextmanager
def syncing(model, on):
    """None leaves the setting as it is."""
    if isinstance(model, DDP) and on is False:
        with model.no_sync():
            yield
        return
    if hasattr(model, "set_requires_gradient_sync") and on is not None:
        model.set_requires_gradient_sync(on)
    yield


class Run:
    """A model and its optimizer, with an average of its weights."""

    def __init__(self, layout, seed=0, net=Net, **options):
        seed_all(seed)
        self.model = parallel(net(), layout, **options)
        self.bare = getattr(self.model, "module", self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.average = {k: v.detach().clone() for k, v in self.bare.named_parameters()}
        # Ranks that share a layer by tensor parallelism must give it the same input.
        seed_all(100 * seed + {"tp": 0, "fsdp+tp": rank() // 2}.get(layout, rank()))

    def manager(self, root, **options):
        objects = {"average": self.average, **options.pop("objects", {})}
        return safeckpt.CheckpointManager(
            root, model=self.model, optimizer=self.optimizer, objects=objects, **options
        )

    def backward(self, x=None, y=0.0, sync=True):
        x = torch.randn(4, 13) if x is None else x
        with syncing(self.model, sync):
            (self.model(x) - y).square().mean().backward()

    def update(self, set_to_none=True):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none)
        for key, value in self.bare.state_dict().items():
            if key in self.average:
                self.average[key].mul_(0.9).add_(value, alpha=0.1)

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.update()
        return self

    def state(self):
        weights = self.bare.state_dict()
        named = self.bare.named_parameters()
        moments = {k: self.optimizer.state[p] for k, p in named if p in self.optimizer.state}
        return {"model": weights, "moments": moments, "average": copy.copy(self.average)}


def train(
    root,
    layout,
    *,
    seed=0,
    stop=None,
    steps=9,
    every=1,
    keep_grads=False,
    validate=False,
    workers=0,
    manager=None,
    **options,
):
    """Go on to ``steps`` batches, or stop at ``stop``. Gives the first step and the final bits."""
    job = Run(layout, seed, **options)
    loader = None if "tp" in layout else make_loader(SAMPLES // 4 // size(), num_workers=workers)
    with job.manager(root, loader=loader, **(manager or {})) as ckpt:
        ckpt.restore()
        start = ckpt.global_step
        batches = (b for _ in loader.epochs(9) for b in loader) if loader else iter(tuple, None)
        for batch in batches:
            due = (ckpt.global_step + 1) % every == 0
            job.backward(*batch[:2], sync=due)
            if due:
                job.update(not keep_grads)
            if validate and ckpt.global_step % 2:
                with torch.no_grad():
                    job.model(torch.randn(4, 13))
            ckpt.step()
            if ckpt.global_step in (stop, steps):
                break
    return start, bits(job.state())


def resumes(run, ranks, root, cases, function=train):
    """For each case: each rank's result undisturbed, and after a stop and a resume."""
    stopped = run(ranks, _each, function, root, cases, True)
    resumed = run(ranks, _each, function, root, cases, False)
    return {name: ([r[name] for r in stopped], [r[name] for r in resumed]) for name in cases}


def _each(function, root, cases, is_first):
    results = {}
    for name, case in cases.items():
        print("case:", name)
        unstopped = {**case, "stop": None}
        if is_first:
            results[name] = case["stop"], function(root / f"{name}-whole", **unstopped)[1]
            function(root / name, **case)
        else:
            results[name] = function(root / name, **unstopped, seed=1)
    return results
