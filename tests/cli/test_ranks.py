"""The commands on checkpoints that two ranks saved, with shards and per-rank state."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch

from tests.cli.runs import at, flip

JOB = """
import sys, torch, torch.distributed as dist, safeckpt
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

rank, home = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{home}/store", rank=rank, world_size=2)
model = torch.nn.Module()
whole, mesh = torch.arange(15.0).view(3, 5), init_device_mesh("cpu", (2,))
model.weight = torch.nn.Parameter(distribute_tensor(whole, mesh, [Shard(1)]))
model.register_buffer("mean", torch.zeros(2))
with safeckpt.CheckpointManager(f"{home}/run", model=model) as ckpt:
    for step in (1, 2):
        model.mean += rank
        ckpt.extra["count"] = rank * step
        ckpt.save(step)
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    home = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        jobs = [subprocess.Popen([sys.executable, "-c", JOB, rank, home]) for rank in "01"]
    try:
        assert [job.wait(240) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    return home / "run"


def test_commands_see_whole_tensors_and_every_rank(cli, sharded, tmp_path):
    facts = cli("show", sharded, "--json").json
    weight = facts["objects"]["model"]["tensors"][0]
    assert (facts["world_size"], weight["shape"], weight["sharded"]) == (2, [3, 5], True)
    assert "extra: container, differs between ranks" in cli("show", sharded).out

    found = cli("diff", f"{sharded}@1", f"{sharded}@2", "--json").json
    assert [one["name"] for one in found["tensors"]] == ["rank 1/model/mean"]
    assert [one["name"] for one in found["values"]] == ["global_step", "rank 1/extra/count"]

    whole = torch.arange(15.0).view(3, 5)
    assert cli("export", sharded, tmp_path / "model.safetensors").status == 0
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["weight"].equal(whole)
    assert "Only rank 0's is exported" in cli("export", sharded, tmp_path / "all.pt").err
    assert torch.load(tmp_path / "all.pt")["model"]["weight"].equal(whole)

    assert cli("verify", sharded).status == 0
    file = sorted(at(sharded, 1).glob("model-*"))[-1]
    flip(file)
    status, out, _ = cli("verify", sharded)
    assert status == 1 and file.name in out
