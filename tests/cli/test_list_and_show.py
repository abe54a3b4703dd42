"""``list`` and ``show``."""

import argparse

import numpy as np
import torch

import safeckpt
from tests.cli.runs import at, damage_manifest, from_the_future, save_objects


def test_list_gives_step_size_metrics_latest_and_best(cli, root):
    status, out, err = cli("list", root)
    head, *rows = out.splitlines()
    assert (status, err) == (0, "")
    assert head.split() == ["STEP", "AGE", "SIZE", "METRICS", "NAME"]
    assert [row.split()[0] for row in rows] == ["2", "4", "6", "8"]
    assert "loss=0.25" in rows[1] and rows[1].endswith("best") and rows[3].endswith("latest")
    assert {row.index("step-") for row in rows} == {head.index("NAME")}


def test_list_as_json_is_strict_and_oldest_first(cli, root):
    found = cli("list", root, "--json").json
    expected = safeckpt.checkpoints(root)
    assert [(one["step"], one["path"]) for one in found] == [(c.step, c.path) for c in expected]
    assert [one["metrics"]["loss"] for one in found] == [0.9, 0.25, "nan", 0.5]
    assert [one["best"] for one in found] == [False, True, False, False]
    assert found[0]["created"] == expected[0].created.isoformat()


def test_after_a_rollback_the_latest_is_not_the_highest(cli, tmp_path):
    with safeckpt.CheckpointManager(tmp_path, objects={"w": torch.ones(1)}) as ckpt:
        ckpt.save(1)
        ckpt.save(9)
        ckpt.restore(1)
        ckpt.save(2)
    found = cli("list", tmp_path, "--json").json
    assert [(one["step"], one["latest"]) for one in found] == [(1, False), (9, False), (2, True)]


def test_list_shows_a_corrupt_manifest_as_a_finding(cli, root):
    damage_manifest(at(root, 8))
    result = cli("list", root, "--json")
    assert result.status == 1
    assert [one["status"] for one in result.json] == ["ok", "ok", "ok", "corrupt"]
    assert [one["latest"] for one in result.json] == [False, False, True, False]
    assert str(at(root, 8) / "manifest.json") in result.err
    assert cli("list", root).out.splitlines()[-1].endswith("CORRUPT")


def test_list_shows_a_newer_format_among_the_others(cli, root):
    from_the_future(at(root, 8))
    result = cli("list", root, "--json")
    assert result.status == 2 and "Upgrade safeckpt" in result.err
    assert [one["status"] for one in result.json] == ["ok", "ok", "ok", "error"]


def test_a_save_in_progress_is_not_listed(cli, root):
    (at(root, 8) / "manifest.json").unlink()
    result = cli("list", root, "--json")
    assert (result.status, [one["step"] for one in result.json]) == (0, [2, 4, 6])


def test_list_of_a_directory_with_no_checkpoints_says_what_is_there(cli, root):
    status, out, err = cli("list", root.parent)
    assert (status, out) == (0, f"{root.parent} holds no checkpoint. It has: run\n")
    assert "run holds checkpoints, one level too deep" in err
    assert cli("list", root.parent, "--json").json == []


def test_list_of_one_checkpoint_is_that_one(cli, root):
    assert [one["step"] for one in cli("list", at(root, 4), "--json").json] == [4]


def test_show_gives_objects_tensors_config_versions_and_data_position(cli, root):
    status, out, _ = cli("show", root)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0 and f"torch {torch.__version__}" in out
    assert {
        *("step 8", "config data.name = 'noise'", "model: module, 9 tensors, 368 B"),
        *("2.weight float32 [2, 8] 64 B", "param_groups/1/lr 0.002", "seen 32"),
    } <= set(lines)
    assert "at epoch 1, after batch 3" in out
    facts = cli("show", root, "--json").json
    assert facts["config"] == {"lr": 0.01, "data": {"name": "noise"}}
    assert (facts["objects"]["loader"]["epoch"], facts["objects"]["loader"]["position"]) == (1, 3)


def test_show_cuts_long_lists_short_unless_the_object_is_named(cli, tmp_path):
    path = save_objects(tmp_path, many={f"t{n}": torch.ones(n) for n in range(30)})
    assert "10 more: see --name many" in cli("show", path).out
    assert "t29" in cli("show", path, "--name", "many").out
    status, _, err = cli("show", path, "--name", "few")
    assert status == 2 and "It has: many" in err


def test_show_describes_values_as_they_load_not_as_they_are_stored(cli, tmp_path):
    tied = torch.ones(3, dtype=torch.bfloat16)
    tensors = {
        "wide": torch.ones(2, 3, dtype=torch.complex128),
        "sparse": torch.eye(5).to_sparse(),
        "array": np.ones((2, 2), np.uint32),
        "one": tied,
        "other": tied,
    }
    values = {"score": np.float64(0.5), "dtype": torch.float16, "args": argparse.Namespace(n=1)}
    safeckpt.save(tensors | values, tmp_path / "file")
    found = cli("show", tmp_path / "file", "--json").json["objects"]["value"]
    assert [(t["name"], t["dtype"], t["shape"], t["tied_to"]) for t in found["tensors"]] == [
        ("wide", "complex128", [2, 3], None),
        ("sparse", "float32 sparse_coo", [5, 5], None),
        ("array", "numpy <u4", [2, 2], None),
        ("one", "bfloat16", [3], None),
        ("other", "bfloat16", [3], "one"),
    ]
    assert found["values"] == {"score": 0.5, "dtype": "torch.float16", "args/n": 1}


def test_show_takes_a_file_of_anything(cli, tmp_path):
    for value in (torch.ones(2), None, [], {}, {"value": {"a": 1}}, {1: {(2, 3): {b"x"}}}):
        safeckpt.save(value, tmp_path / "file")
        assert cli("show", tmp_path / "file").status == 0
        assert cli("show", tmp_path / "file", "--json").json["objects"]


def test_show_says_that_it_passed_over_a_corrupt_latest(cli, root):
    damage_manifest(at(root, 8))
    result = cli("show", root, "--json")
    assert result.json["step"] == 6
    assert result.err.startswith("safeckpt: warning: Passed over the corrupt checkpoint of step 8")
    assert cli("show", f"{root}@8").status == 1
