"""A mirror that fills up, rots, or is not the place that it was."""

import errno
import os
import shutil
import signal

import pytest

import safeckpt
from safeckpt.engine.mirror.target import Target
from safeckpt.storage.local import LocalStore
from tests.mirror.support import BEST, steps, train
from tests.storage.jobs import Job

WARNING = safeckpt.CheckpointWarning


def test_what_the_mirror_loses_is_warned_of_and_copied_again(job, far):
    run = job(keep_last=1, **BEST)
    run.save(1, loss=1), run.save(2, loss=2), run.close()
    run = job(keep_last=1, **BEST)
    run.restore(), run.manager.step()
    shutil.rmtree(far)
    with pytest.warns(WARNING, match="emptied or replaced"):
        run.save(3, loss=3), run.close()
    assert steps(far) == [1, 3]


def test_close_does_not_trust_an_earlier_copy(job, far):
    run = job()
    run.save(1), run.manager.wait()
    shutil.rmtree(next(far.glob("step-*")))
    with pytest.warns(WARNING, match="has lost its latest"):
        run.close()
    assert steps(far) == [1]


@pytest.mark.filterwarnings("ignore:The mirror")
def test_nothing_is_written_under_a_mount_that_has_dropped(job, far, monkeypatch):
    run = job()
    run.manager.step()
    away = far.rename(far.with_name("away"))
    with monkeypatch.context() as patch:
        patch.setattr(Target, "_device_now", lambda self: -1)
        run.save(2)
        with pytest.raises(OSError, match="no longer mounted"):
            run.close()
    away.rename(far)
    run.close()
    assert steps(far) == [2]


@pytest.mark.parametrize("side", ["root", "mirror"])
def test_a_run_that_is_mounted_after_the_restore_is_not_taken_over(tmp_path, near, far, side):
    train(Job(tmp_path / "real"), 100)
    run = Job(near, mirror=far) if side == "mirror" else Job(far)
    assert run.restore() is None
    (tmp_path / "real").rename(far)
    with pytest.raises(safeckpt.ConflictError, match="mounted late"):
        run.save(5), run.close()
    assert steps(far) == [100]


def test_a_restore_that_finds_this_runs_checkpoints_gone_says_so(near):
    run = Job(near)
    run.save(1)
    shutil.rmtree(near)
    with pytest.warns(WARNING, match="nothing was restored"):
        assert run.restore() is None


def test_a_job_that_forgets_the_mirror_is_told(job, near):
    train(job(), 1)
    with pytest.warns(WARNING, match="had the mirror .*durable"):
        train(Job(near), 2)


def room_for_two(directory, monkeypatch):
    make = LocalStore.write

    def limited(store, path, *arguments):
        if path.startswith(f"{directory}/step") and len(list(directory.glob("step-*"))) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        make(store, path, *arguments)

    monkeypatch.setattr(LocalStore, "write", limited)


@pytest.mark.filterwarnings("ignore:No checkpoint was found")
@pytest.mark.parametrize("killed", ["before retention", "in two uploads"])
def test_what_kills_left_does_not_fill_the_mirror_for_good(job, near, far, monkeypatch, killed):
    train(job(), 1, 2, 3)
    shutil.rmtree(near), shutil.rmtree(min(far.glob("step-*")))
    for manifest in far.glob("*/manifest.json") if killed == "in two uploads" else ():
        manifest.unlink()
    room_for_two(far, monkeypatch)
    train(job(keep_last=1), 4)
    assert steps(far) == [4]


def test_a_stale_root_that_is_full_makes_room(job, tmp_path, near, monkeypatch):
    train(job(), 1, 2)
    train(job(tmp_path / "other node"), 3)
    room_for_two(near, monkeypatch)
    train(job(keep_last=1), 4)
    assert steps(near) == [4]


def frozen_files(root):
    return sorted(root.glob("*/*-frozen-*"))


def test_an_incremental_run_links_in_the_mirror_but_never_to_damage(job, far):
    run = job(keep_last=3, incremental=True)
    for step in range(1, 7):
        run.save(step), run.manager.wait()
        for file in frozen_files(far) if step == 2 else ():
            file.write_bytes(file.read_bytes()[:-1] + b"?")
    first, second, third = (file.stat().st_ino for file in frozen_files(far))
    assert first == third != second
    for checkpoint in safeckpt.checkpoints(far):
        checkpoint.verify()


def test_skipped_saves_do_not_make_the_latest_share_bytes_with_its_fallback(job, far, link):
    run = job(keep_last=2, incremental=True)
    uploader = run.manager._checkpointer.writer.mirror
    offer = uploader.offer
    run.manager._checkpointer.writer.keeper._spare = lambda kept, _: offer(
        [each for each in kept if each.step % 2]
    )
    for step in range(1, 6):
        run.save(step), run.manager.wait()
    assert steps(far) == [3, 5] and not os.path.samefile(*frozen_files(far))


@pytest.mark.parametrize("missing", [1, 9])
def test_a_finished_job_fills_the_mirror_whatever_it_restored_last(job, far, missing):
    first = job(keep_last=1, **BEST)
    first.save(1, loss=1), first.save(9, loss=2), first.close()
    shutil.rmtree(next(far.glob(f"step-{missing:09d}-*")))
    second = job(keep_last=1, **BEST)
    assert (second.restore(), second.restore("best")) == (9, 1)
    second.close()
    assert steps(far) == [1, 9]


def test_a_preemption_names_the_best_that_it_leaves_behind(job, link, monkeypatch):
    run, receive = job(keep_last=1, **BEST), Target.receive

    def slow_for_the_best(target, name, *arguments):
        if name.step == 1:
            raise OSError(errno.EIO, "Input/output error")
        receive(target, name, *arguments)

    monkeypatch.setattr(Target, "receive", slow_for_the_best)
    with pytest.warns(WARNING) as seen, pytest.raises(safeckpt.Preempted), run.manager as ckpt:
        run.save(1, loss=1)
        signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    assert any("not yet those of steps 1," in str(each.message) for each in seen)


def test_a_checkpoint_whose_killed_upload_was_swept_is_still_copied(job, far):
    train(job(), 1, 2, 3)
    for manifest in sorted(far.glob("*/manifest.json"))[1:]:
        manifest.unlink()
    train(job())
    assert steps(far) == [1, 2, 3]
