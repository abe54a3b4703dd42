"""``diff``."""

import math
import random
import warnings
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import safeckpt
from safeckpt.cli import compare
from safeckpt.format import memory
from tests.cli.runs import at, damage_weights, save_objects, train


@pytest.fixture
def diff(cli, tmp_path):
    """Compares two values, each saved in a file."""

    def diff(a, b):
        safeckpt.save(a, tmp_path / "a")
        safeckpt.save(b, tmp_path / "b")
        result = cli("diff", tmp_path / "a", tmp_path / "b", "--json")
        assert result.status == cli("diff", tmp_path / "a", tmp_path / "b").status
        assert result.status == (0 if result.json["same"] else 1)
        return result.json

    return diff


def names(found):
    return [one["name"] for one in found]


def test_it_tells_what_moved_from_what_did_not(cli, root):
    result = cli("diff", f"{root}@2", f"{root}@6", "--json")
    found = result.json
    assert result.status == 1
    assert {"model/0.weight", "model/0.bias"} <= set(found["unchanged"])
    assert {"name": "global_step", "a": 2, "b": 6} in found["values"]
    assert "optimizer/param_groups/0/lr" in names(found["values"])
    a, b = (safeckpt.load(at(root, step))["model"]["2.weight"].double() for step in (2, 6))
    (moved,) = [one for one in found["tensors"] if one["name"] == "model/2.weight"]
    assert moved["max_abs"] == float((a - b).abs().max())
    assert moved["relative"] == pytest.approx(float((a - b).norm() / a.norm()))
    text = cli("diff", f"{root}@2", f"{root}@6", "--name", "model").out
    assert "Tensors that did not move:\n  0.weight\n  0.bias\n\nDifferent: 7 of 9 tensors" in text


def test_a_resumed_run_is_the_same_as_one_that_never_stopped(cli, tmp_path):
    for name, stops in (("whole", [8]), ("resumed", [4, 8])):
        for steps in stops:
            np.random.seed(0)
            random.seed(0)
            train(tmp_path / name, steps)
    status, out, _ = cli("diff", tmp_path / "whole", tmp_path / "resumed")
    assert status == 0, out


def test_pending_gradients_and_flags_count(cli, tmp_path):
    model = nn.Linear(2, 2)
    with safeckpt.CheckpointManager(tmp_path, model=model) as ckpt:
        before = ckpt.save(1).path
        model.eval()(torch.ones(2)).sum().backward()
        after = ckpt.save(1).path
    found = cli("diff", before, after, "--json").json
    assert names(found["values"]) == ["model/~/eval"]
    assert found["only_in_b"] == ["model/~/gradients/weight", "model/~/gradients/bias"]


def test_a_damaged_copy_is_not_the_same(cli, root):
    damage_weights(at(root, 8))
    status, _, err = cli("diff", root, root)
    assert status == 1 and "'model/2.bias' does not match its checksum" in err


def test_nans_equal_each_other_and_do_not_hide_other_differences(diff):
    a = {"w": torch.tensor([math.nan, math.inf, 1.0, 2.0]), "loss": math.nan}
    assert diff(a, {**a, "w": a["w"] * torch.tensor([-math.nan, 1, 1, 1])})["same"]
    (found,) = diff(a, {**a, "w": torch.tensor([math.nan, math.inf, math.nan, 2.5])})["tensors"]
    assert (found["differing"], found["max_abs"], found["nonfinite"]) == (2, 0.5, [2, 3])


def test_another_dtype_or_shape_is_a_difference(diff):
    ones = torch.ones(2, 3)
    a = {"cast": ones, "rounded": ones / 3, "turned": ones, "empty": ones[:0]}
    b = {"cast": ones.half(), "rounded": (ones / 3).bfloat16(), "turned": ones.T}
    cast, rounded, turned, empty = diff(a, {**b, "empty": ones[:0].int()})["tensors"]
    assert (cast["dtype"], cast["differing"]) == (["float32", "float16"], 0)
    assert rounded["max_abs"] == pytest.approx(0.00065, rel=0.01)
    assert (turned["shape"], empty["dtype"]) == ([[2, 3], [3, 2]], ["float32", "int32"])


def kinds(last):
    x = torch.tensor([[1.0, 0.0], [2.0, last]])
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.uint16, torch.int8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            **{str(dtype): x.to(dtype) for dtype in dtypes},
            "bool": x > 3,
            "scalar": x[1, 1],
            "transposed": x.T,
            "large": x.long() + 2**60,
            "sparse": x.to_sparse(),
            "csr": x.to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
            "nested": torch.nested.nested_tensor([x[0, :1], x[1]], layout=torch.jagged),
            "array": x.numpy().astype(np.uint32),
            "zeros": torch.tensor([0.0, 0.0 if last == 3 else -0.0]),
        }


def test_one_element_is_found_in_every_kind_of_tensor(diff):
    assert diff(kinds(3), kinds(3))["unchanged"] == list(kinds(3))
    found = diff(kinds(3), kinds(4))["tensors"]
    assert {one["name"]: one["differing"] for one in found} == dict.fromkeys(kinds(3), 1)


def test_values_differ_by_content_and_by_type(diff):
    a = {"w": torch.ones(1), "n": 1, "text": np.array(["a"]), "blob": bytes(5000), "t": None}
    b = {"n": 1.0, "text": np.array(["b"]), "blob": bytes(4999) + b"x", "t": torch.ones(2)}
    assert diff(a, a)["same"]
    found = diff({**a, "old": 1}, {**a, **b, "new": {"x": 1}})
    assert names(found["values"]) == list(b)
    assert (found["only_in_a"], found["only_in_b"]) == (["old"], ["new/x"])


def test_long_values_are_shown_where_they_part(cli, tmp_path):
    for name, last in (("a", 111), ("b", 222)):
        safeckpt.save({"order": [*range(100), last]}, tmp_path / name)
    assert "99, 111] -> ..." in cli("diff", tmp_path / "a", tmp_path / "b").out


LAYOUTS = {
    "flat": lambda state: state,
    "parallel": lambda state: {f"module.{k}": v for k, v in state.items()},
    "compiled": lambda state: {k.replace("2.", "2._orig_mod."): v for k, v in state.items()},
    "nested": lambda state: {"epoch": 3, "model_state_dict": state, "optimizer": {"state": {}}},
    "lightning": lambda state: {"state_dict": {f"model.{k}": v for k, v in state.items()}},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_checkpoint_is_compared_with_the_weights_in_a_foreign_file(cli, root, tmp_path, layout):
    state = safeckpt.load(root)["model"]
    safetensors.torch.save_file(dict(state), tmp_path / "same.safetensors")
    torch.save(layout(state), tmp_path / "same.pt")
    state["2.bias"] += 1
    torch.save(layout(state), tmp_path / "moved.pt", _use_new_zipfile_serialization=False)
    for ours in (root, tmp_path / "same.safetensors"):
        assert cli("diff", ours, tmp_path / "same.pt")[::2] == (0, "")
        found = cli("diff", tmp_path / "moved.pt", ours, "--json").json
        assert (names(found["tensors"]), len(found["unchanged"])) == (["2.bias"], 8)


def test_a_part_that_is_really_called_module_is_not_confused(diff):
    a = {"w": torch.ones(1), "module.w": torch.zeros(1)}
    assert diff(a, dict(reversed(a.items())))["unchanged"] == ["w", "module.w"]


def test_files_with_nothing_in_common_differ(diff):
    found = diff({"a": torch.ones(1)}, {"b": torch.ones(1)})
    assert (found["only_in_a"], found["only_in_b"]) == (["a"], ["b"])


def test_which_of_several_models_has_to_be_named(cli, tmp_path):
    nets = {"generator": nn.Linear(1, 2), "critic": nn.Linear(2, 1)}
    path = save_objects(tmp_path / "gan", **nets)
    torch.save(nn.ModuleDict(nets).state_dict(), tmp_path / "both.pt")
    torch.save(nets["critic"].state_dict(), tmp_path / "critic.pt")
    status, _, err = cli("diff", path, tmp_path / "critic.pt")
    assert status == 2 and "--name with one of these: generator, critic" in err
    for file in ("both.pt", "critic.pt"):
        assert cli("diff", path, tmp_path / file, "--name", "critic").status == 0


def test_only_a_batch_of_a_large_state_is_in_memory_at_once(cli, tmp_path, monkeypatch):
    for name in "ab":
        safeckpt.save({str(n): torch.randn(1000) for n in range(50)}, tmp_path / name)
    alive, most, real = [], [0], memory.allocate

    def allocate(*arguments):
        tensor = real(*arguments)
        alive.append(weakref.ref(tensor))
        most[0] = max(most[0], sum(each() is not None for each in alive))
        return tensor

    monkeypatch.setattr(memory, "allocate", allocate)
    monkeypatch.setattr(compare, "_BATCH_BYTES", 16_000)
    monkeypatch.setattr(compare, "_SLICE", 300)
    found = cli("diff", tmp_path / "a", tmp_path / "b", "--json").json
    assert [one["differing"] for one in found["tensors"]] == [1000] * 50
    assert len(alive) == 100 and most[0] <= 8
