"""``import``."""

import argparse
import os
import sys
from fractions import Fraction

import pytest
import safetensors.torch
import torch
from torch import nn

import safeckpt
from tests.cli.runs import contents_of


class MakesADirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Net(nn.Linear):
    pass


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old.pt"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new.safetensors"


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_save_file_becomes_a_verified_one(cli, old, new, zipped):
    weights = nn.BatchNorm1d(2).state_dict()
    value = {"epoch": 3, "model": weights, "tied": weights["bias"], "betas": (0.9, 0.99)}
    torch.save(value, old, _use_new_zipfile_serialization=zipped)
    data = old.read_bytes()
    assert cli("import", old, new)[::2] == (0, "")
    loaded = safeckpt.load(new)
    torch.testing.assert_close(loaded, value, rtol=0, atol=0)
    assert loaded["tied"] is loaded["model"]["bias"]
    assert loaded["model"]._metadata == weights._metadata
    assert (cli("verify", new).status, cli("diff", old, new).status) == (0, 0)
    assert old.read_bytes() == data


def test_a_safetensors_file_does_too(cli, old, new):
    safetensors.torch.save_file({"w": torch.ones(2)}, old)
    assert cli("import", old, new, "--json").json["size"] == new.stat().st_size
    assert safeckpt.load(new)["w"].tolist() == [1, 1]


def test_no_command_runs_a_pickles_code_without_the_flag(cli, old, new, tmp_path):
    torch.save({"x": MakesADirectory(tmp_path / "ran")}, old)
    for command, other in (("import", new), ("export", new), ("diff", old)):
        status, _, err = cli(command, old, other)
        assert status == 2 and "--trust-pickle" in err
    assert os.listdir(tmp_path) == [old.name]
    assert cli("import", old, new, "--trust-pickle").status == 0
    assert (tmp_path / "ran").is_dir()


def test_a_trusted_file_may_hold_a_namespace_and_a_whole_module(cli, old, new):
    model = nn.Linear(2, 2)
    torch.save({"args": argparse.Namespace(lr=0.1), "nets": [model]}, old)
    status, _, err = cli("import", old, new, "--trust-pickle")
    assert status == 0 and "nets/0 is a Linear: only its state_dict() is stored" in err
    loaded = safeckpt.load(new)
    assert loaded["args"].lr == 0.1 and loaded["nets"][0]["weight"].equal(model.weight)


def test_what_cannot_be_stored_or_built_is_named(cli, old, new, monkeypatch):
    torch.save({"ratio": Fraction(1, 3)}, old)
    status, _, err = cli("import", old, new, "--trust-pickle")
    assert status == 2 and "['ratio'] is a fractions.Fraction" in err
    torch.save(Net(1, 1), old)
    monkeypatch.delattr(sys.modules[__name__], "Net")
    status, _, err = cli("import", old, new, "--trust-pickle")
    assert status == 2 and "'Net'" in err and "PYTHONPATH" in err
    assert not new.exists()


def test_a_damaged_source_is_a_finding(cli, old, new):
    torch.save({"w": torch.ones(100)}, old)
    old.write_bytes(old.read_bytes()[:500])
    assert (cli("import", old, new).status, cli("diff", old, old).status) == (1, 1)
    assert not new.exists()


def test_it_refuses_to_replace_its_source_or_to_import_our_own(cli, old, new):
    torch.save({"w": torch.ones(1)}, old)
    safeckpt.save({"w": torch.ones(1)}, new)
    before = contents_of(old.parent)
    for source, words in ((old, "the source itself"), (new, "own already")):
        status, _, err = cli("import", source, old)
        assert status == 2 and words in err
    assert contents_of(old.parent) == before
