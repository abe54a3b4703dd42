"""A manifest whose checksums are right may still say anything."""

import collections
import contextlib
import gc
import io
import itertools
import json
import subprocess
import sys
import warnings

import pytest
import torch

import safeckpt
from tests.format import samples, traps
from tests.format.mutate import places
from tests.format.support import (
    manifest_text,
    read_manifest,
    sealed_file,
    split_file,
    write_manifest,
)
from tests.format.test_codec import VALUES, saved
from tests.format.test_packing import pack_everything


def test_mutated_manifests_give_only_our_own_errors(tmp_path):
    command = [sys.executable, "-m", "tests.format.mutate", str(tmp_path / "root"), "350"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert "foreign" not in outcomes, result.stderr
    assert outcomes["CorruptCheckpointError"] > 250
    assert outcomes["read"] > 250  # so the checksums were right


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


class Forger:
    """Puts any tree into the file of a value, with the checksums made right."""

    def __init__(self, value):
        self.header, self.data = split_file(saved(value))
        self.manifest = json.loads(self.header["__metadata__"]["safeckpt.manifest"])
        self.object = self.manifest["body"]["objects"]["value"]

    def file(self):
        text = manifest_text(self.manifest["summary"], self.manifest["body"]).decode()
        self.header["__metadata__"]["safeckpt.manifest"] = text
        return io.BytesIO(sealed_file(self.header, self.data))


def instance(name, kind, **parts):
    return {"instance": {"class": name, "kind": kind, "parts": [*map(list, parts.items())]}}


def test_no_kind_of_instance_builds_a_class_that_is_not_registered_or_not_harmless(monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.format.lazy", traps.Lazy("lazy"))
    forger, modules = Forger(torch.ones(1)), set(sys.modules)
    safeckpt.load(forger.file())
    data = {"tensor": "tensor"}
    parts = {
        "enum": {"value": 6},
        "namedtuple": {"x": 1},
        "dataclass": {"x": 1},
        "attributes": {"x": 1},
        "reduced": {"call": {"tuple": ["true"]}, "state": 1},
        "encoded": {"value": 1},
        "tensor": {"data": data, "~shape": {"tuple": [1]}},
    }
    traps.CALLS.clear()
    for name, kind in itertools.product([*traps.NAMES, f"{traps.__name__}.Nosy"], parts):
        forger.object["state"] = {"set": [instance(name, kind, **parts[kind])]}
        with pytest.raises(safeckpt.UnsupportedTypeError):
            safeckpt.load(forger.file())
    gc.collect()
    assert traps.CALLS == []
    assert set(sys.modules) == modules


@pytest.mark.slow
def test_an_instance_in_any_place_of_any_tag_has_none_of_its_code_run(monkeypatch):
    with monkeypatch.context() as patch:
        pack_everything(patch)
        trees = [Forger(samples.rows(4)), Forger({1: 2}), Forger({1})]
    quantized = torch.quantize_per_tensor(torch.ones(1), 0.1, 0, torch.qint8)
    trees += map(Forger, [*VALUES[1:], *samples.instances(), quantized])
    record = instance("tests.format.traps.Record", "dataclass", x=1)
    pair = instance("tests.format.traps.Pair", "namedtuple", x=1)
    traps.CALLS.clear()
    built = 0
    for forger in trees:
        for parent, key in list(places([forger.object["state"]]))[1:400]:
            if type(parent) is list and parent[0] == "~context":
                continue  # a registered class gets it, and may use it in any way
            original = parent[key]
            for parent[key] in (record, pair):
                with contextlib.suppress(safeckpt.CheckpointError), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    safeckpt.load(forger.file())
                    built += 1
                assert traps.CALLS == [], str(forger.object["state"])[:2000]
            parent[key] = original
    assert built > 100


@pytest.mark.parametrize("holder", [torch.ones(1), collections.OrderedDict(a=1)], ids=type)
def test_an_attribute_cannot_stand_in_for_a_method(holder):
    holder.note = 1
    forger = Forger(holder)
    record = instance("tests.format.traps.Record", "dataclass", x=1)
    (content,) = forger.object["state"].values()
    content["attributes"] = [["detach", record], ["items", record]]
    with contextlib.suppress(safeckpt.CorruptCheckpointError):
        back = safeckpt.load(forger.file())
        assert list(vars(back)) == ["items"] and isinstance(back, torch.Tensor)


def same_array_twice(packed):
    packed["items"] = {"tuples": [packed["items"]] * 2}


def rows_of_nothing(packed):
    block = packed["items"]["numbers"]
    block["ndarray"] |= {"dtype": "V0", "shape": [2**40, 1]}
    packed["pools"] = [[block]]


@pytest.mark.parametrize(
    "forge", [same_array_twice, rows_of_nothing, lambda packed: packed.update(length=2**40)]
)
def test_a_packed_list_cannot_be_longer_than_its_bytes(forge):
    forger = Forger([0.5] * 20_000)
    forge(forger.object["state"]["packed"])
    with pytest.raises(safeckpt.CorruptCheckpointError):
        safeckpt.load(forger.file())


def test_load_weights_runs_no_code_of_an_instance_in_any_place():
    model = torch.nn.BatchNorm1d(1)
    forger = Forger({"model": model.state_dict()})
    traps.CALLS.clear()
    for parent, key in [(forger.object, "state"), *places(forger.object["state"])]:
        original = parent[key]
        for name, kind in (("Record", "dataclass"), ("Pair", "namedtuple"), ("Table", "dataclass")):
            parent[key] = instance(f"tests.format.traps.{name}", kind, x=1)
            with contextlib.suppress(safeckpt.CheckpointError):
                safeckpt.load_weights(model, forger.file(), strict=False)
            assert traps.CALLS == [], forger.object["state"]
        parent[key] = original
