"""Real kills, and resumes in new processes."""

from pathlib import Path

import pytest

import safeckpt
from tests.integrations.support import KILLED, PREEMPTED, flip_a_bit
from tests.integrations.transformers.support import BEST, exported

BY_EPOCH = {"eval_strategy": "epoch", "logging_strategy": "epoch"}
#: The options, and the steps after whose saves the job is killed, one after another.
CASES = {
    "plain": ({"data": "plain", "save_steps": 1}, [3, 7, 8]),
    "augmented, with accumulation": ({"gradient_accumulation_steps": 2}, [2, 4, 6]),
    "augmented in workers": ({"dataloader_num_workers": 2, "num_train_epochs": 2}, [4]),
    "persistent workers, with accumulation": (
        {
            "dataloader_num_workers": 1,
            "dataloader_persistent_workers": True,
            "gradient_accumulation_steps": 3,
            "save_steps": 1,
        },
        [3, 5],
    ),
    "saved by epoch": ({**BY_EPOCH, "save_strategy": "epoch"}, [7, 21]),
    "saved at an epoch's last step": ({**BY_EPOCH, "save_steps": 7}, [7, 21]),
    "the best, and a plateau": (
        {**BEST, "lr_scheduler_type": "reduce_lr_on_plateau", "eval_on_start": True}
        | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.02}, "save_total_limit": 2},
        [4, 12],
    ),
    "grouped by length": ({"data": "uneven", "train_sampling_strategy": "group_by_length"}, [10]),
    "rebalanced": ({"data": "uneven", "train_sampling_strategy": "batch_rebalance"}, [10]),
    "an unseeded sampler": ({"accelerator_config": {"use_seedable_sampler": False}}, [10]),
    "a stream": ({"data": "stream", "max_steps": 11, "gradient_accumulation_steps": 2}, [2, 4, 6]),
    "a stream at its last batch": ({"data": "stream", "max_steps": 10, "save_steps": 7}, [7]),
    "a shuffled stream of datasets": ({"data": "hub stream", "max_steps": 16}, [4, 10]),
    "callbacks that draw and count": ({"restless": True, "save_steps": 1}, [3, 7, 9]),
    "the same on a stream": ({"restless": True, "data": "stream", "max_steps": 12}, [8]),
}


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("case", CASES)
def test_a_killed_run_ends_like_one_that_was_not(train, tmp_path, case):
    options, steps = CASES[case]
    whole = train(tmp_path / "whole", **options)
    for seed, step in enumerate(steps):
        train(tmp_path, status=KILLED, seed=seed, fault=(step, "SIGKILL", "on_save"), **options)
    warns = "has finished" if steps[-1] == 21 else None
    resumed = train(tmp_path, seed=9, warns=warns, **options)
    assert resumed["outcome"] == whole["outcome"]
    assert len(resumed["seen"]) < len(whole["seen"])
    assert exported(tmp_path) == exported(tmp_path / "whole")


def test_a_resume_reads_no_skipped_batch(train, tmp_path, unbroken):
    train(tmp_path, status=KILLED, fault=(19, "SIGKILL"))
    resumed = train(tmp_path, seed=1)
    assert resumed["seen"] == unbroken["seen"][18:]
    fingerprint, read = resumed["read"][:4], resumed["read"][4:]
    assert fingerprint == unbroken["read"][:4]
    assert read == [index for batch in resumed["seen"] for index in batch]


@pytest.mark.parametrize("event", ["on_step_begin", "on_optimizer_step", "on_epoch_end", "on_save"])
def test_sigterm_saves_and_exits_with_143(train, tmp_path, unbroken, event):
    train(tmp_path, status=PREEMPTED, fault=(14, "SIGTERM", event))
    assert safeckpt.checkpoints(tmp_path / "safeckpt")[-1].step == (15 if "step" in event else 14)
    assert train(tmp_path, seed=1)["outcome"] == unbroken["outcome"]


def test_sigterm_in_accumulation_reaches_the_workers_too(train, tmp_path):
    options = {"gradient_accumulation_steps": 3, "dataloader_num_workers": 1, "save_strategy": "no"}
    whole = train(tmp_path / "whole", **options)
    train(tmp_path, status=PREEMPTED, fault=(4, "SIGTERM", "on_substep_end"), **options)
    assert train(tmp_path, seed=1, **options)["outcome"] == whole["outcome"]


def test_a_kill_at_each_point_of_a_save_loses_nothing(train, tmp_path):
    options = {"max_steps": 4, "save_total_limit": 1}
    whole = train(tmp_path / "whole", **options)
    files = {each.name for each in (tmp_path / "whole/checkpoint-4").iterdir()}
    met = set()
    for count in range(1, 40, 2):
        folder = tmp_path / str(count)
        train(folder, status=KILLED, sync=(4, count), **options)
        found = safeckpt.open_checkpoint(folder / "safeckpt").step, exported(folder)[-1]
        met.add(found)
        for export in folder.glob("checkpoint-*"):
            assert {each.name for each in export.iterdir()} == files
        warns = "has finished" if found[0] == 4 else None
        assert train(folder, seed=1, warns=warns, **options)["outcome"] == whole["outcome"]
        assert {each.name for each in folder.iterdir()} == {"safeckpt", "checkpoint-4"}
        if found == (4, 4):
            break
    assert met == {(2, 2), (4, 2), (4, 4)}


def test_a_flipped_bit_is_found_and_the_checkpoint_before_it_is_taken(train, tmp_path, unbroken):
    train(tmp_path, status=KILLED, fault=(11, "SIGKILL"))
    flip_a_bit(safeckpt.open_checkpoint(tmp_path / "safeckpt").path)
    resumed = train(tmp_path, seed=1, warns="step-000000010")
    assert resumed["seen"] == unbroken["seen"][8:]
    assert resumed["outcome"] == unbroken["outcome"]


@pytest.mark.parametrize("data", ["augmented", "stream"])
def test_two_ranks_resume_exactly_and_see_each_sample_once(train, tmp_path, data):
    options = {"ranks": 2, "data": data, "per_device_train_batch_size": 1, "max_steps": 12}
    options |= {"gradient_accumulation_steps": 2, **BEST, "eval_steps": 4, "save_steps": 4}
    whole = train(tmp_path / "whole", **options)
    train(tmp_path, status=PREEMPTED, fault=(3, "SIGTERM", "on_step_begin", 1), **options)
    train(tmp_path, status=KILLED, seed=1, fault=(9, "SIGKILL"), **options)
    resumed = train(tmp_path, seed=2, **options)
    for before, after in zip(whole, resumed, strict=True):
        assert after["outcome"] == before["outcome"]
        assert after["seen"] == before["seen"][15:]
    assert sorted(index for rank in whole for (index,) in rank["seen"][:13]) == list(range(26))


def test_distilgpt2_with_lora_under_sft_preempted_twice(train, tmp_path):
    def adapter(folder):
        return Path(folder, "checkpoint-6/adapter_model.safetensors").read_bytes()

    logs = train(tmp_path / "whole", job="fine_tune")
    train(tmp_path, job="fine_tune", status=PREEMPTED, fault=(2,))
    train(tmp_path, job="fine_tune", status=PREEMPTED, fault=(4,), seed=1)
    assert train(tmp_path, job="fine_tune", seed=2) == logs
    assert adapter(tmp_path) == adapter(tmp_path / "whole")
    assert sum(each.stat().st_size for each in tmp_path.glob("safeckpt/**/*")) < 10e6
