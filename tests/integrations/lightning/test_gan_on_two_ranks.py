"""A GAN, with two models and two optimizers, under Lightning's DDP over gloo."""

import json
import os
import subprocess
import sys

import pytest

from safeckpt.integrations.lightning import load_from_checkpoint
from tests.integrations.lightning.modules import Gan
from tests.servers import free_port


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("gan")
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    jobs = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.integrations.lightning.gan_job", home, rank],
            env={**shared, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [job.wait(240) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    return home


@pytest.fixture(params="01", ids="rank {}".format)
def seen(home, request):
    return json.loads((home / f"{request.param}.json").read_text())


def test_the_file_holds_the_weights_that_each_rank_trained(home, seen):
    model = load_from_checkpoint(Gan, home / "whole" / "epoch=2.ckpt")
    assert {name: value.tolist() for name, value in model.named_parameters()} == seen["whole"]


def test_the_resume_is_exact(seen):
    assert seen["resumed"] == seen["whole"] != seen["stopped"]


def test_replicas_that_differ_fail_the_save_and_name_the_tensor(home, seen):
    for case, directory in (("drifted", "drifted"), ("drifted weights", "weights")):
        assert seen[case].startswith("MismatchError")
        assert "critic.bias: rank 1 differs from rank 0" in seen[case]
        assert os.listdir(home / directory) == ["epoch=0.ckpt"]


def test_rank_0s_failure_reaches_every_rank(seen):
    assert seen["dead"].startswith("NonFiniteError")
    assert "generator.1.running_mean" in seen["dead"]


def test_slurms_last_save_is_not_held_up(home):
    assert (home / "requeued" / "hpc_ckpt_1.ckpt").is_file()
