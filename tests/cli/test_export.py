"""``export``: files that are read without safeckpt."""

import argparse
import errno
import os
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import safeckpt
from safeckpt.storage import local
from tests.cli.runs import at, build, contents_of, damage_weights, save_objects, train


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_weights_are_plain_safetensors(cli, root, tmp_path):
    out = tmp_path / "new" / "best.safetensors"
    result = cli("export", f"{root}@best", out, "--json")
    assert (result.status, result.err, result.json["source"]) == (0, "", str(at(root, 4)))
    assert_same(safetensors.torch.load_file(out), dict(safeckpt.load(at(root, 4))["model"]))
    with safetensors.safe_open(out, "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.slow
def test_distilgpt2_trained_under_data_parallel_loads_in_from_pretrained(cli, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    wrapped, tokens = nn.DataParallel(model), torch.arange(8)[None]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    wrapped(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    save_objects(tmp_path / "run", model=wrapped)
    model.config.save_pretrained(tmp_path / "hub")
    assert cli("export", tmp_path / "run", tmp_path / "hub" / "model.safetensors").status == 0

    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "hub", output_loading_info=True
    )
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    expected = model.state_dict()
    assert all(torch.equal(value, expected[key]) for key, value in loaded.state_dict().items())


def test_a_tied_tensor_is_written_once_and_every_reader_copes(cli, tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
        model[1].weight = model[0].weight
        return model

    model, out = tied(), tmp_path / "tied.safetensors"
    path = save_objects(tmp_path / "run", net=model)
    assert cli("export", path, out).status == 0
    assert set(safetensors.torch.load_file(out)) == {"0.weight", "1.bias"}
    assert cli("diff", path, out).status == cli("diff", out, path).status == 0
    torch.save(safetensors.torch.load_file(out), tmp_path / "headless.pt")
    assert cli("diff", path, tmp_path / "headless.pt", "--json").json["only_in_a"] == ["1.weight"]
    fresh = tied()
    safetensors.torch.load_model(fresh, out)
    assert_same(fresh.state_dict(), model.state_dict())


def test_weights_come_out_of_files_without_their_wrappers(cli, tmp_path):
    model = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 1)})
    state, out = nn.DataParallel(model).state_dict(), tmp_path / "out.safetensors"
    lightning = {"state_dict": {f"net._orig_mod.{k}": v for k, v in state.items()}}
    cases = [(state, []), ({"epoch": 1, "model": state}, []), (lightning, ["--name", "net"])]
    for value, flags in cases:
        for save in (torch.save, safeckpt.save):
            save(value, tmp_path / "in")
            assert cli("export", tmp_path / "in", out, *flags).status == 0
            assert_same(safetensors.torch.load_file(out), dict(model.state_dict()))
    status, _, err = cli("export", tmp_path / "in", out, "--name", "nte")
    assert status == 2 and "start of one: net" in err


def test_what_safetensors_cannot_hold_is_refused_by_name(cli, tmp_path):
    state = {"w": torch.ones(1), "note": "x", "wide": torch.ones(1, dtype=torch.complex128)}
    safeckpt.save({**state, "sparse": torch.eye(2).to_sparse()}, tmp_path / "in")
    status, _, err = cli("export", tmp_path / "in", tmp_path / "out.safetensors")
    assert (status, os.listdir(tmp_path)) == (2, ["in"])
    assert all(f"  {key}: " in err for key in ("note", "wide", "sparse"))


def test_the_whole_state_opens_in_plain_torch_and_training_goes_on(cli, tmp_path):
    model, optimizer = train(tmp_path / "run")
    draws = random.random(), np.random.rand(), torch.rand(1)
    assert cli("export", tmp_path / "run", tmp_path / "all.pt")[::2] == (0, "")

    state, fresh = torch.load(tmp_path / "all.pt"), build()
    for name, target in zip(("model", "optimizer", "scheduler"), fresh, strict=True):
        target.load_state_dict(state[name])
    assert (state["global_step"], state["extra"], state["config"]["lr"]) == (8, {"seen": 32}, 0.01)
    assert state["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]
    random.setstate(state["rng"]["python"])
    np.random.set_state(state["rng"]["numpy"])
    torch.set_rng_state(state["rng"]["torch"])
    assert (random.random(), np.random.rand(), torch.rand(1)) == draws
    for net, stepper in ((model, optimizer), fresh[:2]):
        stepper.zero_grad()
        net(torch.eye(4)).square().sum().backward()
        stepper.step()
    assert_same(fresh[0].state_dict(), model.state_dict())


def test_optimizers_and_generators_inside_containers_are_converted_too(cli, tmp_path):
    model, generator = nn.Linear(1, 1), np.random.Generator(np.random.Philox(1))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1)).backward()
    optimizer.step()
    path = save_objects(tmp_path / "run", model=model, parts={"all": [optimizer, generator]})
    assert cli("export", path, tmp_path / "parts.pt", "--name", "parts")[::2] == (0, "")
    moments, stream = torch.load(tmp_path / "parts.pt")["all"]
    assert_same(moments["state"], optimizer.state_dict()["state"])
    other = np.random.Generator(np.random.Philox(2))
    other.bit_generator.state = stream
    assert other.random() == generator.random()


def test_the_users_values_keep_their_types_and_it_says_what_that_takes(cli, tmp_path):
    values = {"args": argparse.Namespace(n=1)}
    status, _, err = cli("export", save_objects(tmp_path / "run", mine=values), tmp_path / "a.pt")
    assert status == 0
    assert "argparse.Namespace" in err and "weights_only=False" in err
    assert torch.load(tmp_path / "a.pt", weights_only=False)["mine"] == values


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_a_failed_export_leaves_the_old_file_and_nothing_else(cli, root, monkeypatch, name):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    out = root.parent / name
    out.write_text("old")
    damage_weights(at(root, 2))
    before = contents_of(root.parent)
    assert cli("export", at(root, 2), out).status == 1
    monkeypatch.setattr(local, "fsync", full)
    status, _, err = cli("export", root, out)
    assert status == 2 and "No space left" in err
    assert contents_of(root.parent) == before


def test_it_never_writes_over_its_source_or_into_a_checkpoint(cli, root, tmp_path):
    file, link = tmp_path / "ours.safetensors", tmp_path / "link.safetensors"
    safeckpt.save({"w": torch.ones(1)}, file)
    link.symlink_to(file)
    (tmp_path / "directory.pt").mkdir()
    before = contents_of(tmp_path)
    for source, out, words in [
        (file, file, "the source itself"),
        (file, link, "the source itself"),
        (root, next(at(root, 8).glob("model-*")), "inside a checkpoint"),
        (root, at(root, 2) / "new.pt", "inside a checkpoint"),
        (root, tmp_path / "directory.pt", "is a directory"),
        (root, tmp_path / "out.onnx", "End it in .safetensors"),
    ]:
        status, _, err = cli("export", source, out)
        assert status == 2 and words in err
    assert contents_of(tmp_path) == before
