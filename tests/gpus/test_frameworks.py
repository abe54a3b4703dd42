"""Trainer, Accelerate and Lightning on GPUs, with real kills."""

import pytest
import torch
from safetensors.torch import load_file

import safeckpt
from tests.gpus.support import needs_gpus
from tests.integrations.support import KILLED, PREEMPTED, runner
from tests.integrations.transformers.support import BEST, JOBS

FSDP2 = {"ranks": 2, "fsdp": True, "fsdp_config": {"version": 2}}
TRAINERS = {
    "float16": {"ranks": 1, "fp16": True, "checkpoint_options": {"background": "overlap"}},
    "FSDP2": {**FSDP2, "gradient_accumulation_steps": 2, "num_train_epochs": 5},
    "LoRA under FSDP2": {**FSDP2, "adapted": True},
}


@pytest.mark.parametrize("case", TRAINERS)
def test_trainer_resumes_exactly(launcher, tmp_path, case):
    train = runner(launcher, JOBS, "train")
    options = {"use_cpu": False, "ddp_backend": "gloo", **BEST, **TRAINERS[case]}
    needs_gpus(options["ranks"])
    whole = [each["outcome"] for each in train(tmp_path / "whole", **options)]
    train(tmp_path, status=PREEMPTED, fault=(3,), **options)
    train(tmp_path, status=KILLED, fault=(7, "SIGKILL"), **options)
    assert [each["outcome"] for each in train(tmp_path, **options)] == whole
    assert "cuda" in str(whole[0]["weights"])
    if case == "FSDP2":  # the ranks have shards, and the export is whole
        assert whole[0]["weights"] != whole[1]["weights"]
        saved = safeckpt.load(f"{tmp_path}/safeckpt@6", map_location="cpu")["model"]
        exported = load_file(tmp_path / "checkpoint-6/model.safetensors")
        assert saved.keys() - exported.keys() <= {"lm_head.weight"}
        assert all(torch.equal(value, saved[key]) for key, value in exported.items())


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning_resumes_exactly(launcher, tmp_path, ranks):
    needs_gpus(ranks)
    fit = runner(launcher, "tests.integrations.lightning.jobs", "fit")
    options = {"accelerator": "cuda", "ranks": ranks, "precision": "16-mixed"}
    options |= {"accumulate_grad_batches": 2, "val": "augmented", "val_check_interval": 2}
    whole = [each.outcome for each in fit(tmp_path / "whole", **options)]
    fit(tmp_path, status=PREEMPTED, fault=(4, "SIGTERM"), **options)
    crash = {"fault": (9, "on_validation_batch_end"), "options": {"save_on_error": True}}
    fit(tmp_path, status=3, **crash, **options)
    assert [each.outcome for each in fit(tmp_path, **options)] == whole


def test_accelerate_resumes_exactly(launcher, tmp_path):
    train = runner(launcher, "tests.integrations.accelerate.training", "train")
    options = {"precision": "fp16", "accumulation": 3, "cpu": False}
    for seed, step in enumerate([2, 7, 11]):
        train(tmp_path / "run", seed=seed, fault=(step,), status=KILLED, **options)
    resumed = train(tmp_path / "run", seed=9, **options)
    assert "cuda" in str(resumed.outcome)
    assert resumed.outcome == train(tmp_path / "whole", **options).outcome
