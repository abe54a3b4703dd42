"""``save_on_error`` under Trainer."""

import pytest

import safeckpt
from tests.integrations.transformers.support import BEST, exported, forked, jobs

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
    "by epoch": ({"eval_strategy": "epoch", "save_steps": 5}, [7, 14]),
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
    trainer = jobs.build(tmp_path, **options, checkpoint_options={"save_on_error": True})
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
        crash(build(tmp_path, checkpoint_options={"save_on_error": True}), step, training=False)
    assert jobs.finish(build(tmp_path)) == whole
    assert exported(tmp_path) == exported(tmp_path / "whole")


@forked
def test_the_evaluation_that_crashed_can_still_stop_the_run_early(tmp_path):
    from transformers import EarlyStoppingCallback

    def build(folder, **more):
        return jobs.build(folder, callbacks=[EarlyStoppingCallback(2, 9.0)], **BEST, **more)

    whole = jobs.finish(build(tmp_path / "whole"))
    assert whole["logs"][-1]["step"] == 6
    crash(build(tmp_path, checkpoint_options={"save_on_error": True}), 6, training=False)
    assert jobs.finish(build(tmp_path)) == whole
