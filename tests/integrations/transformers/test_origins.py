"""What a run starts from."""

import pytest

import safeckpt
from safeckpt import CheckpointWarning
from tests.integrations.transformers.support import exported, forked, jobs


def stock_run(folder, **options):
    import transformers

    model = jobs.gpt(dropout=0)
    return jobs.finish(jobs.build(folder, kind=transformers.Trainer, model=model, **options))


@pytest.mark.parametrize("step", [2, 4, 6])
@forked
def test_a_stock_run_is_taken_over_and_the_argument_can_stay(tmp_path, step):
    options = {"data": "plain", "gradient_accumulation_steps": 2, "logging_steps": 2}
    stock = stock_run(tmp_path / "stock", **options)
    source = tmp_path / f"stock/checkpoint-{step}"
    jobs.preempt(jobs.build(tmp_path, model=jobs.gpt(1, dropout=0), **options), step + 1, source)
    ours = jobs.finish(jobs.build(tmp_path, model=jobs.gpt(2, dropout=0), **options), source)
    assert (ours["weights"], ours["optimizer"]) == (stock["weights"], stock["optimizer"])
    assert ours["logs"][:-1] == stock["logs"][:-1]


@forked
def test_true_takes_over_in_place_with_the_best_and_the_patience(tmp_path):
    import shutil

    from transformers import EarlyStoppingCallback

    options = {"data": "plain", "eval_strategy": "steps", "eval_steps": 2, "max_steps": 12}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    stock = stock_run(tmp_path, callbacks=[EarlyStoppingCallback(3)], **options)
    assert (stock["best"][0], exported(tmp_path)) == (2, [2, 4, 6, 8])
    shutil.rmtree(tmp_path / "checkpoint-8")
    model, callbacks = jobs.gpt(1, dropout=0), [EarlyStoppingCallback(3)]
    ours = jobs.finish(jobs.build(tmp_path, model=model, callbacks=callbacks, **options), True)
    assert (ours["weights"], exported(tmp_path)) == (stock["weights"], [2, 4, 6, 8])


@forked
def test_stock_folders_are_not_passed_over_in_silence(tmp_path):
    with pytest.raises(ValueError, match="there is no checkpoint"):
        jobs.build(tmp_path).train(True)
    stock_run(tmp_path, max_steps=2)
    with pytest.warns(CheckpointWarning, match="resume_from_checkpoint=True"):
        jobs.build(tmp_path, max_steps=1).train()


@forked
def test_an_export_stands_for_the_checkpoint_that_was_saved_with_it(tmp_path):
    whole = jobs.finish(jobs.build(tmp_path / "a", max_steps=6))
    export = tmp_path / "a/checkpoint-2"
    assert jobs.finish(jobs.build(tmp_path / "b", max_steps=6), export) == whole
    with pytest.warns(CheckpointWarning, match="goes back from step 6 to step 2"):
        assert jobs.finish(jobs.build(tmp_path / "a", max_steps=6), export) == whole
    alone = export.rename(tmp_path / "checkpoint-2")
    with pytest.raises(safeckpt.CheckpointNotFoundError, match="has no optimizer state"):
        jobs.build(tmp_path / "c").train(alone)


@forked
def test_a_path_that_is_not_there_and_a_root_of_another_kind_are_refused(tmp_path):
    with pytest.raises(safeckpt.CheckpointNotFoundError, match="typo"):
        jobs.build(tmp_path).train(tmp_path / "typo")
    with safeckpt.CheckpointManager(tmp_path / "safeckpt", model=jobs.gpt()) as manager:
        manager.step()
    with pytest.raises(safeckpt.MismatchError, match="not saved by a Trainer"):
        jobs.build(tmp_path).train()


@forked
def test_a_finished_run_can_be_extended(tmp_path):
    options = {"lr_scheduler_type": "constant", "logging_strategy": "no"}
    whole = jobs.finish(jobs.build(tmp_path / "whole", max_steps=10, **options))
    jobs.build(tmp_path, max_steps=3, **options).train()
    for then, now in (3, 7), (7, 10):
        with pytest.warns(CheckpointWarning, match=f"steps in all: {then} in the checkpoint"):
            end = jobs.finish(jobs.build(tmp_path, max_steps=now, **options))
    assert end == whole


@pytest.mark.parametrize("event", ["on_step_end", "on_substep_end"])
@forked
def test_a_run_that_a_callback_stopped_goes_on(tmp_path, event):
    def stop(args, state, control, **_):
        control.should_training_stop = state.global_step == 3

    limit = jobs.TrainerCallback()
    setattr(limit, event, stop)
    options = {"gradient_accumulation_steps": 2, "max_steps": 7}
    options["per_device_train_batch_size"] = 2
    whole = jobs.finish(jobs.build(tmp_path / "whole", **options))
    jobs.build(tmp_path, callbacks=[limit], **options).train()
    last = safeckpt.open_checkpoint(tmp_path / "safeckpt").step
    assert last == (3 if event == "on_step_end" else 2)  # half a step is never saved
    assert jobs.finish(jobs.build(tmp_path, **options)) == whole


@forked
def test_a_new_learning_rate_needs_to_be_asked_for(tmp_path):
    options = {"lr_scheduler_type": "constant", "max_steps": 4}
    jobs.preempt(jobs.build(tmp_path, **options), 1)
    with pytest.warns(CheckpointWarning, match="new_hyperparameters"):
        jobs.preempt(jobs.build(tmp_path, learning_rate=0.5, **options), 2)
    options["checkpoint_options"] = {"new_hyperparameters": True}
    logs = jobs.finish(jobs.build(tmp_path, learning_rate=0.5, **options))["logs"]
    assert logs[0]["learning_rate"] == 0.5


@forked
def test_a_batch_size_that_was_found_is_kept(tmp_path):
    sizes = []

    class Tight(jobs.Trainer):
        def training_step(self, model, inputs, *args):
            sizes.append(len(inputs["labels"]))
            if sizes[-1] > 3:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *args)

    options = {"kind": Tight, "auto_find_batch_size": True, "max_steps": 4}
    whole = jobs.finish(jobs.build(tmp_path / "whole", **options))
    jobs.preempt(jobs.build(tmp_path, **options), 2)
    sizes.clear()
    assert (jobs.finish(jobs.build(tmp_path, **options)), sizes) == (whole, [3, 3])


@forked
def test_trials_resume_themselves_and_never_each_other(tmp_path):
    import optuna

    def search(folder, rates, *callbacks):
        study = optuna.create_study(storage=(storage := optuna.storages.InMemoryStorage()))
        for rate in rates:
            study.enqueue_trial({"learning_rate": rate})
        options = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2}
        trainer = jobs.build(folder, model_init=lambda: jobs.gpt(), callbacks=callbacks, **options)
        trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0, 1)},
            n_trials=len(rates),
            backend="optuna",
            storage=storage,
            study_name=study.study_name,
            load_if_exists=True,
        )
        return [trial.value for trial in study.trials]

    first, second = search(tmp_path / "whole", [0.01, 0.05])
    assert first != second
    with pytest.raises(safeckpt.Preempted):
        search(tmp_path, [0.01], jobs.Fault(3))
    jobs.READ.clear()
    assert search(tmp_path, [0.01]) == [first]
    assert len(jobs.READ) <= 4 + 8  # the fingerprint, the last batch and one ahead
    with pytest.warns(CheckpointWarning, match="starts from the beginning"):
        assert search(tmp_path, [0.05, 0.01]) == [second, first]


@forked
def test_the_newest_export_is_passed_over_with_a_way_to_go_back(tmp_path):
    options = {"max_steps": 6, "save_steps": 4}
    jobs.preempt(jobs.build(tmp_path, **options), 5)
    with pytest.warns(CheckpointWarning, match="checkpoint-4 is passed over.* step 5") as caught:
        whole = jobs.finish(jobs.build(tmp_path, **options), tmp_path / "checkpoint-4")
    advised = str(caught.pop(CheckpointWarning).message).split("'")[-2]
    with pytest.warns(CheckpointWarning, match="goes back from step 6 to step 4"):
        assert jobs.finish(jobs.build(tmp_path, **options), advised) == whole


@forked
def test_a_longer_run_is_told_that_its_schedule_stays(tmp_path):
    jobs.build(tmp_path, max_steps=2).train()
    with (
        pytest.warns(CheckpointWarning, match="num_training_steps: 2 in the checkpoint"),
        pytest.warns(CheckpointWarning, match="except that it keeps .* the length"),
    ):
        logs = jobs.finish(jobs.build(tmp_path, max_steps=4))["logs"]
    assert logs[0]["learning_rate"] == 0


@forked
def test_resumed_and_finished_trials_tell_the_pruner_what_they_had(tmp_path):
    import optuna

    def search(folder, *callbacks):
        study = optuna.create_study(storage=(storage := optuna.storages.InMemoryStorage()))
        options = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1}
        trainer = jobs.build(folder, model_init=lambda: jobs.gpt(), callbacks=callbacks, **options)
        trainer.hyperparameter_search(
            lambda trial: {"seed": trial.suggest_int("seed", 1, 1)},
            n_trials=1,
            backend="optuna",
            pruner=optuna.pruners.SuccessiveHalvingPruner(1, 2),
            storage=storage,
            study_name=study.study_name,
            load_if_exists=True,
        )
        return [(each.intermediate_values, each.system_attrs) for each in study.trials]

    whole = search(tmp_path / "whole")
    with pytest.raises(safeckpt.Preempted):
        search(tmp_path, jobs.Fault(2))
    assert search(tmp_path) == whole
    with pytest.warns(CheckpointWarning, match="has finished"):
        assert search(tmp_path) == whole
