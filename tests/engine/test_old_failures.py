"""A background save has failed, and the storage is healthy again: save first, then report."""

import signal

import pytest

import safeckpt
from safeckpt import CheckpointManager


@pytest.fixture
def failed(tmp_path, full_disk):
    def build(**options):
        ckpt = CheckpointManager(tmp_path, **options)
        ckpt.step()
        assert isinstance(ckpt.async_save().exception(), OSError)
        full_disk.undo()
        return ckpt

    return build


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("call", "step"), [("save", 1), ("async_save", 1), ("step", 2)])
def test_a_later_save_is_made_and_the_failure_raised_once(tmp_path, failed, call, step, background):
    ckpt = failed(save_every=2, background=background)
    with pytest.raises(OSError, match="No space"):
        getattr(ckpt, call)()
    ckpt.close()
    assert safeckpt.open_checkpoint(tmp_path).step == step


def test_the_last_save_is_made(tmp_path, failed):
    with pytest.raises(OSError, match="No space"), failed():
        pass
    assert safeckpt.open_checkpoint(tmp_path).step == 1


@pytest.mark.parametrize(("call", "step"), [("step", 2), ("async_save", 1), ("__hash__", 1)])
def test_a_preemption_saves_warns_and_keeps_its_exit_status(tmp_path, failed, call, step):
    with (
        pytest.warns(safeckpt.CheckpointWarning, match="failed before the preemption.*No space"),
        pytest.raises(safeckpt.Preempted) as stopped,
        failed() as ckpt,
    ):
        signal.raise_signal(signal.SIGTERM)
        getattr(ckpt, call)()
    assert (stopped.value.code, safeckpt.open_checkpoint(tmp_path).step) == (143, step)


def test_of_two_failures_the_new_one_is_raised_and_the_old_one_logged(tmp_path, full_disk, caplog):
    ckpt = CheckpointManager(tmp_path)
    old = ckpt.async_save().exception()
    with pytest.raises(OSError, match="No space") as new:
        ckpt.save()
    assert new.value is not old and caplog.records[0].exc_info[1] is old
    full_disk.undo()
    assert ckpt.save() == safeckpt.open_checkpoint(tmp_path)
