"""``tolerate_outage``, under a clock that the test controls."""

import errno
import signal

import pytest

import safeckpt
from safeckpt import CheckpointManager
from safeckpt.engine.save import Saver
from tests.mirror.support import Clock, Link, steps

FAILING = "Saves to .* are failing"


@pytest.fixture
def link(tmp_path, monkeypatch):
    return Link(tmp_path.resolve(), monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def run(ckpt, clock, seconds):
    """A step takes a second."""
    end = clock.now + seconds
    while clock.now < end:
        clock.now += 1
        ckpt.step()
        ckpt.wait()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("save_every", [50, "50s"])
def test_training_goes_through_ten_minutes_and_spends_a_tenth_on_retries(
    tmp_path, link, clock, monkeypatch, save_every, background
):
    save, failed = Saver.save, []

    def slow_to_fail(*arguments):
        if link.is_down:
            failed.append(clock.now)
            clock.now += 5
        return save(*arguments)

    monkeypatch.setattr(Saver, "save", slow_to_fail)
    options = {"save_every": save_every, "background": background, "tolerate_outage": "15min"}
    with CheckpointManager(tmp_path, **options) as ckpt:
        run(ckpt, clock, 60)
        link.is_down = True
        with pytest.warns(safeckpt.CheckpointWarning, match=FAILING) as seen:
            run(ckpt, clock, 600)
        assert len(seen) == 1 and len(failed) > 5
        assert 5 * (len(failed) - 1) <= (failed[-1] - failed[0]) / 10
        link.is_down = False
        run(ckpt, clock, 62)
        assert steps(tmp_path)[-1] > 550  # it did not wait for the end of the block
    assert steps(tmp_path)[-1] == ckpt.global_step


def test_the_error_comes_once_saves_have_failed_for_that_long(tmp_path, link, clock):
    ckpt = CheckpointManager(tmp_path, save_every=10, tolerate_outage="5min")
    for _ in range(2):  # a success in between starts the time anew
        run(ckpt, clock, 70)
        link.is_down = True
        with pytest.warns(safeckpt.CheckpointWarning, match=FAILING):
            run(ckpt, clock, 200)
        link.is_down = False
    link.is_down = True
    with pytest.raises(OSError, match="Input/output"):
        run(ckpt, clock, 180)
    assert ckpt.global_step > 340 + 300


def test_an_error_that_will_not_pass_is_raised_at_once(tmp_path, link, clock):
    ckpt = CheckpointManager(tmp_path, save_every=10, tolerate_outage="5min")
    run(ckpt, clock, 5)
    link.is_down, link.error = True, errno.EACCES
    with pytest.raises(PermissionError):
        run(ckpt, clock, 5)


@pytest.mark.parametrize("ending", ["save", "signal", "end of the block"])
@pytest.mark.parametrize("recovered", [False, True])
def test_saves_that_cannot_wait_are_always_tried_and_always_raise(
    tmp_path, link, clock, ending, recovered
):
    raised = None
    try:
        with CheckpointManager(tmp_path, save_every=3, tolerate_outage="1h") as ckpt:
            run(ckpt, clock, 2)
            link.is_down = True
            with pytest.warns(safeckpt.CheckpointWarning, match=FAILING):
                ckpt.step()
            link.is_down = not recovered
            if ending == "save":
                ckpt.save()
            elif ending == "signal":
                signal.raise_signal(signal.SIGTERM)
                ckpt.step()
    except (OSError, safeckpt.Preempted) as error:
        raised = error
    link.is_down = False
    assert isinstance(raised, OSError) != recovered
    assert steps(tmp_path) == ([ckpt.global_step] if recovered else [])


def test_an_outage_in_the_first_step_is_tolerated_too(tmp_path, link, clock, monkeypatch):
    ckpt = CheckpointManager(f"memory://{tmp_path}", save_every=3, tolerate_outage="1h")
    ckpt.restore()
    with monkeypatch.context() as patch:
        patch.setattr(type(ckpt._checkpointer.root.store), "write", down)
        with pytest.warns(safeckpt.CheckpointWarning, match="cannot be written"):
            ckpt.step()
    run(ckpt, clock, 2)
    assert steps(f"memory://{tmp_path}") == [3]


def down(*arguments):
    raise OSError(errno.EIO, "Gave up")


@pytest.mark.parametrize("value", [30, "30", "soon", "0s", True])
def test_a_limit_that_is_no_time_is_refused(tmp_path, value):
    with pytest.raises((TypeError, ValueError), match=r'tolerate_outage=.*"30min"'):
        CheckpointManager(tmp_path, tolerate_outage=value)
