"""TensorBoard's own readers see each step once."""

import itertools
import os
import pickle
from pathlib import Path

import pytest

import safeckpt

#: Whether a loop logs before ``step()`` or after it, and under which number.
HABITS = {
    "from 0": (True, 0),
    "from 1": (True, 1),
    "after": (False, 0),
    "after, from 0": (False, -1),
}


class Crash(Exception):
    pass


@pytest.fixture
def callback(tmp_path, monkeypatch):
    """Makes a job's callback. Files are read in the order of their names, which count seconds."""
    from safeckpt.integrations.tensorboard import TensorBoardCallback

    monkeypatch.chdir(tmp_path)
    made = []

    def make(where="logs"):
        for folder, _, names in os.walk("logs"):
            for number, name in enumerate(sorted(names)):
                os.rename(f"{folder}/{name}", f"{folder}/events.out.tfevents.{number:010d}")
        made.append(TensorBoardCallback(where() if callable(where) else where))
        return made[-1]

    yield make
    for each in made:
        each.writer.close()


def logged(tag="loss", folder="logs"):
    """Steps and values, on which both of TensorBoard's readers in Python agree."""
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    old = event_accumulator.EventAccumulator(folder).Reload()
    new = plugin_event_accumulator.EventAccumulator(folder).Reload()
    found = [(each.step, each.value) for each in old.Scalars(tag)]
    assert found == [(each.step, each.tensor_proto.float_val[0]) for each in new.Tensors(tag)]
    return found


def train(
    board, value, *, crash=None, habit="from 1", every=1, which="latest", start=None, more=()
):
    is_before, offset = HABITS[habit]

    def log():
        if not (step := ckpt.global_step + offset) % every:
            board.writer.add_scalar("loss", value, step)
            board.writer.add_scalar("rate", value, step)
            board.writer.add_scalars("both", {"a": value}, step)

    try:
        with safeckpt.CheckpointManager("root", save_every=4, callbacks=[board, *more]) as ckpt:
            ckpt.restore(which)
            ckpt.global_step = start or ckpt.global_step
            board.writer.add_text("note", "started")
            while ckpt.global_step < 12:
                if ckpt.global_step == crash:
                    raise Crash
                is_before and log()
                ckpt.step()
                is_before or log()
    except Crash:
        pass
    board.writer.close()


@pytest.mark.parametrize(("habit", "every"), [*itertools.product(HABITS, [1, 2, 3])])
def test_no_step_is_repeated_and_none_is_lost(callback, habit, every):
    for job, crash in enumerate([3, 7, 5, 11, None]):
        train(callback(), job, crash=crash, habit=habit, every=every)
    first = HABITS[habit][1] + (not HABITS[habit][0])
    values = [1] * 4 + [3] * 4 + [4] * 4
    expected = [pair for pair in enumerate(values, first) if not pair[0] % every]
    assert logged() == logged("rate") == logged("both", "logs/both_a") == expected


def test_what_was_logged_is_on_disk_when_the_checkpoint_is(callback):
    board = callback()
    ckpt = safeckpt.CheckpointManager("root", callbacks=board)
    for step in range(200):
        board.writer.add_scalar("loss", 1, step)
    ckpt.save()
    assert len(logged()) == 200


def test_testing_an_earlier_checkpoint_hides_nothing_and_training_from_it_does(callback):
    train(callback(), 0)
    board = callback()
    with safeckpt.CheckpointManager("root", callbacks=board) as ckpt:
        ckpt.restore(4)
        board.writer.add_scalar("test", 1, 4)
    board.writer.close()
    assert (logged(), logged("test")) == ([(step, 0) for step in range(1, 13)], [(4, 1)])
    train(callback(), 1, which=4, crash=6)
    assert logged() == [(1, 0), (2, 0), (3, 0), (4, 0), (5, 1), (6, 1)]


def test_taking_a_run_over_keeps_its_log_up_to_there(callback):
    earlier = callback().writer
    for step in range(1, 9):
        earlier.add_scalar("loss", 0, step)
    earlier.close()
    train(callback(), 1, start=6)
    assert logged() == [(step, step > 6) for step in range(1, 13)]


def test_it_takes_a_frameworks_writer_even_a_closed_one(callback):
    from torch.utils.tensorboard import SummaryWriter

    def closed():
        with SummaryWriter("elsewhere") as writer:
            writer.log_dir = "logs"
        return writer

    train(callback(closed), 0, crash=7)
    train(callback(closed), 1)
    assert logged() == [(step, step > 4) for step in range(1, 13)]


def test_other_ranks_write_nothing_and_it_can_be_sent_to_them(callback, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    train(pickle.loads(pickle.dumps(callback())), 0)
    assert os.listdir() == ["root"]


def test_bad_arguments_and_an_unknown_writer_are_refused_by_name(callback, monkeypatch):
    from torch.utils.tensorboard import SummaryWriter

    with pytest.raises(TypeError, match=r"takes a directory.*got a NoneType"):
        callback(None)
    board = callback()
    assert board.writer
    monkeypatch.delattr(SummaryWriter, "_get_file_writer")
    with pytest.raises(safeckpt.UnsupportedTypeError, match=r"has no SummaryWriter\._get_file_wr"):
        safeckpt.CheckpointManager("root", callbacks=board).restore()


@pytest.mark.parametrize("habit", HABITS)
def test_what_was_logged_at_the_restored_step_stays_beside_what_is_logged_again(callback, habit):
    class Scoring(safeckpt.Callback):
        def before_save(self, manager):
            board.writer.add_scalar("score", manager.global_step, manager.global_step)

        def on_restore(self, manager, checkpoint):
            board.writer.add_scalar("again", 0, manager.global_step)

    for crash in 6, 4, 7, None:
        board = callback()
        train(board, 0, crash=crash, habit=habit, more=[Scoring()])
        with open(max(Path("logs").glob("events*")), "ab") as file:
            file.write(b"torn")
    assert (logged("score")[:2], logged("again")) == ([(4, 4), (8, 8)], [(0, 0), (4, 0)])
    first = HABITS[habit][1] + (not HABITS[habit][0])
    assert logged() == logged("rate") == [(step, 0) for step in range(first, first + 12)]
