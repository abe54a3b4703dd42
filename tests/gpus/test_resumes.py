"""State that lives on a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch import optim

import safeckpt
from safeckpt.errors import NonFiniteError
from tests.gpus import scripts
from tests.state.jobs import Outcomes, bits, mlp, train

ON_THE_CPU = """
import sys, torch, safeckpt
from tests.state.jobs import mlp, train
model = mlp()
optimizer = torch.optim.Adam(model.parameters())
ckpt = safeckpt.CheckpointManager(sys.argv[1], model=model, optimizer=optimizer)
assert bool(ckpt.restore()) == (sys.argv[2] == "resume")
ckpt.save()
ckpt.restore()
assert not torch.cuda.is_initialized()
train(model, optimizer)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return Outcomes(scripts, tmp_path_factory.mktemp("cuda"), saves=(2, 3, 4, 7))


@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_resume_is_exact_and_saving_changes_nothing(outcomes, name):
    outcomes.assert_exact(name)


def test_a_run_on_the_cpu_does_not_start_cuda(tmp_path):
    subprocess.run([sys.executable, "-c", ON_THE_CPU, tmp_path, "start"], check=True)


def test_a_run_goes_on_where_there_is_no_gpu(manager, tmp_path):
    model = mlp().cuda()
    optimizer = optim.Adam(model.parameters())
    ckpt = manager(model=model, optimizer=optimizer)
    train(model, optimizer)
    ckpt.extra["loss"] = torch.ones(1, device="cuda")
    ckpt.save()
    ckpt.close()
    command = [sys.executable, "-c", ON_THE_CPU, tmp_path / "run", "resume"]
    subprocess.run(command, check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    ("map_location", "devices"),
    [
        (None, ["cuda", "cpu"]),
        ("cpu", ["cpu", "cpu"]),
        (torch.device("cuda"), ["cuda", "cuda"]),
        ({"cuda:0": "cpu"}, ["cpu", "cpu"]),
        (lambda storage, location: storage, ["cpu", "cpu"]),
    ],
)
def test_map_location_places_tensors_as_torch_does(tmp_path, map_location, devices):
    tensors = [torch.rand(3, device="cuda:0"), torch.rand(3)]
    safeckpt.save(tensors, tmp_path / "file")
    loaded = safeckpt.load(tmp_path / "file", map_location)
    assert [each.device.type for each in loaded] == devices
    assert bits([each.cpu() for each in loaded]) == bits([each.cpu() for each in tensors])


def test_a_nan_on_the_device_is_found(manager):
    model = mlp().cuda().half()
    model[1].running_var[2] = float("nan")
    with pytest.raises(NonFiniteError, match="running_var"):
        manager(model=model).save()
