"""State outside the model: that of callbacks, of TRL and of PEFT."""

from collections import Counter, defaultdict, deque

import pytest

import safeckpt
from safeckpt import CheckpointWarning
from tests.integrations.transformers.support import BEST, forked, jobs


def keeper(**attributes):
    class Keeper(jobs.TrainerCallback, jobs.ExportableState):
        def state(self):
            return {"args": {}, "attributes": {name: vars(self)[name] for name in attributes}}

    vars(found := Keeper()).update(attributes)
    return found


@pytest.mark.parametrize("is_registered", [False, True])
@forked
def test_a_reference_model_that_trl_keeps_in_step_comes_back(tmp_path, is_registered):
    from trl.trainer.callbacks import SyncRefModelCallback

    def build(folder):
        ref = jobs.gpt(1)
        options = {"objects": {"mine": ref} if is_registered else {}}
        callbacks = [SyncRefModelCallback(ref, None)]
        trainer = jobs.build(folder, max_steps=3, callbacks=callbacks, checkpoint_options=options)
        trainer.args.ref_model_sync_steps, trainer.args.ref_model_mixup_alpha = 1, 0.5
        return trainer, ref

    jobs.preempt(build(tmp_path)[0], 2)
    ends = []
    for trainer, ref in map(build, [tmp_path, tmp_path / "whole"]):
        trainer.train()
        ends.append(jobs.bits(dict(ref.state_dict())))
    assert ends[0] == ends[1]
    assert ("ref_model" in safeckpt.open_checkpoint(tmp_path / "safeckpt").load()) != is_registered


@forked
def test_an_average_of_trls_is_warned_of(tmp_path):
    from trl.trainer.callbacks import BEMACallback

    with pytest.warns(CheckpointWarning, match="BEMACallback keeps an average"):
        jobs.build(tmp_path, callbacks=[BEMACallback()])


@forked
def test_adalora_resumes_exactly_and_its_best_has_its_own_ranks(tmp_path):
    import peft

    def build(folder):
        budget = {"init_r": 4, "target_r": 1, "tinit": 1, "tfinal": 2, "total_step": 6}
        config = peft.AdaLoraConfig(**budget, target_modules=["c_attn"], fan_in_fan_out=True)
        model, allocate = peft.get_peft_model(jobs.gpt(), config), jobs.TrainerCallback()
        allocate.on_optimizer_step = lambda _, state, *__, **___: model.update_and_allocate(
            state.global_step
        )
        options = {**BEST, "max_steps": 6, "greater_is_better": True, "label_names": ["labels"]}
        return jobs.build(folder, model=model, callbacks=[allocate], **options)

    whole = jobs.finish(build(tmp_path / "whole"))
    for step in 3, 5:
        jobs.preempt(build(tmp_path), step)
    assert jobs.finish(trainer := build(tmp_path)) == whole
    assert whole["best"][0] == 2  # before any rank was pruned
    assert trainer.model.peft_config["default"].rank_pattern is None


@forked
def test_the_best_adapter_is_loaded_though_the_base_has_been_trained_since(tmp_path):
    import torch

    jobs.gpt().save_pretrained(tmp_path / "base")
    model = jobs.lora(jobs.GPT2LMHeadModel.from_pretrained(tmp_path / "base"))
    unfreeze, name = jobs.TrainerCallback(), "base_model.model.transformer.ln_f.bias"
    unfreeze.on_save = lambda *_, **__: setattr(model.get_parameter(name), "requires_grad", True)
    options = {**BEST, "max_steps": 4, "greater_is_better": True, "label_names": ["labels"]}
    trainer = jobs.build(tmp_path, model=model, callbacks=[unfreeze], save_total_limit=1, **options)
    trainer.optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    with pytest.warns(CheckpointWarning, match=r"(?s)of step 2, does not hold.*ln_f\.bias"):
        trainer.train()
    with pytest.warns(CheckpointWarning, match="left out"):
        best, last = (
            safeckpt.open_checkpoint(tmp_path / "safeckpt", step).load("model") for step in (2, 4)
        )
    mixed = best | {name: last[name]}
    assert all(torch.equal(model.get_parameter(key), mixed[key]) for key in mixed)


@pytest.mark.parametrize("event", ["on_step_end", "on_save", "on_step_begin"])
@forked
def test_on_save_runs_before_a_preemption_and_counts_once(tmp_path, event):
    def note(args, state, control, **_):
        (tmp_path / f"checkpoint-{state.global_step}/note").touch()

    def build(*more):
        counter, writer = keeper(saves=0), jobs.TrainerCallback()
        counter.on_save = lambda *_, **__: setattr(counter, "saves", counter.saves + 1)
        writer.on_save = note
        return jobs.build(tmp_path, max_steps=4, callbacks=[counter, writer, *more]), counter

    def crash(args, state, control, **_):
        if state.global_step == 2:
            raise MemoryError

    fault = jobs.Fault(2, event=event)
    if event == "on_step_begin":  # as a kill, it leaves the checkpoint from before on_save
        fault.on_step_begin = crash
    with pytest.raises((safeckpt.Preempted, MemoryError)):
        build(fault)[0].train()
    (tmp_path / "checkpoint-2/note").unlink()
    trainer, counter = build()
    trainer.train()
    assert counter.saves == 2
    assert not (tmp_path / "checkpoint-2/note").exists()  # its writer has no saved state


@forked
def test_an_on_save_that_cannot_be_repeated_does_not_stop_the_resume(tmp_path):
    def build():
        callback = keeper()
        callback.on_step_end = lambda *_, **__: setattr(callback, "seen", None)
        callback.on_save = lambda *_, **__: callback.seen
        return jobs.build(tmp_path, max_steps=3, callbacks=[callback])

    jobs.preempt(build(), 2)
    with pytest.warns(CheckpointWarning, match="Keeper.on_save failed with AttributeError"):
        build().train()


@forked
def test_a_callbacks_state_keeps_its_types_or_is_warned_of(tmp_path):
    def build():
        callback = keeper(seen={}, last=None)

        def note(args, state, control, **_):
            callback.seen.setdefault(state.global_step // 2, []).append(state.global_step)
            callback.last = callback.last or (state.global_step, 2)

        callback.on_step_end = note
        return jobs.build(tmp_path, max_steps=4, callbacks=[callback]), callback

    jobs.preempt(build()[0], 2)
    trainer, callback = build()
    trainer.train()
    assert (callback.seen, callback.last) == ({0: [1], 1: [2, 3], 2: [4]}, (1, 2))
    options = {"max_steps": 1, "save_strategy": "no", "callbacks": [keeper(odd=object())]}
    with pytest.warns(CheckpointWarning, match=r"(?s)Keeper\.0\.odd.*saved as JSON"):
        jobs.build(tmp_path / "odd", **options).train()


@forked
def test_an_attribute_that_state_converts_keeps_its_type_or_is_warned_of(tmp_path):
    from pathlib import Path

    def build():
        windows = defaultdict(lambda: deque(maxlen=2))
        own = keeper(last=deque(maxlen=2), seen=set(), counts=Counter(), by=windows, at=Path())

        def note(args, state, control, **_):
            step = state.global_step
            own.last.append(step), own.seen.add(step), own.by[step // 4].append(step)
            own.counts[step] += 1
            own.at = Path(str(step))

        def state():
            plain = {"last": list(own.last), "seen": sorted(own.seen), "counts": dict(own.counts)}
            by = {key: list(each) for key, each in own.by.items()}
            return {"args": {}, "attributes": {**plain, "by": by, "at": str(own.at)}}

        own.on_step_end, own.state = note, state
        return jobs.build(tmp_path, max_steps=4, callbacks=[own]), state

    jobs.preempt(build()[0], 2)
    trainer, state = build()
    with pytest.warns(CheckpointWarning, match=r"Keeper\.at is a \w+Path, and comes back as a str"):
        trainer.train()
    whole = {"last": [3, 4], "seen": [1, 2, 3, 4], "counts": dict.fromkeys([1, 2, 3, 4], 1)}
    assert state()["attributes"] == {**whole, "by": {0: [2, 3], 1: [4]}, "at": "4"}
