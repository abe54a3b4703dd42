"""``save_on_error`` under Trainer."""

import pytest

import safeckpt
from tests.integrations.transformers.support import BEST, exported, forked, jobs

RESCUE = {"checkpoint_options": {"save_on_error": True}}
PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.02},
}
#: The options, and the steps whose evaluation fails, one after another.
CASES = {
    "the best, and a plateau": ({**BEST, **PLATEAU, "logging_steps": 2}, [2, 2, 14, 16]),
    "at an epoch's last step, and the run's": ({"eval_steps": 7}, [7, 21]),
    "max_steps in mid-epoch": ({"eval_steps": 3, "max_steps": 9}, [3, 9]),
    "a stream": ({"data": "stream", "max_steps": 10, "eval_steps": 1}, [6, 7, 8]),
    "accumulation": ({"gradient_accumulation_steps": 2, "eval_steps": 1}, [1, 4, 5]),
    "by epoch": ({"eval_strategy": "epoch", "save_steps": 5}, [7, 14, 21]),
    "saves by epoch": ({"eval_steps": 7, "save_strategy": "epoch"}, [7]),
}


def crash(trainer, step, *, training):
    def hook(model, *_):
        if model.training == training and trainer.state.global_step == step:
            raise MemoryError

    trainer.model.register_forward_hook(hook)
    with pytest.raises(MemoryError):
        trainer.train()
    assert safeckpt.open_checkpoint(f"{trainer.args.output_dir}/safeckpt").step == step


@forked
def test_a_crash_in_a_step_loses_no_finished_one(tmp_path):
    options = {"save_steps": 100, "gradient_accumulation_steps": 2}
    whole = jobs.finish(jobs.build(tmp_path / "whole", **options))
    trainer = jobs.build(tmp_path, **options, **RESCUE)
    crash(trainer, 9, training=True)
    assert jobs.finish(jobs.build(tmp_path, **options)) == whole


@pytest.mark.parametrize("case", CASES)
@forked
def test_a_resume_repeats_the_evaluation_that_crashed(tmp_path, case):
    def build(folder, **more):
        return jobs.build(folder, callbacks=[jobs.Restless()], **options, **more)

    options, steps = {"eval_strategy": "steps"} | CASES[case][0], CASES[case][1]
    whole = jobs.finish(build(tmp_path / "whole"))
    for step in steps:
        crash(build(tmp_path, **RESCUE), step, training=False)
    assert jobs.finish(build(tmp_path)) == whole
    assert exported(tmp_path) == exported(tmp_path / "whole")


@forked
def test_the_evaluation_that_crashed_can_still_stop_the_run_early(tmp_path):
    from transformers import EarlyStoppingCallback

    def build(folder, **more):
        return jobs.build(folder, callbacks=[EarlyStoppingCallback(2, 9.0)], **BEST, **more)

    whole = jobs.finish(build(tmp_path / "whole"))
    assert whole["logs"][-1]["step"] == 6
    crash(build(tmp_path, **RESCUE), 6, training=False)
    assert jobs.finish(build(tmp_path)) == whole


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
@forked
def test_a_stop_that_a_callback_asked_for_outlasts_the_crash(tmp_path, strategy):
    from transformers import TrainerCallback

    class Enough(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 10

    options = {"callbacks": [Enough()], "eval_strategy": strategy, "eval_steps": 5}
    whole = jobs.finish(jobs.build(tmp_path / "whole", **options))
    crash(jobs.build(tmp_path, **options, **RESCUE), 10, training=False)
    assert jobs.finish(jobs.build(tmp_path, **options)) == whole
    assert jobs.finish(jobs.build(tmp_path, **options))["logs"][-1]["step"] == 21


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
@forked
def test_a_run_whose_last_evaluation_crashed_can_be_lengthened(tmp_path, strategy):
    options = {"eval_strategy": strategy, "eval_steps": 7, "lr_scheduler_type": "constant"}
    options |= {"save_strategy": "epoch", "logging_steps": 7}
    crash(jobs.build(tmp_path, num_train_epochs=1, **options, **RESCUE), 7, training=False)
    with pytest.warns(safeckpt.CheckpointWarning, match="steps in all") as caught:
        resumed = jobs.finish(jobs.build(tmp_path, **options))
    assert [each.category for each in caught].count(safeckpt.CheckpointWarning) == 1
    assert resumed == jobs.finish(jobs.build(tmp_path / "whole", **options))


@forked
def test_the_evaluation_that_crashed_can_be_turned_off(tmp_path):
    crash(jobs.build(tmp_path, eval_strategy="steps", eval_steps=5, **RESCUE), 5, training=False)
    assert jobs.finish(jobs.build(tmp_path)) == jobs.finish(jobs.build(tmp_path / "whole"))
