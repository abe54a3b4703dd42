"""Later metrics and pins."""

import os
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt.format import notes
from tests.history.support import BEST, Run, found, shapes
from tests.storage.jobs import Job, litter, steps
from tests.storage.test_scale import counting


def note(checkpoint, kind):
    return max(Path(checkpoint.path).glob(f"note-{kind}-*"))


def test_scores_and_pins_hold_against_a_live_run_on_every_store(place):
    job = Job.at(place, keep_last=2, **BEST)
    job.save(1), job.save(2)
    other = found(place.url(), place.options)
    other[1].add_metrics({"loss": torch.tensor(0.5)})
    other[2].pin()
    assert job.restore() == 2
    for step in (3, 4, 5):
        job.save(step)
    assert steps(place) == [1, 2, 4, 5]
    assert (other[1].pinned, other[2].pinned) == (False, True)
    assert safeckpt.open_checkpoint(place.url(), "best", storage_options=place.options).step == 1
    other[2].unpin()
    job.save(6, loss=0.1)
    assert (steps(place), litter(place)) == ([5, 6], [])
    for late in (other[1].pin, lambda: other[2].add_metrics({"loss": 0})):
        with pytest.raises(safeckpt.CheckpointNotFoundError, match="deleted"):
            late()
    assert litter(place) == []


def test_a_later_score_replaces_an_earlier_one_and_dethrones_the_best(tmp_path):
    job = Job(tmp_path, keep_last=2, **BEST)
    first, _ = job.save(1, loss=1, kept="yes"), job.save(2, loss=2)
    for loss in range(12):  # past a turn of one digit
        first.add_metrics({"loss": loss})
    assert first.metrics == found(tmp_path)[1].metrics == {"loss": 11, "kept": "yes"}
    assert repr(first).endswith("step=1, metrics={'loss': 11, 'kept': 'yes'})")
    job.save(3), job.save(4)
    assert list(found(tmp_path)) == [2, 3, 4]


def test_a_new_job_learns_the_scores_and_restore_gives_them(tmp_path):
    job = Job(tmp_path)
    for step, loss in enumerate([3, 1, 2], 1):
        job.save(step).add_metrics({"loss": loss})
    job = Job(tmp_path, keep_last=1, **BEST)
    assert job.manager.restore().metrics == {"loss": 2}
    job.save(4)
    assert list(found(tmp_path)) == [2, 4]
    assert job.manager.restore("best").metrics == {"loss": 1}


def test_damaged_notes_spoil_nothing_and_lose_no_checkpoint(tmp_path, cli):
    job = Job(tmp_path, keep_last=1, **BEST)
    (pinned := job.save(1, loss=5)).pin()
    pinned.unpin()
    for kind in ("pin", "unpin"):
        note(pinned, kind).write_text("")
    (scored := job.save(2, loss=5)).add_metrics({"loss": 0.25})
    note(scored, "metrics").write_text(note(scored, "metrics").read_text().replace(".25", ".75"))
    job.save(3, loss=1), job.save(4)
    assert list(found(tmp_path)) == [1, 2, 3, 4]
    assert cli("verify", tmp_path).status == 0
    assert "is damaged" in cli("list", tmp_path).err
    with pytest.warns(safeckpt.CorruptCheckpointWarning, match="added to step 2"):
        assert job.restore("best") == 3


def test_a_dead_jobs_mark_refuses_a_pin_until_the_next_save(tmp_path, monkeypatch):
    monkeypatch.setattr(notes, "PATIENCE", 0)
    job = Job(tmp_path, keep_last=1)
    first = job.save(1)
    Path(first.path, ".safeckpt-expiring").touch()
    with pytest.raises(safeckpt.CheckpointNotFoundError, match=r"delete .*expiring"):
        first.pin()
    job.save(2)
    first.pin()
    assert list(found(tmp_path)) == [1, 2]


def test_bad_notes_are_refused(tmp_path):
    checkpoint = Job(tmp_path).save(1)
    with pytest.raises(safeckpt.UnsupportedTypeError, match="one number"):
        checkpoint.add_metrics({"loss": [1]})
    with pytest.raises(ValueError, match="the limit"):
        checkpoint.add_metrics({"text": "x" * notes.MOST_BYTES})
    safeckpt.save({}, tmp_path / "one")
    with pytest.raises(ValueError, match="single file"):
        safeckpt.open_checkpoint(tmp_path / "one").pin()


def test_the_commands_know_scores_pins_and_slim_ones(tmp_path, cli):
    run = Run(tmp_path, keep_full=1, monitor="loss", mode="min")
    for step in (1, 2, 3):
        run.save(step).add_metrics({"loss": abs(step - 2)})
    assert cli("pin", f"{tmp_path}@1").status == 0
    rows = [
        (r["metrics"], r["best"], r["pinned"], r["slim"])
        for r in cli("list", tmp_path, "--json").json
    ]
    assert rows == [
        ({"loss": 1}, False, True, True),
        ({"loss": 0}, True, False, True),
        ({"loss": 1}, False, False, False),
    ]
    assert "pinned, slim" in cli("list", tmp_path).out
    shown = cli("show", f"{tmp_path}@1").out
    assert all(text in shown for text in ("loss=1", "pinned", "without the state of optimizer"))
    cli("prune", tmp_path, "--keep-best", 1, "--yes")
    assert shapes(tmp_path) == "1s 2s 3"
    cli("unpin", f"{tmp_path}@1")
    cli("prune", tmp_path, "--keep-best", 1, "--yes")
    assert shapes(tmp_path) == "2s 3"


def test_list_compares_the_runs_of_a_sweep(tmp_path, cli):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        job = Job(tmp_path / name, config={"width": 4, "adam": {"lr": rate}}, **BEST)
        job.save(1, loss=rate), job.save(7, loss=9)
    (tmp_path / "c").mkdir(), (tmp_path / "log.txt").write_text("log")
    assert [line.split() for line in cli("list", *sorted(tmp_path.iterdir())).out.splitlines()] == [
        ["RUN", "CHECKPOINTS", "STEP", "BEST", "adam.lr"],
        ["a", "2", "7", "loss=0.1", "at", "1", "0.1"],
        ["b", "2", "7", "loss=0.2", "at", "1", "0.2"],
        ["c", "0", "-", "-", "-"],
    ]
    result = cli("list", tmp_path / "a", tmp_path / "none", "--json")
    assert (result.status, result.json[0]["best_step"]) == (2, 1)


def test_a_mistyped_monitor_warns_once_and_deletes_nothing_with_metrics(tmp_path):
    job = Job(tmp_path, keep_best=1, monitor="val_loss", mode="min")
    with pytest.warns(safeckpt.CheckpointWarning, match="nearest name is 'val/loss'"):
        job.save(1, **{"train/loss": 1, "val/loss": 3})
    job.save(2, **{"val/loss": 1}), job.save(3), job.save(4, **{"val/loss": 2})
    assert list(found(tmp_path)) == [1, 2, 4]


def test_a_metric_that_is_renamed_in_mid_run_is_not_deleted_either(tmp_path):
    job = Job(tmp_path, keep_best=1, monitor="val_loss", mode="min")
    job.save(1, val_loss=3), job.save(2, train_loss=1)
    with pytest.warns(safeckpt.CheckpointWarning, match="nearest name is 'val/loss'"):
        job.save(3, **{"val/loss": 1})
    job.save(4)
    assert list(found(tmp_path)) == [1, 3, 4]


@pytest.mark.slow
def test_notes_cost_a_save_the_same_in_a_large_root_and_list_in_proportion(
    tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    saves, lists = [], []
    for count in (10, 100):
        run = Run(root := tmp_path / str(count), keep_every=1, keep_full=2, **BEST)
        for step in range(1, count + 1):
            run.save(step).add_metrics({"loss": step})
        with counting() as cost:
            run.save(count + 1)
        saves.append(cost)
        with counting() as cost:
            cli("list", root)
        lists.append(cost.total())
    assert saves[0] == saves[1]
    assert lists[1] <= 10 * lists[0]


def test_unpin_finds_the_pinned_one_of_a_step_that_was_saved_twice(tmp_path, cli):
    run = Run(tmp_path)
    (first := run.save(1)).pin(), run.save(1)
    cli("unpin", f"{tmp_path}@1")
    assert not first.pinned
