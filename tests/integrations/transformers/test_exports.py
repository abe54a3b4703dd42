"""The checkpoint-N folders, and what else the trainer's users rely on."""

import json
import shutil

import pytest

import safeckpt
from tests.integrations.transformers.support import BEST, exported, forked, jobs


def scores(*values):
    """Options under which the evaluations at steps 2, 4 and so on have these results."""
    import transformers

    class Scored(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_loss"] = values[state.global_step // 2 - 1]

    return {**BEST, "max_steps": 2 * len(values), "callbacks": [Scored()]}


def steps(root):
    return sorted({each.step for each in safeckpt.checkpoints(root)})


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "save_steps": 5},
        {"save_strategy": "epoch", "save_total_limit": 2, "num_train_epochs": 2.5},
        {"save_strategy": "no", "num_train_epochs": 1},
        {"scores": (3, 1, 2, 4, 5), "save_total_limit": 2},
        {"scores": (3, 1, 2, 4), "save_total_limit": 1},
        {"scores": (3, 2, 4, 1, 5), "save_strategy": "best"},
    ],
    ids=str,
)
@forked
def test_without_randomness_it_trains_logs_and_keeps_as_the_stock_trainer(tmp_path, options):
    import transformers

    options |= scores(*options.pop("scores")) if "scores" in options else {}
    ends = []
    for name, kind in ("stock", transformers.Trainer), ("ours", jobs.Trainer):
        model = jobs.gpt(dropout=0)
        trainer = jobs.build(tmp_path / name, kind=kind, model=model, data="plain", **options)
        end = jobs.finish(trainer) | {"random": None, "kept": exported(tmp_path / name)}
        ends.append([end, str(trainer.state.best_model_checkpoint).rpartition("/")[2]])
    assert ends[0] == ends[1]
    in_root = set(steps(tmp_path / "ours/safeckpt"))
    assert set(end["kept"]) <= in_root and len(in_root) <= len(end["kept"]) + 1
    assert bool(steps(tmp_path / "ours/safeckpt")) == bool(end["kept"])


@forked
def test_an_export_loads_with_from_pretrained_and_has_no_pickle(tmp_path):
    trainer = jobs.build(tmp_path, max_steps=2)
    weights = jobs.finish(trainer)["weights"]
    export = tmp_path / "checkpoint-2"
    assert jobs.bits(dict(jobs.GPT2LMHeadModel.from_pretrained(export).state_dict())) == weights
    assert {each.suffix for each in export.iterdir()} == {".json", ".safetensors"}
    assert json.loads((export / "trainer_state.json").read_text())["global_step"] == 2


@forked
def test_patience_and_the_best_outlast_preemptions(tmp_path):
    from transformers import EarlyStoppingCallback

    def build(folder):
        options = scores(3, 1, 2, 2, 2, 0, 0)
        options["callbacks"].append(EarlyStoppingCallback(3))
        return jobs.build(folder, save_total_limit=2, **options)

    whole = jobs.finish(build(tmp_path / "whole"))
    assert (whole["logs"][-1]["step"], whole["best"]) == (10, (4, 1))
    for step in (6, 9):
        jobs.preempt(build(tmp_path), step)
    assert jobs.finish(build(tmp_path)) == whole
    with pytest.warns(safeckpt.CheckpointWarning, match="has finished"):
        assert jobs.finish(build(tmp_path))["weights"] == whole["weights"]


@forked
def test_a_mirror_brings_back_the_run_and_its_best_after_the_disk_is_lost(tmp_path):
    options = scores(3, 1, 2, 2, 2) | {"save_total_limit": 2}
    whole = jobs.finish(jobs.build(tmp_path / "whole", **options))
    options["checkpoint_options"] = {"mirror": tmp_path / "mirror", "background": True}
    jobs.preempt(jobs.build(tmp_path / "lost", **options), 7)
    shutil.rmtree(tmp_path / "lost")
    trainer = jobs.build(tmp_path / "new", **options)
    assert jobs.finish(trainer) == whole
    best = jobs.GPT2LMHeadModel.from_pretrained(trainer.state.best_model_checkpoint)
    assert jobs.bits(dict(best.state_dict())) == whole["weights"]
    state = json.loads((tmp_path / "new/checkpoint-4/trainer_state.json").read_text())
    assert (state["global_step"], state["log_history"][-1]["step"]) == (4, 4)
    assert exported(tmp_path / "new") == exported(tmp_path / "whole")


@forked
def test_a_best_folder_that_is_lost_and_not_written_again_is_warned_of(tmp_path):
    options = scores(1, 2) | {"load_best_model_at_end": False, "metric_for_best_model": "loss"}
    jobs.preempt(jobs.build(tmp_path, **options), 3)
    shutil.rmtree(tmp_path / "checkpoint-2")
    with pytest.warns(safeckpt.CheckpointWarning, match="checkpoint-2, is gone.* has step 2"):
        jobs.build(tmp_path, **options).train()


@forked
def test_save_every_saves_to_the_root_alone(tmp_path):
    options = {"save_every": 2, "keep_last": 3}
    jobs.build(tmp_path, max_steps=7, save_steps=4, checkpoint_options=options).train()
    assert (steps(tmp_path / "safeckpt"), exported(tmp_path)) == ([4, 6, 7], [4, 7])


@pytest.mark.parametrize("change", ["none", "resized", "pissa", "new head"])
@forked
def test_peft_stores_only_what_a_script_cannot_rebuild(tmp_path, change):
    import peft
    import torch
    from transformers import GPT2ForTokenClassification

    jobs.gpt().save_pretrained(tmp_path / "base")

    def base(seed):
        torch.manual_seed(seed)
        kind = GPT2ForTokenClassification if change == "new head" else jobs.GPT2LMHeadModel
        labels = {"num_labels": jobs.WORDS} if change == "new head" else {}
        model = kind.from_pretrained(tmp_path / "base", **labels)
        if change == "resized":
            model.resize_token_embeddings(jobs.WORDS + 2)
        return model

    def build(name, seed):
        start = {"init_lora_weights": "pissa_niter_1"} if change == "pissa" else {}
        return jobs.build(tmp_path / name, model=jobs.lora(base(seed), **start), max_steps=4)

    whole = jobs.finish(build("whole", 0))
    jobs.preempt(build("run", 0), 1)
    trainer = build("run", 1)
    assert jobs.finish(trainer) == whole
    with pytest.warns(safeckpt.CheckpointWarning, match="left out|leaves out"):
        stored = safeckpt.open_checkpoint(tmp_path / "run/safeckpt").load("model")
    frozen = {key.split(".")[-2] for key in stored if "lora_" not in key}
    kept = {"resized": {"wte", "lm_head"}, "pissa": {"base_layer"}, "new head": {"classifier"}}
    assert frozen == kept.get(change, set())
    if change in ("none", "resized"):
        loaded = peft.PeftModel.from_pretrained(base(2), tmp_path / "run/checkpoint-4")
        assert jobs.bits(dict(loaded.state_dict())) == whole["weights"]


@forked
def test_another_base_under_the_adapter_is_refused(tmp_path):
    def build(seed):
        jobs.gpt(seed).save_pretrained(tmp_path / f"base{seed}")
        model = jobs.lora(jobs.GPT2LMHeadModel.from_pretrained(tmp_path / f"base{seed}"))
        return jobs.build(tmp_path, model=model)

    jobs.preempt(build(0), 1)
    with pytest.raises(safeckpt.MismatchError, match="frozen tensors"):
        build(1).train()


@forked
def test_a_push_uploads_the_model_and_never_the_root(tmp_path):
    from concurrent.futures import Future
    from pathlib import Path
    from types import SimpleNamespace
    from unittest import mock

    from huggingface_hub import HfApi
    from huggingface_hub.utils import filter_repo_objects

    commits = []

    def upload(self, *, folder_path, ignore_patterns, **_):
        files = [each for each in Path(folder_path).rglob("*") if each.is_file()]
        names = [str(each.relative_to(folder_path)) for each in files]
        commits.append(set(filter_repo_objects(names, ignore_patterns=ignore_patterns)))
        (done := Future()).set_result(None)
        return done

    hub = {"upload_folder": upload}
    hub["create_repo"] = lambda *_, **__: SimpleNamespace(repo_id="me/tiny")
    with (
        mock.patch.multiple(HfApi, **hub),
        mock.patch("socket.socket.connect", side_effect=AssertionError("the Hub is a mock")),
        mock.patch("socket.getaddrinfo", side_effect=AssertionError("the Hub is a mock")),
    ):
        trainer = jobs.build(tmp_path, max_steps=4, push_to_hub=True)
        trainer.train()
        trainer.push_to_hub()
    assert len(commits) == 3
    for files in commits:
        assert "model.safetensors" in files and not any("/" in each for each in files)
