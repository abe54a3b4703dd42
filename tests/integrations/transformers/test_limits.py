"""Refusals, and the private members that the integration rests on."""

import ast
import re
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import safeckpt
from tests.integrations.transformers.support import forked, jobs

ROOT = Path(safeckpt.__file__).parent.parent


@forked
def test_every_private_member_is_as_expected(tmp_path):
    import inspect

    import transformers
    import trl

    from safeckpt.integrations.transformers import private

    assert private.changed_in(transformers.Trainer) == []
    overridden = {k for k, v in vars(private.Overrides).items() if inspect.isfunction(v)}
    assert overridden <= private.METHODS.keys()
    trainer = jobs.build(tmp_path, kind=transformers.Trainer, max_steps=1)
    trainer.train()
    assert set(private.COUNTERS) <= vars(trainer).keys()
    loaded = jobs.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-1")
    assert all(map(private.Internals.was_loaded, loaded.parameters()))
    assert not any(map(private.Internals.was_loaded, trainer.model.parameters()))
    for name in private.TRL_TOKENS, private.TRL_METRICS:
        assert f"self.{name} =" in inspect.getsource(trl.SFTTrainer)
    grpo = Path(trl.__file__).parent / "trainer/grpo_trainer.py"
    assert f"self.{private.TRL_BATCHES} =" in grpo.read_text()


def test_only_one_file_touches_the_trainers_private_members():
    for path in (ROOT / "safeckpt/integrations/transformers").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match("_(?!_|asdict)", node.attr):
                assert path.name == "private.py" or ast.unparse(node.value) == "self", path


@forked
def test_the_extra_has_the_versions_that_are_known(tmp_path):
    import transformers

    from safeckpt.integrations.transformers import limits, trainer

    assert f'"transformers{limits.VERSIONS}"' in (ROOT / "pyproject.toml").read_text()
    assert f"transformers{limits.VERSIONS}" in (ROOT / "docs/transformers.md").read_text()
    assert metadata.version("transformers") == transformers.__version__
    # transformers replaces its own module during some imports, so there are several.
    with mock.patch.object(trainer.transformers, "__version__", "5.99.0"):
        with pytest.warns(safeckpt.CheckpointWarning, match=r"transformers 5\.99\.0"):
            jobs.build(tmp_path)
        with (
            mock.patch.object(transformers.Trainer, "_run_epoch", lambda self, more: None),
            pytest.raises(ImportError, match=r"5\.99\.0, which lacks or has changed _run_epoch"),
        ):
            jobs.build(tmp_path)


@pytest.mark.parametrize("name", ["DeepSpeed", "FSDP1"])
@forked
def test_what_cannot_be_stored_is_refused_by_name(tmp_path, name):
    import transformers

    class Elsewhere(transformers.Trainer):
        """Neither starts without a GPU, so this leaves what the trainer would."""

        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.is_deepspeed_enabled = name == "DeepSpeed"
            if name == "FSDP1":
                self.accelerator.state.fsdp_plugin = SimpleNamespace(fsdp_version=1)

    class Refused(jobs.SafeCheckpointMixin, Elsewhere):
        pass

    with pytest.raises(safeckpt.UnsupportedTypeError, match=name):
        jobs.build(tmp_path, kind=Refused)


@forked
def test_what_may_not_resume_exactly_is_warned_of(tmp_path):
    class Generating(jobs.Trainer):
        _buffered_inputs = None

    class Opaque(jobs.TrainerCallback, jobs.ExportableState):
        steps = 0

        def on_step_end(self, *args, **kwargs):
            self.steps += 1

        def state(self):
            return {"args": {}, "attributes": {"count": self.steps}}

    with pytest.warns(safeckpt.CheckpointWarning, match="Generating keeps generated batches"):
        jobs.build(tmp_path, kind=Generating)
    jobs.preempt(jobs.build(tmp_path, max_steps=2, callbacks=[Opaque()]), 1)
    with pytest.warns(safeckpt.CheckpointWarning, match="Opaque has not got its state back"):
        jobs.build(tmp_path, max_steps=2, callbacks=[Opaque()]).train()


@forked
def test_mistakes_are_named_before_anything_is_lost(tmp_path):
    import transformers

    for options, error in [
        ("s3://bucket", "Pass a dict"),
        ({"keep": 1}, "has 'keep', and takes only root, .*keep_last"),
        ({"model": None}, "registers its own model"),
        ({"objects": {"trainer": {}}}, "Rename that object"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            jobs.build(tmp_path, checkpoint_options=options)
    with pytest.raises(TypeError, match="Put SafeCheckpointMixin first"):
        type("Backwards", (transformers.Trainer, jobs.SafeCheckpointMixin), {})

    class Quiet(jobs.Trainer):
        def _maybe_log_save_evaluate(self, *args, **kwargs):
            pass

    class OwnLoop(jobs.Trainer):
        def _inner_training_loop(self, *args, **kwargs):
            return transformers.Trainer._inner_training_loop(self, *args, **kwargs)

    for kind, what in (Quiet, "the method that logs and saves"), (OwnLoop, "the training loop"):
        with pytest.raises(TypeError, match=f"{kind.__name__} replaces {what}"):
            jobs.build(tmp_path, kind=kind).train()


@forked
def test_evaluation_under_persistent_workers_resumes_exactly(tmp_path):
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 6}
    whole = jobs.finish(jobs.build(tmp_path / "whole", **options))
    jobs.preempt(jobs.build(tmp_path, **options), 3)
    assert jobs.finish(jobs.build(tmp_path, **options)) == whole


@forked
def test_a_collator_with_a_seed_is_warned_of(tmp_path):
    import transformers

    from safeckpt.integrations.transformers import limits

    trainer = jobs.build(tmp_path)
    trainer.data_collator = transformers.DataCollatorForLanguageModeling(None, mlm=False, seed=1)
    with pytest.warns(safeckpt.CheckpointWarning, match="Leave its seed out"):
        limits.check_setup(trainer)
