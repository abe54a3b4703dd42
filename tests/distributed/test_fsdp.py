"""FSDP2 and DTensor: exact resumes, any layout into any other, and what is refused."""

import copy
import json
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import safeckpt
from safeckpt import CheckpointManager, MismatchError, UnsupportedTypeError
from safeckpt.format import reader, writer
from tests.distributed.training import Net, Run, holds, parallel, rank, resumes, same, whole

MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


class Normless(Net):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.Identity()


CASES = {
    "1-D": {"layout": "fsdp"},
    "by columns": {"layout": "columns"},
    "hybrid": {"layout": "hsdp"},
    "over tensor parallelism": {"layout": "fsdp+tp"},
    "left unsharded by a forward pass": {"layout": "fsdp", "validate": True},
    "gradients not reduced": {"layout": "fsdp", "every": 3},
    "the same in bf16": {"layout": "hsdp", "every": 3, "mp_policy": MIXED, "net": Normless},
    "gradients that are zeroed": {"layout": "fsdp", "keep_grads": True},
    "background": {"layout": "hsdp", "manager": {"save_every": 2, "background": True}},
}
CASES = {name: {"stop": 2, "steps": 4, **case} for name, case in CASES.items()}


def test_four_ranks_resume_exactly(run, tmp_path):
    outcomes = resumes(run, 4, tmp_path, CASES)

    assert [name for name, (whole, resumed) in outcomes.items() if whole != resumed] == []


def trained(state):
    """Without the batch statistics, which each rank has for itself."""
    weights = {k: v for k, v in state["model"].items() if not k.startswith("norm.running")}
    return {**state, "model": weights}


def save_in(root, layouts):
    states = {}
    for layout in layouts:
        job = Run(layout).train(2)
        name = f"{layout}-{dist.get_world_size() if dist.is_initialized() else 1}"
        job.manager(root / name).save()
        states[name] = whole(job.state())
    return states


def restore_into(root, layouts, states):
    for layout in layouts:
        job = Run(layout, 1)
        for name, expected in states.items():
            print(name, "into", layout)
            job.manager(root / name).restore()
            holds(trained(job.state()), trained(expected))
            assert job.bare.back.weight is job.bare.embed.weight
        job.train(1)
        warm = Run(layout, 2)
        safeckpt.load_weights(warm.model, root / name)
        same(whole(warm.bare.state_dict()), expected["model"])
    if dist.is_initialized():
        dist.barrier()


@pytest.fixture(scope="module")
def saved(run, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    states = run(4, save_in, root, ["fsdp", "columns", "hsdp", "tp", "fsdp+tp"])[0]
    states |= run(2, save_in, root, ["fsdp", "ddp"])[0]
    return root, states | run(0, save_in, root, ["plain"])[0]


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (0, ["plain"]),
        (1, ["fsdp"]),
        (2, ["columns", "ddp"]),
        (3, ["fsdp"]),
        (4, ["hsdp", "fsdp+tp"]),
    ],
)
def test_every_layout_restores_into_every_other(run, saved, ranks, layouts):
    run(ranks, restore_into, saved[0], layouts, saved[1])


def test_one_process_gets_whole_tensors(saved):
    root, states = saved
    for name, expected in states.items():
        checkpoint = safeckpt.open_checkpoint(root / name)
        checkpoint.verify()
        loaded = checkpoint.load()
        same(dict(loaded["model"]), expected["model"])
        same(loaded["average"], expected["average"])
        assert loaded["model"]["back.weight"] is loaded["model"]["embed.weight"]
        for key, moments in expected["moments"].items():
            same(loaded["optimizer"]["state"][f"model.{key}"], moments)


def test_each_shard_is_stored_once_whatever_the_replicas(saved):
    def stored(name):
        tables = [json.loads(file.read_text()) for file in saved[0].glob(f"{name}/*/rank-*.json")]
        entries = [table["tensors"].get("model/block.0.weight") for table in tables]
        return sorted(entry[1] for entry in entries if entry)

    assert stored("fsdp-4") == stored("fsdp+tp-4") == [[6, 7]] * 4
    assert stored("hsdp-4") == stored("tp-4") == [[12, 7]] * 2


def note_reads(root):
    writer.CHUNK_BYTES = writer._SMALL_BYTES = 1024
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    values = torch.arange(4096.0).view(64, 64)
    live = distribute_tensor(torch.zeros(64, 64), mesh, [Shard(0)])
    if rank() == 0 and not (root / "plain").exists():
        CheckpointManager(root / "plain", objects={"t": values}, process_group="local").save()
    dist.barrier()
    if not safeckpt.checkpoints(root / "sharded"):
        CheckpointManager(root / "sharded", objects={"t": live.clone().add_(1)}).save()
    tasks, run_task, found = [], reader._run_task, {}
    reader._run_task = lambda task, advance: tasks.extend(task) or run_task(task, advance)
    for name, expected in ("plain", values), ("sharded", torch.ones(64, 64)):
        tasks.clear()
        CheckpointManager(root / name, objects={"t": live}).restore()
        same(live.full_tensor(), expected)
        found[name] = sum(read.chunk.size for read in tasks if read.tensor == "t")
    return found


def test_each_rank_reads_only_its_own_rows(run, tmp_path):
    assert run(2, note_reads, tmp_path) == [{"plain": 8192, "sharded": 8192}] * 2
    assert run(4, note_reads, tmp_path) == [{"plain": 4096, "sharded": 4096}] * 4


def restore_without_the_others(root):
    copied = shutil.copytree(root / "fsdp-4", root / f"only-{rank()}")
    for file in copied.glob("*/*"):
        others = {f"{kind}{r}" for r in range(4) if r != rank() for kind in ("-r", "rank-0000")}
        if any(other in file.name for other in others):
            file.unlink()
    dist.barrier()
    Run("fsdp", 1).manager(copied).restore()


def test_no_rank_opens_the_table_or_the_shards_of_another(run, saved):
    run(4, restore_without_the_others, saved[0])


def other_distributed_state(root):
    def build(seed):
        job = Run("fsdp", seed)
        job.bare.head.weight.requires_grad = False
        mesh = job.bare.embed.weight.device_mesh
        torch.manual_seed(seed)
        others = {
            "ema": fully_shard(Net(), mesh=mesh),
            "complex": distribute_tensor(torch.randn(5, 2, dtype=torch.cdouble), mesh, [Shard(0)]),
            "nested": [{"last": distribute_tensor(torch.randn(2, 3, 5), mesh, [Shard(2)])}],
            "scalar": distribute_tensor(torch.randn(()), mesh, [Replicate()]),
            "empty": distribute_tensor(torch.randn(0, 3), mesh, [Shard(0)]),
        }
        return job, others, job.manager(root, objects=others)

    def state(job, others):
        gradients = [p.grad for p in job.model.parameters()]
        tree = [job.state(), gradients, {**others, "ema": others["ema"].state_dict()}]
        local = lambda tensor: tensor.to_local().clone()  # noqa: E731
        return torch.utils._pytree.tree_map_only(DTensor, local, tree)

    def go_on(job):
        job.update()
        return whole(job.train(1).state())

    job, others, ckpt = build(0)
    job.train(1).backward()  # reduced, and not used yet
    ckpt.save()
    expected, end = copy.deepcopy(state(job, others)), go_on(job)
    job, others, ckpt = build(1)
    with torch.no_grad():
        job.model(torch.randn(4, 13))  # which leaves whole parameters in place of the shards
    ckpt.restore()
    same(state(job, others), expected)
    same(go_on(job), end)

    with torch.device("meta"):
        model = Net()
    model = parallel(model, "fsdp")
    with pytest.raises(MismatchError, match="to_empty"):
        safeckpt.load_weights(model, root)
    if rank() == 0:
        torch.save(end["model"], root / "foreign.pt")
    dist.barrier()
    model = parallel(Net(), "fsdp")
    with pytest.warns(safeckpt.CheckpointWarning, match="checksum"):
        safeckpt.load_weights(model, root / "foreign.pt")
    same(trained({"model": whole(model.state_dict())}), trained({"model": end["model"]}))


def test_averages_pending_gradients_and_other_dtensors_come_back(run, tmp_path):
    run(3, other_distributed_state, tmp_path)


def refusals(root):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    def refused(error, pattern, **options):
        with pytest.raises(error, match=pattern):
            CheckpointManager(root / "refused", **options).save()

    mesh = init_device_mesh("cpu", (4,))
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    refused(UnsupportedTypeError, r"(?s)total.*Partial", objects={"total": partial})
    ragged = DTensor.from_local(torch.ones(rank() + 1), mesh, [Shard(0)], shape=(10,), stride=(1,))
    refused(UnsupportedTypeError, "ragged", objects={"ragged": ragged})

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated both
        old = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))
        spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in range(4)])
        table = sharded_tensor.ones(spec, 8, 2)
    refused(UnsupportedTypeError, "model uses FullyShardedDataParallel", model=old)
    refused(UnsupportedTypeError, r"(?s)tables.*ShardedTensor", objects={"tables": {"a": table}})
    refused(UnsupportedTypeError, r"(?s)table.*ShardedTensor", objects={"table": table})

    job = Run("fsdp")
    refused(
        UnsupportedTypeError, "not saving with this one", model=job.model, process_group="local"
    )
    with pytest.raises(UnsupportedTypeError, match=r"full_tensor|CheckpointManager"):
        safeckpt.save(job.model.state_dict(), root / "refused.safetensors")

    job = Run("hsdp")
    job.model.set_requires_all_reduce(False)
    job.backward(sync=None)
    refused(UnsupportedTypeError, "reduced over only a part", model=job.model)

    job = Run("fsdp+tp")
    job.backward(sync=False)
    refused(UnsupportedTypeError, r"model\.block.*reduced over only a part", model=job.model)

    for layout in ("hsdp", "tp"):
        job = Run(layout)
        if rank() == 3:
            job.model.block[0].weight.to_local().data[0] += 1
        pattern = r"block\.0\.weight: rank 3 differs from rank 1"
        refused(MismatchError, pattern, model=job.model)

    job = Run("fsdp")
    job.backward(sync=False)
    job.manager(root / "unreduced").save()
    with pytest.raises(MismatchError, match="middle of gradient accumulation"):
        Run("plain").manager(root / "unreduced").restore()


def test_what_cannot_be_stored_correctly_is_refused_by_name(run, tmp_path):
    run(4, refusals, tmp_path)

    assert not list(tmp_path.glob("refused*/step-*"))
