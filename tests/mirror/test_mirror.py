import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import safeckpt
from safeckpt.engine.choice import choose
from tests.mirror.support import BEST, Clock, die, steps, train, until
from tests.storage.jobs import Job
from tests.test_docs import run_page


def damage(root, step):
    (file,) = Path(root).glob(f"step-{step:09d}-*/model-00000.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")


def test_a_run_survives_the_loss_of_its_root_on_any_store(place, near):
    options = {"mirror": place.url(), "keep_last": 2, "incremental": True}
    train(Job(near, place.options, **options), 1, 2, 3, 4)
    assert steps(near) == steps(place.url(), place.options) == [3, 4]
    shutil.rmtree(near)
    again = Job(near, place.options, **options)
    assert again.restore() == 4
    again.save(5)
    again.close()
    assert (steps(near), steps(place.url(), place.options)) == ([5], [4, 5])
    assert Job.at(place).restore() == 5  # it is a root in its own right


def test_saves_do_not_wait_and_a_slow_mirror_skips_what_retention_drops(job, near, far, link):
    run = job(keep_last=1, **BEST)
    link.open.clear()
    run.save(1, loss=5)
    link.held.wait()
    for step, loss in (2, 1), (3, 4), (4, 3):
        run.save(step, loss=loss)
    assert (steps(near), steps(far)) == ([1, 2, 4], [])  # what is being copied does not expire
    link.open.set()
    run.close()
    assert steps(near) == steps(far) == [2, 4]


def test_the_best_and_a_step_are_found_on_either_side(job, near):
    first = job(keep_last=2, **BEST)
    first.save(1, loss=1), first.save(2, loss=3), first.close()
    shutil.rmtree(near)
    second = job(keep_last=2, **BEST)
    second.restore()
    second.save(3, loss=2)
    assert [second.restore(which) for which in ("best", 2, "latest")] == [1, 2, 3]


def test_a_damaged_root_is_served_by_the_mirror_and_the_other_way_round(job, near, far):
    train(job(), 1, 2, 3)
    damage(near, 3), damage(far, 2)
    with pytest.warns(safeckpt.CorruptCheckpointWarning, match="scratch"):
        assert job().restore() == 3
    damage(far, 3)
    with pytest.warns(safeckpt.CorruptCheckpointWarning) as seen:
        assert job().restore() == 2
    assert len(seen) == 2


def test_damage_is_not_copied_and_pushes_nothing_out_of_the_mirror(job, near, far, link):
    run = job(keep_last=1)
    run.save(1), run.manager.wait()
    link.open.clear()
    run.save(2)
    link.held.wait()
    damage(near, 2)
    with pytest.warns(safeckpt.CheckpointWarning, match="damaged checkpoint is not mirrored"):
        link.open.set()
        with pytest.raises(safeckpt.CorruptCheckpointError, match="Save again"):
            run.manager.wait()
    assert steps(far) == [1]
    run.save(3), run.close()
    assert steps(near) == steps(far) == [3]


def test_a_stale_disk_gives_way_however_often_its_job_had_restarted(job, tmp_path, far, link):
    train(job(), 1)
    link.open.clear()
    for step in range(100, 105):
        restarted = job()
        restarted.restore()
        restarted.save(step)
        die(restarted)
    link.open.set()
    train(job(tmp_path / "other node"), 2)
    assert steps(far) == [1, 2]
    assert job().restore() == 2


def test_a_node_that_never_mirrored_and_its_replacement_are_one_run(job, tmp_path, link):
    link.open.clear()
    first = job()
    first.save(9), die(first)
    link.open.set()
    with pytest.warns(safeckpt.CheckpointWarning, match="has none of its checkpoints"):
        train(job(tmp_path / "other node"), 2)
    assert job().restore() == 2


def test_a_takeover_that_shows_in_the_mirror_stops_the_old_job(job, tmp_path, far):
    old = job()
    old.save(1), old.manager.wait()
    train(job(tmp_path / "other node"), 2)
    for call in (old.manager.wait, old.manager.save):
        with pytest.raises(safeckpt.ConflictError, match="started later has taken over"):
            call()
    assert steps(far) == [1, 2]


@pytest.mark.parametrize("earlier_mirror", [None, "another"])
def test_sides_that_hold_different_runs_are_refused(job, tmp_path, near, far, earlier_mirror):
    train(job(tmp_path / "other node"), 1)
    train(job(mirror=earlier_mirror and tmp_path / earlier_mirror), 7)
    with pytest.raises(safeckpt.ConflictError, match="different runs"):
        job().restore()
    assert (steps(near), steps(far)) == ([7], [1])


def test_a_reused_scratch_path_does_not_resume_another_mirrors_run(job, tmp_path):
    train(job(), 1)
    with pytest.raises(safeckpt.ConflictError, match=r"mirrored to .*durable.*root of its own"):
        job(mirror=tmp_path / "new experiment").restore()


def test_a_mirror_that_was_emptied_is_filled_again_with_a_warning(job, far):
    train(job(), 1)
    shutil.rmtree(far)
    with pytest.warns(safeckpt.CheckpointWarning, match="has lost this run's checkpoints"):
        train(job())
    assert steps(far) == [1]


def test_a_mirror_with_checkpoints_is_not_written_to_without_a_restore(job, tmp_path):
    train(job(), 1)
    with pytest.raises(safeckpt.ConflictError, match=r"durable holds checkpoints.*restore\(\)"):
        job(tmp_path / "other node").save(1)


@pytest.mark.filterwarnings("ignore:extra differed between the 2 ranks")
def test_a_run_of_the_first_release_gains_a_mirror(near, far):
    stored = Path(__file__).parents[1] / "compatibility/v1/sharded"
    shutil.copytree(stored, near)
    for _ in range(2):
        with safeckpt.CheckpointManager(near, model=torch.nn.Linear(2, 3), mirror=far) as ckpt:
            ckpt.restore()
            ckpt.step()
    assert steps(far) == [1, 2, 3]
    safeckpt.open_checkpoint(far, 1).verify()


def test_a_mirror_that_cannot_be_reached_is_never_taken_for_an_old_one(job, link):
    train(job(), 1)
    link.is_down = True
    with pytest.raises(OSError, match="Input/output"):
        job().restore()


def test_training_goes_through_ten_minutes_of_outage(job, far, link, monkeypatch, caplog):
    clock, run = Clock(monkeypatch), job(keep_last=1)
    run.save(1), run.manager.wait()
    link.is_down = True
    with pytest.warns(safeckpt.CheckpointWarning, match="is failing.*Training goes on") as seen:
        for step in range(2, 62):
            run.save(step)
            until(lambda: run.manager._checkpointer.writer.mirror.failure)
            clock.now += 10
        assert run.restore() == 61  # a rollback does not need it either
    assert len(seen) == 1 and 2 <= link.refused <= 20
    link.is_down = False
    with caplog.at_level(logging.INFO, "safeckpt"):
        run.close()
    assert steps(far) == [61] and "works again" in caplog.text


@pytest.mark.filterwarnings("ignore:The mirror")
def test_close_raises_while_the_mirror_is_down_and_can_be_called_again(job, far, link):
    run = job()
    run.manager.step()
    link.is_down = True
    run.save(1)
    with pytest.raises(OSError, match=r"latest state is only in .*scratch"):
        run.close()
    link.is_down = False
    run.close()
    assert steps(far) == [1]


def test_a_preemption_waits_for_the_mirror(job, far):
    seen = []
    looking = type(
        "Looking", (safeckpt.Callback,), {"on_preempt": lambda *_: seen.extend(steps(far))}
    )
    with pytest.raises(safeckpt.Preempted), job(callbacks=[looking()]).manager as ckpt:
        signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    assert seen == [1]


@pytest.mark.filterwarnings("ignore:The mirror")
def test_a_preemption_that_cannot_be_mirrored_says_so(job, near, link):
    with pytest.raises(OSError, match="is behind"), job().manager as ckpt:
        ckpt.step()
        link.is_down = True
        signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    assert steps(near) == [2]


def test_a_job_with_nothing_left_to_do_still_fills_the_mirror(job, far, link):
    link.open.clear()
    last = job()
    last.save(9), die(last)
    link.open.set()
    train(job())
    assert steps(far) == [9]


def test_an_integration_can_choose_from_the_mirror(job, near, far):
    train(job(), 1)
    shutil.rmtree(near)
    run = job()
    assert run.restore(choose(near, mirror=far)) == 1
    run.save(2), run.close()
    assert steps(far) == [1, 2]


AT_EXIT = """
import sys, time, safeckpt
from safeckpt.storage.local import LocalStore
write = LocalStore.write
LocalStore.write = lambda *arguments: time.sleep(0.1) or write(*arguments)
safeckpt.CheckpointManager(sys.argv[1], mirror=sys.argv[2]).async_save(7)
"""


def test_the_interpreter_waits_for_the_mirror_at_exit(near, far):
    subprocess.run([sys.executable, "-c", AT_EXIT, near, far], check=True)
    assert steps(far) == [7]


@pytest.mark.parametrize(
    ("root", "mirror", "message"),
    [("memory://run", "far", "must be a local path"), ("run", "./run/", "the root itself")],
)
def test_a_pair_that_cannot_work_is_refused_at_once(root, mirror, message):
    with pytest.raises(ValueError, match=message):
        safeckpt.CheckpointManager(root, mirror=mirror)
    assert not os.path.exists("run")


def test_the_manuals_example_resumes_without_its_scratch_disk(tmp_path, monkeypatch, far):
    monkeypatch.chdir(tmp_path)
    first = run_page("docs/mirror.md", mirror_url=far)
    shutil.rmtree("scratch")
    second = run_page("docs/mirror.md", mirror_url=far)
    assert torch.equal(first["model"][0].weight, second["model"][0].weight)
