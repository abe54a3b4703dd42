"""PEFT and bitsandbytes: exact resumes in a new process, and checkpoints of an adapter's size."""

import importlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt.errors import MismatchError
from tests.state.jobs import Outcomes, bits

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scripts():
    return importlib.import_module("tests.state.adapter_scripts")


def size_of(checkpoint):
    return sum(file.stat().st_size for file in Path(checkpoint.path).iterdir())


def test_lora_resumes_exactly_on_quantized_and_left_out_bases(scripts, tmp_path):
    outcomes = Outcomes(scripts, tmp_path, saves=(2,))
    for name in scripts.SCRIPTS:
        outcomes.assert_exact(name)
    for name in ("nf4-left-out", "int8-left-out"):
        with pytest.warns(safeckpt.CheckpointWarning, match="left out"):
            stored = safeckpt.open_checkpoint(tmp_path / name).load("model")
        assert stored and all("lora_" in key for key in stored)


def test_distilgpt2_with_lora_takes_under_2_percent_and_refuses_another_base(
    scripts, manager, tmp_path
):
    def start(root, **options):
        model = scripts.distilgpt2()
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, manager(root, model=model, optimizer=optimizer, **options)

    model, optimizer, ckpt = start("run", save_frozen=False)
    sizes = []
    for _ in range(2):
        scripts.train(model, optimizer)
        ckpt.step()
        sizes.append(size_of(ckpt.save()))
    full = size_of(manager("full", model=model, optimizer=optimizer).save())
    shutil.rmtree(tmp_path / "full")
    assert max(sizes) < 0.02 * full

    other, _, ckpt = start("run", save_frozen=False)
    name = "base_model.model.transformer.h.3.mlp.c_fc.weight"
    other.get_parameter(name).data[5, 7] += 1e-6
    with pytest.raises(MismatchError, match=f"left out:\n  model.{name}: other values\nBuild"):
        ckpt.restore()


def test_another_4_bit_base_is_refused_and_the_adapter_goes_onto_it_on_request(scripts, manager):
    def adapter(model):
        return bits({k: v for k, v in model.state_dict().items() if "lora_" in k})

    first, other = (scripts.quantized(scripts.NESTED, seed) for seed in (0, 1))
    saved = manager(model=first, save_frozen=False).save()
    with pytest.raises(MismatchError, match=r"q_proj\.base_layer\.weight: other") as raised:
        manager(model=other).restore()
    skip = json.loads(re.search(r"skip=(\[.*?\])", str(raised.value))[1])
    assert manager(model=other).restore(skip=skip) == saved
    assert adapter(other) == adapter(first) and len(skip) < 12


def test_load_weights_gives_a_4_bit_model_its_scales(scripts, manager):
    first, other = (scripts.quantized(scripts.NESTED, seed).eval() for seed in (0, 1))
    assert safeckpt.load_weights(other, manager(model=first).save()) == ([], [])
    tokens = torch.arange(8)[None]
    assert torch.equal(other(tokens).logits, first(tokens).logits)
