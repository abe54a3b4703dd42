"""``keep_full``."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt.storage.local import LocalStore
from tests.history.support import BEST, Run, found, shapes
from tests.storage.jobs import Job, litter


def test_only_the_last_stay_full_on_every_store(place):
    run = Run.at(place, keep_full=2, **BEST, keep_every=1)
    first = run.save(1)
    first.add_metrics({"loss": 1})
    run.save(2).pin()
    for step in (3, 4, 5):
        run.save(step)
    assert (shapes(place.url(), place.options), litter(place)) == ("1s 2 3s 4 5", [])
    slim = safeckpt.open_checkpoint(place.url(), "best", storage_options=place.options)
    assert (slim.step, slim.metrics, slim.created) == (1, {"loss": 1}, first.created)
    assert not [name for name in place.files(place.relative(slim.path)) if "optimizer" in name]
    assert run.restore() == 5


def test_a_checkpoint_from_before_it_was_slimmed_still_reads_and_takes_scores(tmp_path):
    run = Run(tmp_path, keep_full=1)
    first, _ = run.save(1), run.save(2)
    for source in (first, first.path):
        run.become(0)
        safeckpt.load_weights(run.model, source)
        assert run.model.bias.unique().tolist() == [1]
    first.add_metrics({"loss": 1})
    assert found(tmp_path)[1].metrics == {"loss": 1}
    with pytest.raises(safeckpt.CheckpointNotFoundError, match="has been slimmed"):
        first.pin()
    with pytest.warns(safeckpt.CheckpointWarning, match="optimizer has lost its state"):
        assert first.load()["optimizer"]["state"] == {}


def test_a_slim_one_restores_only_without_its_optimizer_also_as_the_last_left(tmp_path):
    run = Run(tmp_path, keep_full=1)
    run.save(1)
    shutil.rmtree(run.save(2).path)
    for which in (1, "latest"):
        with pytest.raises(safeckpt.MismatchError, match=r'slimmed(.|\n)*skip=\["optimizer"\]'):
            run.manager.restore(which)
    assert run.model.bias.unique().tolist() == [2]
    run.manager.restore(1, skip="optimizer")
    assert run.model.bias.unique().tolist() == run.table.unique().tolist() == [1]


def test_gradients_go_and_loose_parameters_stay_with_no_byte_moved(tmp_path):
    model, loose = torch.nn.Linear(99, 99), torch.nn.Parameter(torch.rand(7))
    optimizer = torch.optim.Adam([*model.parameters(), loose])
    manager = safeckpt.CheckpointManager(tmp_path, model=model, optimizer=optimizer, keep_full=1)
    for _ in range(2):
        optimizer.step()
        (model.weight.sum() + loose.sum()).backward()
    files = {path.stat().st_ino: path.name for path in Path(manager.save(1).path).iterdir()}
    manager.save(2)
    kept = {path.stat().st_ino: path.name for path in Path(found(tmp_path)[1].path).glob("*.saf*")}
    assert kept.items() <= files.items()
    assert sorted(name.partition("-")[0] for name in kept.values()) == [
        *("model", "optimizer_kept", "state")
    ]


def test_a_run_that_began_without_it_is_slimmed_and_one_with_nothing_to_lose_is_not(tmp_path):
    run = Run(tmp_path / "a")
    run.save(1), run.save(2)
    run = Run(tmp_path / "a", keep_full=1)
    run.save(run.restore() + 1)
    assert shapes(tmp_path / "a") == "1s 2s 3"
    job = Job(tmp_path / "b", keep_full=1)
    job.save(1), job.save(2)
    assert job.restore(1) == 1


def test_those_above_a_rollback_and_the_one_before_a_corrupt_latest_stay_full(tmp_path):
    run = Run(tmp_path, keep_full=3)
    run.save(10), run.save(20), run.save(30)
    run.restore(10)
    run.save(11), run.save(12), run.save(13)
    assert shapes(tmp_path) == "10s 20 30 11 12 13"
    next(Path(found(tmp_path)[13].path).glob("optimizer*")).write_text("damaged")
    with pytest.warns(safeckpt.CorruptCheckpointWarning):
        assert run.restore() == 12
    run.save(14)
    assert "-slim-" not in found(tmp_path)[11].path


def test_a_damaged_one_is_left_as_it_is_with_one_warning(tmp_path):
    run = Run(tmp_path, keep_full=1)
    next(Path(run.save(1).path).glob("model*")).unlink()
    with pytest.warns(safeckpt.CheckpointWarning, match="step 1 .* was not slimmed"):
        run.save(2)
    run.save(3)
    assert ["-slim-" in each.path for each in found(tmp_path).values()] == [False, True, False]
    assert len(list(tmp_path.glob("step-*"))) == 3


def test_a_store_that_cannot_link_verifies_what_it_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "duplicate", lambda *given: False)
    run = Run(tmp_path, keep_full=1)
    run.save(1)
    file = next(Path(run.save(2).path).glob("model*"))
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.warns(safeckpt.CheckpointWarning, match="does not match its checksum"):
        run.save(3)
    found(tmp_path)[1].verify()


def test_incremental_saves_still_alternate_their_copies(tmp_path):
    run = Run(tmp_path, keep_full=1, incremental=True)
    for step in range(1, 6):
        run.save(step)
    files = [next(Path(each.path).glob("*frozen*")) for each in found(tmp_path).values()]
    inodes = [os.stat(file).st_ino for file in files]
    assert inodes[0::2] == inodes[:1] * 3 and inodes[1::2] == inodes[1:2] * 2 != inodes[:1] * 2
