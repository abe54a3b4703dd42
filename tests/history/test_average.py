"""``average``, and what ``export`` does with weights."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import safeckpt
from safeckpt.cli import weights
from tests.history.support import Run


def test_the_mean_is_that_of_float64_for_sources_of_every_kind(tmp_path):
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(9, 9), nn.BatchNorm1d(9), nn.Linear(9, 9)) for _ in range(4)]
    for count, model in enumerate(models):
        model[2].weight, model[1].num_batches_tracked = model[0].weight, torch.tensor(count)
    states = [model.state_dict() for model in models]
    before = states[3]["0.weight"].clone()
    safeckpt.save({"model": nn.DataParallel(models[1]).state_dict()}, tmp_path / "file")
    saved = safeckpt.CheckpointManager(tmp_path / "run", model=models[2]).save()
    mean = safeckpt.average(iter([states[0], tmp_path / "file", saved, states[3]]))
    assert mean.pop("1.num_batches_tracked") == 3 and mean["0.weight"] is mean["2.weight"]
    for key, value in mean.items():
        expected = torch.stack([state[key].double() for state in states]).mean(0)
        torch.testing.assert_close(value, expected.float(), rtol=0, atol=1e-7)
    assert torch.equal(states[3]["0.weight"], before)


def test_narrow_floats_are_summed_wider_and_what_is_equal_keeps_its_bits():
    fixed = torch.tensor([0.1, -0.0, -torch.inf, torch.finfo(torch.float32).min])
    states = [
        {"w": torch.tensor([256.0 + 2 * (k > 0)]).bfloat16(), "fixed": fixed} for k in range(99)
    ]
    mean = safeckpt.average(states[::-1])
    assert (mean["w"].dtype, mean["w"].item()) == (torch.bfloat16, 258)
    assert torch.equal(mean["fixed"].view(torch.int32), fixed.view(torch.int32))


@pytest.mark.parametrize(
    ("sources", "error", "text"),
    [
        ("root", TypeError, "Pass a list"),
        ([], ValueError, "empty"),
        (
            [{"a": torch.ones(1)}, {"b": torch.ones(1)}],
            safeckpt.MismatchError,
            "a: only in the first",
        ),
        ([{"a": torch.ones(1)}, {"a": torch.ones(2)}], safeckpt.MismatchError, "a: shape"),
        ([{"a": torch.ones(1).long()}, {"a": torch.ones(1)}], safeckpt.MismatchError, "float32"),
        (
            [{"a": torch.full((2,), k).to(torch.float8_e4m3fn)} for k in (1, 2)],
            safeckpt.UnsupportedTypeError,
            "quantized",
        ),
        (
            [{"a": torch.full((2, 2), k, dtype=torch.int8)} for k in (1, 2)],
            safeckpt.CheckpointWarning,
            "integers differ",
        ),
    ],
)
def test_what_has_no_mean_is_named(sources, error, text):
    with pytest.raises(error, match=text):
        safeckpt.average(sources)


def test_frozen_tensors_that_are_left_out_are_named(tmp_path):
    run = Run(tmp_path, save_frozen=False)
    with pytest.warns(safeckpt.CheckpointWarning, match="lacks these frozen tensors:\n  frozen"):
        assert list(safeckpt.average([run.save(1), run.save(2)])) == ["weight", "bias"]


def test_export_averages_the_steps_that_led_to_the_latest(tmp_path, cli):
    run = Run(root := tmp_path / "run", keep_full=3)
    run.save(10), run.save(20), run.save(20), run.save(30), run.save(40)
    run.restore(20)
    run.save(35)
    run = Run(root, keep_full=3)
    run.save(run.restore() + 10)
    for source, count, mean in ((root, 3, 100 / 3), (root, 4, 27.5), (f"{root}@40", 2, 35)):
        assert cli("export", source, tmp_path / "mean.pt", "--average", count).status == 0
        assert torch.load(tmp_path / "mean.pt")["bias"][0] == pytest.approx(mean)
    assert "and 4 led to" in cli("export", root, tmp_path / "mean.pt", "--average", 5).err


def test_a_cast_leaves_integers_and_warns_of_an_overflow(tmp_path, cli):
    state = {
        "big": torch.tensor([1e9]),
        "mask": torch.tensor([-torch.inf]),
        "n": torch.tensor(70_000),
    }
    safeckpt.save(state, tmp_path / "in")
    result = cli(
        "export", tmp_path / "in", tmp_path / "out.safetensors", "--dtype", "torch.float16"
    )
    assert result.err.split()[-2:] == ["in:", "big"]
    dtypes = {
        k: v.dtype for k, v in safetensors.torch.load_file(tmp_path / "out.safetensors").items()
    }
    assert dtypes == {"big": torch.float16, "mask": torch.float16, "n": torch.int64}


@pytest.mark.slow
def test_a_sharded_bf16_export_of_distilgpt2_loads_in_from_pretrained(tmp_path, cli, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(weights, "SHARD_BYTES", 50 << 20)
    model, out = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), tmp_path / "out"
    safeckpt.CheckpointManager(tmp_path / "run", model=model).save()
    model.config.save_pretrained(out)
    assert cli("export", tmp_path / "run", out, "--dtype", "bf16").status == 0
    assert len(list(out.glob("model-0000?-of-00003.safetensors"))) == 3
    loaded, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    for key, value in model.state_dict().items():
        assert torch.equal(loaded.state_dict()[key].bfloat16(), value.bfloat16())
    assert "already holds a model" in cli("export", tmp_path / "run", out).err


MEASURE = """
import json, re, sys, torch, safeckpt, safeckpt.cli, safeckpt.cli.plain, safeckpt.files

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

safeckpt.average([{"w": torch.ones(9)} for _ in range(2)])
start, root = peak(), sys.argv[1]
for flags in ([], ["--dtype", "bf16"], ["--average", "10"]):
    assert not safeckpt.cli.main(["export", root, root + ".safetensors", *flags])
safeckpt.average(safeckpt.checkpoints(root))
print(json.dumps(peak() - start))
"""


def test_averaging_and_exporting_need_one_model_and_one_tensor(tmp_path):
    model = nn.ParameterList([torch.rand(8 << 20) for _ in range(4)])  # 32 MiB each
    manager = safeckpt.CheckpointManager(tmp_path / "run", model=model)
    for step in range(10):
        manager.save(step)
    output = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / "run"])
    assert json.loads(output.splitlines()[-1]) <= 128 + 32 + 24


def test_nested_tensors_are_averaged_and_cast(tmp_path, cli):
    states = [
        {"G": {"w": torch.ones(2) * k}, "shadow": [torch.ones(1) * k], "n": k} for k in (1, 3)
    ]
    mean = safeckpt.average(states)
    assert (mean["G"]["w"].tolist(), mean["shadow"][0].item(), mean["n"]) == ([2, 2], 2, 3)
    safeckpt.save(states[0], tmp_path / "in")
    cli("export", tmp_path / "in", tmp_path / "out.pt", "--dtype", "bf16")
    cast = torch.load(tmp_path / "out.pt")
    assert cast["G"]["w"].dtype == cast["shadow"][0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "take",
    [
        nn.Module.state_dict,
        lambda model: dict(model.named_parameters()),
        lambda model: {k: v.cpu().float() for k, v in model.state_dict().items()},
    ],
)
def test_the_state_dicts_of_one_live_model_are_refused(take):
    model = nn.BatchNorm1d(2)
    with pytest.raises(ValueError, match="deepcopy"):
        safeckpt.average([take(model), take(model)])


def test_nested_parameters_and_mixed_dtypes_have_a_mean():
    values = torch.tensor([1e5]), torch.tensor([6e4]).half()
    assert safeckpt.average([{"G": {"w": nn.Parameter(v)}} for v in values])["G"]["w"] == 8e4


def test_a_container_of_models_is_refused_with_their_names(tmp_path, cli):
    nets = {"g": nn.Linear(2, 2), "d": nn.Linear(2, 2)}
    saved = safeckpt.CheckpointManager(tmp_path / "run", objects={"nets": nets}).save()
    with pytest.raises(safeckpt.MismatchError, match=r"nets\.g, nets\.d"):
        safeckpt.average([saved], name="nets")
    assert cli("export", saved.path, tmp_path / "a.pt", "--name=nets", "--dtype=bf16").status == 2


def test_an_export_says_that_it_lacks_what_only_the_optimizer_holds(tmp_path, cli):
    model, scale = nn.Linear(2, 2), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([*model.parameters(), scale])
    saved = safeckpt.CheckpointManager(tmp_path / "run", model=model, optimizer=optimizer).save()
    assert "the export lacks them" in cli("export", saved.path, tmp_path / "a.pt").err


def test_only_a_restore_of_weights_leaves_checkpoints_behind_also_from_a_backup(tmp_path, cli):
    run = Run(root := tmp_path / "run")
    backup = Path(run.save(1).path)
    backup = shutil.copytree(backup, tmp_path / "backups" / backup.name)
    run.save(2)
    run.manager.restore(1, skip=["model"])
    run.save(3)
    assert "steps 2, 3," in cli("export", root, tmp_path / "a.pt", "--average", 2).out
    run.restore(backup)
    run.save(4)
    assert "steps 1, 4," in cli("export", root, tmp_path / "a.pt", "--average", 2).out


def test_dicts_that_share_all_but_a_scalar_have_a_mean():
    base = torch.ones(2)
    assert safeckpt.average({"base": base, "t": torch.tensor(t)} for t in (1.0, 4.0))["t"] == 2.5
