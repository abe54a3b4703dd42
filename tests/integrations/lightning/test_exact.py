"""Real kills, and resumes in new processes."""

import pytest

import safeckpt
from tests.integrations.support import KILLED, PREEMPTED, flip_a_bit

VAL = {"val": "augmented", "val_check_interval": 3}
RESCUE = {"save_every": 99, "save_on_error": True}
#: The options, and the batches at whose start the job is killed, one after another.
CASES = {
    "augmented": ({}, [3, 7, 8]),
    "peeks, and wrapped metrics": ({"module": "Curious", "more": ["spikes"]}, [4, 11]),
    "workers, with accumulation": ({"data": "workers", "accumulate_grad_batches": 2}, [4, 7, 11]),
    "persistent workers": (
        {"data": "persistent", "val": "persistent", "num_sanity_val_steps": 0},
        [9, 14],
    ),
    "validation with a generator": ({"val": "drawn", "limit_val_batches": 2}, [9, 16]),
    "our loader": ({"data": "ours", "limit_train_batches": 5}, [3, 5]),
    "a stream": ({"data": "stream", "accumulate_grad_batches": 2}, [2, 6, 7, 13]),
    "a capped stream": ({"data": "stream", "limit_train_batches": 4}, [2, 4]),
    "max_steps": ({"max_steps": 12, "max_epochs": None}, [7, 9]),
    "validation in mid-epoch, and a plateau": (
        {**VAL, "hparams": {"schedule": "val"}},
        [3, 6, 7, 13],
    ),
    "a plateau of the epoch's loss": ({"hparams": {"schedule": "loss_epoch"}}, [4, 12, 14]),
    "an epoch's scheduler": ({"hparams": {"schedule": "epoch"}, "precision": "bf16-mixed"}, [6, 7]),
    "early stopping": ({**VAL, "more": ["patience"]}, [4, 10]),
    "averaged weights": ({**VAL, "more": ["average"]}, [4, 14]),
    "unfreezing and more accumulation": ({"more": ["unfreeze", "accumulate"]}, [7, 11, 18]),
    "hooks that draw and count": ({"module": "Restless"}, [3, 7, 9]),
    "hooks that change the trainer": (
        {**VAL, "more": ["tuning"], "reload_dataloaders_every_n_epochs": 2},
        [5, 7, 12, 18],
    ),
    "limits that change after the loaders are built": (
        {"data": "growing", "more": ["tuning"], "num_sanity_val_steps": 0},
        [9],
    ),
    "a GAN": ({"module": "Gan"}, [3, 7]),
    "reloaded loaders": (
        {"data": "growing", "reload_dataloaders_every_n_epochs": 2, "max_epochs": 5},
        [3, 8, 12, 15, 23],
    ),
    "a data module with state": ({"data": "growing"}, [3, 8]),
    **{
        name: ({"data": name}, [2, 3, 4, 7, 13])
        for name in ("cycling", "cycling streams", "max_size")
    },
    "min_size": ({"data": "min_size"}, [3, 7]),
}


@pytest.fixture(scope="module")
def unbroken(fit, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"))


def assert_ends_like(resumed, whole):
    assert resumed.outcome == whole.outcome
    assert 0 < len(resumed.seen) < len(whole.seen)
    assert resumed.seen == whole.seen[-len(resumed.seen) :]
    assert resumed.rows == whole.rows[-len(resumed.rows) :]


@pytest.mark.parametrize("case", CASES)
def test_a_killed_run_ends_like_one_that_was_not(fit, tmp_path, case):
    options, batches = CASES[case]
    whole = fit(tmp_path / "whole", **options, options={"save_every": 99})
    for batch in batches:
        fit(tmp_path, status=KILLED, fault=(batch,), **options)
    assert_ends_like(fit(tmp_path, **options), whole)
    assert fit(tmp_path, **options, warns="has finished").outcome == whole.outcome


def test_a_crash_in_a_step_loses_no_finished_one(fit, tmp_path, unbroken):
    fit(tmp_path, status=3, fault=(9, "on_after_backward"), options=RESCUE)
    assert safeckpt.open_checkpoint(tmp_path / "run").step == 9
    assert_ends_like(fit(tmp_path), unbroken)


@pytest.mark.parametrize(
    "case",
    [
        *("workers, with accumulation", "a stream", "max_steps", "early stopping", "a GAN"),
        *(
            "validation in mid-epoch, and a plateau",
            "hooks that draw and count",
            "reloaded loaders",
            "peeks, and wrapped metrics",
        ),
    ],
)
def test_a_crash_in_validation_or_at_an_epochs_end_loses_no_step(fit, tmp_path, case):
    options = CASES[case][0] | ({"val_check_interval": 5} if case == "max_steps" else {})
    options = options if case == "a GAN" else {"val": "augmented"} | options
    whole = fit(tmp_path / "whole", **options, options={"save_every": 99})
    early = "on_validation_batch_end" if "val" in options else "on_train_epoch_end"
    # The validation that ends the run, or the second epoch's end.
    late = (11, early) if case in ("early stopping", "max_steps") else (7, "on_train_epoch_end")
    steps = []
    for fault in (0, early), (0, early), late:
        fit(tmp_path, status=3, fault=fault, options=RESCUE, **options)
        steps.append(safeckpt.open_checkpoint(tmp_path / "run").step)
    assert 0 < steps[0] == steps[1] < steps[2]
    resumed = fit(tmp_path, **options)
    assert resumed.outcome == whole.outcome
    assert resumed.rows and resumed.rows == whole.rows[-len(resumed.rows) :]


@pytest.mark.parametrize(
    "options",
    [
        {"more": ["enough"], "check_val_every_n_epoch": 2},
        {"more": ["slow"], "val_check_interval": {"hours": 1}},
    ],
    ids=["a callback stops the run", "by the clock"],
)
def test_a_validation_out_of_turn_is_repeated_too(fit, tmp_path, options):
    options |= {"val": "augmented"}
    whole = fit(tmp_path / "whole", **options)
    fit(tmp_path, status=3, fault=(0, "on_validation_batch_end"), options=RESCUE, **options)
    assert safeckpt.open_checkpoint(tmp_path / "run").step == 10
    assert fit(tmp_path, **options).outcome == whole.outcome


def test_a_crash_at_an_epochs_end_repeats_no_validation_and_loses_no_score(fit, tmp_path):
    options = {"val": "augmented", "options": RESCUE | {"monitor": "val", "mode": "min"}}
    whole = fit(tmp_path / "whole", **options)
    fit(tmp_path, status=3, fault=(20, "on_train_epoch_end"), **options)
    assert fit(tmp_path, fault=(0, "on_validation_batch_end"), **options).outcome == whole.outcome
    last, expected = (safeckpt.open_checkpoint(tmp_path / x / "run") for x in (".", "whole"))
    assert last.metrics == expected.metrics and "val" in last.metrics


def test_a_list_of_outputs_is_stored_or_warned_of(fit, tmp_path):
    lost, stored = ({"module": "Collecting", "hparams": {"is_stored": x}} for x in (False, True))
    fit(tmp_path / "lost", status=KILLED, fault=(18,), **lost)
    fit(tmp_path / "lost", warns="list losses had 4 items in the saved run, and has 0", **lost)
    fit(tmp_path, status=KILLED, fault=(18,), **stored)
    assert_ends_like(fit(tmp_path, **stored), fit(tmp_path / "whole", **stored))


def test_nothing_is_saved_while_validation_has_averaged_weights_in_place(fit, tmp_path):
    fault = (5, "on_validation_batch_end")
    fit(tmp_path, status=3, fault=fault, options=RESCUE, **CASES["averaged weights"][0])
    assert not safeckpt.checkpoints(tmp_path / "run")


def test_a_resume_warns_of_other_batches(fit, tmp_path):
    options = {"data": "encoded", "options": {"save_every": 7}}
    fit(tmp_path, status=KILLED, fault=(13,), **options)
    fit(tmp_path, warns="the batch from loader 0", **options)


def test_an_iterable_of_the_users_own_is_read_again_with_a_warning(fit, tmp_path):
    options = {"data": "own", "warns": "Own iterates in a way of its own"}
    fit(tmp_path, status=KILLED, fault=(9,), **options)
    assert_ends_like(fit(tmp_path, **options), fit(tmp_path / "whole", **options))


def test_a_resume_reads_no_skipped_batch(fit, tmp_path, unbroken):
    fit(tmp_path, status=KILLED, fault=(18,))
    resumed = fit(tmp_path)
    assert resumed.seen == unbroken.seen[18:]
    assert resumed.read[4:] == [
        index for batch in resumed.seen for index in batch
    ]  # 4 are the fingerprint


@pytest.mark.parametrize("batch", [6, 7])
def test_sigterm_saves_and_exits_with_143_in_mid_accumulation_too(fit, tmp_path, batch):
    options = {"data": "workers", "accumulate_grad_batches": 3, "options": {"save_every": "1h"}}
    whole = fit(tmp_path / "whole", **options)
    fit(tmp_path, status=PREEMPTED, fault=(batch, "SIGTERM"), **options)
    assert_ends_like(resumed := fit(tmp_path, **options), whole)
    assert resumed.seen == whole.seen[batch + 1 :]


def test_a_kill_in_a_save_and_a_flipped_bit_each_cost_one_checkpoint(fit, tmp_path, unbroken):
    fit(tmp_path, status=KILLED, fault=(10, "fsync"))
    flip_a_bit(safeckpt.open_checkpoint(tmp_path / "run").path)
    assert_ends_like(resumed := fit(tmp_path, warns="step-000000010"), unbroken)
    assert resumed.seen == unbroken.seen[9:]


def test_a_run_that_max_steps_stopped_goes_on_in_its_epoch(fit, tmp_path, unbroken):
    fit(tmp_path, max_steps=10, options={"save_every": None})
    assert [each.step for each in safeckpt.checkpoints(tmp_path / "run")] == [7, 10]
    assert_ends_like(fit(tmp_path), unbroken)


def test_two_ranks_resume_exactly_and_see_each_sample_once(fit, tmp_path):
    options = {"ranks": 2, "accumulate_grad_batches": 2, "max_epochs": 6, **VAL}
    whole = fit(tmp_path / "whole", **options)
    fit(tmp_path, status=PREEMPTED, fault=(4, "SIGTERM", 1), **options)
    fit(tmp_path, status=KILLED, fault=(19,), **options)
    for resumed, before in zip(fit(tmp_path, **options), whole, strict=True):
        assert_ends_like(resumed, before)
    assert sorted(i for rank in whole for batch in rank.seen[:4] for i in batch) == list(range(28))


@pytest.mark.parametrize("mesh", [(2, 1), (1, 2)], ids=["FSDP2", "tensor parallel"])
def test_model_parallel_strategy_resumes_exactly(fit, tmp_path, mesh):
    options = {"ranks": 2, "mesh": mesh, "accumulate_grad_batches": 2, **VAL}
    whole = fit(tmp_path / "whole", **options)
    fit(tmp_path, status=PREEMPTED, fault=(4, "SIGTERM", 1), **options)
    fit(tmp_path, status=KILLED, fault=(9,), **options)
    for resumed, before in zip(fit(tmp_path, **options), whole, strict=True):
        assert_ends_like(resumed, before)
    assert (whole[0].seen == whole[1].seen) == (mesh[0] == 1)


def test_a_preempted_gan_on_two_ranks_has_the_same_bits_and_one_run_id(fit, tmp_path):
    options = {"ranks": 2, "module": "Gan", "max_epochs": 5, "options": {"save_every": 8}}
    whole = fit(tmp_path / "whole", **options)
    fit(tmp_path, status=PREEMPTED, fault=(5, "SIGTERM"), tracked=True, **options)
    for resumed, before in zip(fit(tmp_path, tracked=True, **options), whole, strict=True):
        assert resumed.outcome | {"random": 0} == before.outcome | {"random": 0}
    runs = [each.name.rpartition("-")[2] for each in tmp_path.glob("wandb/offline-run-*")]
    assert len(runs) == 2 and set(runs) == {(tmp_path / "run/wandb-run-id").read_text().strip()}


@pytest.mark.parametrize("ranks", [0, 2])
def test_fabrics_model_optimizer_and_loader_resume(fit, tmp_path, ranks):
    whole = fit(tmp_path / "whole", job="under_fabric", ranks=ranks)
    fit(
        tmp_path / "run",
        job="under_fabric",
        ranks=ranks,
        stop=1 + 7 * (not ranks),
        status=PREEMPTED,
    )
    assert fit(tmp_path / "run", job="under_fabric", ranks=ranks) == whole
