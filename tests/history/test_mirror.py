"""Scores, pins and slimming on both sides of a mirror."""

import shutil
import time

from safeckpt.engine import keeper
from safeckpt.engine.mirror import target
from tests.history.support import BEST, Run, found, shapes


def saves(run, *steps):
    for step in steps:
        run.save(step)
        run.manager.wait()


def test_the_mirror_keeps_what_was_scored_or_pinned_in_the_root(tmp_path, place):
    run = Run(
        tmp_path / "near", place.options, mirror=place.url(), keep_last=2, keep_full=1, **BEST
    )
    saves(run, 1)
    found(tmp_path / "near")[1].add_metrics({"loss": 1})
    saves(run, 2)
    found(tmp_path / "near")[2].pin()
    saves(run, 3, 4, 5)
    run.close()
    assert shapes(tmp_path / "near") == shapes(place.url(), place.options) == "1s 2 4s 5"
    assert found(place.url(), place.options)[1].metrics == {"loss": 1}


def test_a_note_that_slimming_moves_under_the_copy_is_sent_later(near, far, monkeypatch):
    run, copy = Run(near, mirror=far, keep_last=3, **BEST), target.copy_notes
    saves(run, 1)
    with monkeypatch.context() as patch:
        patch.setattr(target, "copy_notes", lambda n, a, b: copy(n, (a[0], a[1] + "-gone"), b))
        found(near)[1].add_metrics({"loss": 1})
        saves(run, 2)
    saves(run, 3)
    run.close()
    assert found(far)[1].metrics == {"loss": 1}


def test_a_score_in_the_mirror_holds_there_and_counts_for_the_best(near, far):
    run = Run(near, mirror=far, keep_last=1, **BEST)
    saves(run, 1)
    found(far)[1].add_metrics({"loss": 1})
    saves(run, 2)
    found(near)[2].add_metrics({"loss": 2})
    assert run.restore("best") == 1
    run.close()


def test_what_awaits_the_mirror_stays_full(near, far, link):
    run = Run(near, mirror=far, keep_full=1)
    link.open.clear()
    run.save(1), run.save(2), run.save(3)
    assert shapes(near) == "1 2 3"
    link.open.set()
    run.close()
    assert shapes(near) == shapes(far) == "1s 2s 3"


def test_a_pin_that_the_mirror_saw_too_late_brings_the_checkpoint_back(near, far, link):
    for rule, root in (({"keep_last": 1}, "a"), ({"keep_full": 1}, "b")):
        run = Run(near / root, mirror=far / root, **rule)
        saves(run, 1)
        found(near / root)[1].pin()
        target = run.manager._checkpointer.writer.mirror.target
        target.send_notes = lambda kept, parting, committed: committed
        saves(run, 2)
        assert shapes(far / root) in ("2", "1s 2")
        del target.send_notes
        run.close()
        assert shapes(far / root) == "1 2"


def test_a_job_with_nothing_left_to_do_sends_late_notes(near, far):
    run = Run(near, mirror=far)
    saves(run, 1)
    run.close()
    found(near)[1].pin()
    run = Run(near, mirror=far)
    run.restore()
    run.close()
    assert found(far)[1].pinned


def test_notes_on_a_checkpoint_that_was_just_slimmed_reach_the_mirror(near, far):
    run = Run(near, mirror=far, keep_full=2, **BEST, keep_last=3)
    saves(run, 1, 2, 3)
    found(near)[1].add_metrics({"loss": 1}), found(near)[1].pin()
    run.close()
    assert (found(far)[1].metrics, found(far)[1].pinned) == ({"loss": 1}, True)


def test_a_note_that_makes_a_checkpoint_expire_reaches_the_mirror(near, far):
    run = Run(near, mirror=far, keep_last=2, **BEST)
    saves(run, 1, 2)
    found(near)[1].add_metrics({"loss": 1}), found(near)[2].add_metrics({"loss": 2})
    run.manager.wait()
    found(near)[1].add_metrics({"loss": 3})
    saves(run, 3), found(near)[3].pin(), saves(run, 4, 5), found(near)[3].unpin(), saves(run, 6)
    run.close()
    assert shapes(near) == shapes(far) == "2 5 6"


def test_an_average_leaves_out_what_a_dead_node_never_mirrored(tmp_path, near, far, cli):
    def job(root, *steps):
        run = Run(root, mirror=far)
        run.manager.restore()
        saves(run, *steps), run.close()

    job(near, 1, 2)
    shutil.rmtree(found(far)[2].path)
    job(tmp_path / "other", 3)
    job(near, 4)
    assert "steps 1, 4," in cli("export", near, tmp_path / "a.pt", "--average", 2).out


def test_what_waited_for_its_note_to_be_sent_is_gone_after_close(near, far, monkeypatch):
    run = Run(near, mirror=far, keep_last=2, keep_full=1, **BEST)
    saves(run, 1, 2)
    found(near)[2].add_metrics({"loss": 1}), found(near)[1].add_metrics({"loss": 2})
    slim = keeper.slim  # slowly, so that the note is sent meanwhile
    monkeypatch.setattr(keeper, "slim", lambda *given: time.sleep(0.1) or slim(*given))
    run.save(3), run.close()
    assert shapes(near) == shapes(far) == "2s 3"
