"""No command needs the class of an instance, or runs any of its code."""

import pytest
import safetensors.torch
import torch

import safeckpt
from safeckpt.format import classes
from tests.format import samples
from tests.state.test_types import layer


@pytest.fixture
def root(tmp_path, monkeypatch):
    model = layer(samples.scaled())
    with safeckpt.CheckpointManager(tmp_path / "run", model=model) as ckpt:
        progress, rows = samples.Progress(1), samples.rows(1000)
        ckpt.extra.update(all=samples.instances(), progress=progress, rows=rows, same=rows[:-1])
        ckpt.save(1)
        progress.step += 1
        model.weight.scale += 1
        rows[500][0][0] = -1
        ckpt.extra["same"] = samples.rows(1000)[:-1]
        ckpt.save(2)
    monkeypatch.setattr(classes, "_BY_NAME", {})
    for name in ("Stage", "Level", "Span", "Progress", "Box", "Scaled"):
        monkeypatch.delattr(samples, name)
    return tmp_path / "run"


def test_show_describes_instances_and_packed_lists(cli, root):
    objects = cli("show", root, "--json").json["objects"]
    tensors = {each["name"]: each for each in objects["extra"]["tensors"]}
    assert (tensors["rows"]["dtype"], tensors["rows"]["shape"]) == ("packed list", [1000])
    assert tensors["all/16"]["shape"] == [2]
    assert objects["extra"]["values"]["progress/step"] == 2
    assert objects["model"]["tensors"][0]["name"] == "weight/codes"
    assert cli("show", root).status == cli("verify", root).status == 0


def test_diff_looks_inside_them(cli, root):
    found = cli("diff", f"{root}@1", f"{root}@2", "--json").json
    assert [each["name"] for each in found["tensors"]] == ["model/weight/scale"]
    values = {each["name"]: (each["a"], each["b"]) for each in found["values"]}
    assert values.keys() == {"global_step", "extra/progress/step", "extra/rows"}
    assert values["extra/rows"] == ("a list of 1,000", "a list of 1,000")
    assert cli("diff", root, root).status == 0


def test_export_writes_plain_values_and_says_so(cli, root, tmp_path):
    result = cli("export", root, tmp_path / "a.pt")
    assert result.status == 0 and "tests.format.samples.Progress" in result.err
    extra = torch.load(tmp_path / "a.pt", weights_only=False)["extra"]
    assert extra["progress"] == {"step": 2, "history": []}
    assert extra["all"][:4] == ["warm", (1, 2), "CODE", 2] and extra["rows"][5][13] == (5, 1)

    result = cli("export", root, tmp_path / "a.safetensors")
    assert result.status == 0 and "no tensor subclass" in result.err
    assert set(safetensors.torch.load_file(tmp_path / "a.safetensors")) == {
        "weight.codes",
        "weight.scale",
    }


def test_import_keeps_enums_named_tuples_and_attributes(cli, tmp_path):
    value = [samples.Level.LOW, samples.Span(samples.marked(torch.ones(1), note=1))]
    torch.save(value, tmp_path / "a.pt")
    assert cli("import", "--trust-pickle", tmp_path / "a.pt", tmp_path / "a").status == 0
    back = safeckpt.load(tmp_path / "a")
    assert back[0] is samples.Level.LOW and back[1].low.note == 1
