"""A manifest whose checksums are right may still say anything."""

import json
import subprocess
import sys

import pytest
import torch

import safeckpt
from tests.format.support import read_manifest, write_manifest


def test_mutated_manifests_give_only_our_own_errors(tmp_path):
    command = [sys.executable, "-m", "tests.format.mutate", str(tmp_path / "root"), "700"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert "foreign" not in outcomes, result.stderr
    assert outcomes["CorruptCheckpointError"] > 500
    assert outcomes["read"] > 500  # so the checksums were right


def outside(body):
    body["files"][0]["name"] = "../" + body["files"][0]["name"]


def vast(body):
    body["tensors"]["w"][1:] = [[2**38], [[0, 0, 2**40, "0" * 32]]]
    body["tensors"] = {"w": body["tensors"]["w"]}
    body["files"][0]["data_size"] = 2**40


def amplified(body):
    body["tensors"] |= {f"copy{n}": body["tensors"]["w"] for n in range(100)}


@pytest.mark.parametrize(
    ("mutate", "message"), [(outside, "name"), (vast, "was written with"), (amplified, "overlap")]
)
def test_a_manifest_cannot_reach_past_its_files(tmp_path, mutate, message):
    path = safeckpt.CheckpointManager(tmp_path, objects={"w": torch.ones(4)}).save().path
    summary, body = read_manifest(path)
    mutate(body)
    write_manifest(path, summary, body)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=message):
        safeckpt.open_checkpoint(path).load("w")


def test_loading_imports_nothing_that_a_manifest_names(tmp_path):
    path = safeckpt.CheckpointManager(tmp_path).save().path
    summary, body = read_manifest(path)
    for node in ({"this": "s"}, {"torch.constant": "this"}, {"path": ["this", "s"]}):
        body["objects"]["extra"]["state"] = node
        write_manifest(path, summary, body)
        with pytest.raises(safeckpt.CheckpointError):
            safeckpt.open_checkpoint(path).load()
    assert "this" not in sys.modules
