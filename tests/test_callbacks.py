import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import safeckpt
from safeckpt import Callback, CheckpointManager

HOOKS = ["on_restore", "before_save", "on_save", "on_preempt"]


def steps(root):
    return [checkpoint.step for checkpoint in safeckpt.checkpoints(root)]


class Recorder(Callback):
    def __init__(self):
        self.events = []

    def on_restore(self, manager, checkpoint):
        self.events.append(("restored", checkpoint and checkpoint.step))

    def before_save(self, manager):
        manager.extra["noted"] = manager.global_step
        self.events.append(("saving", manager.global_step))

    def on_save(self, manager, checkpoint):
        assert threading.current_thread() is threading.main_thread()
        assert checkpoint.load("extra") == {"noted": checkpoint.step}
        self.events.append(("saved", checkpoint.step))

    def on_preempt(self, manager, signal):
        self.events.append(("preempted", signal.name))


def doing(hook, action):
    return type("Doing", (Callback,), {hook: lambda self, manager, *_: action(manager)})()


def fail(manager):
    raise ZeroDivisionError


@pytest.mark.parametrize("background", [False, True])
def test_each_event_comes_once_in_order_and_before_its_checkpoint_expires(tmp_path, background):
    recorder = Recorder()
    options = {"save_every": 2, "keep_last": 1, "background": background, "callbacks": [recorder]}
    with pytest.raises(safeckpt.Preempted), CheckpointManager(tmp_path, **options) as ckpt:
        ckpt.restore()
        for step in range(1, 9):
            if step == 5:
                signal.raise_signal(signal.SIGTERM)
            ckpt.step()
    with CheckpointManager(tmp_path, **options) as ckpt:
        ckpt.restore()
        ckpt.save(6)
        ckpt.step()

    def saves(*numbers):
        return [(event, number) for number in numbers for event in ("saving", "saved")]

    first = [("restored", None), *saves(2, 4, 5), ("preempted", "SIGTERM")]
    assert recorder.events == [*first, ("restored", 5), *saves(6, 7)]


@pytest.mark.parametrize("call", ["step", "save", "async_save", "wait", "close", "restore"])
def test_on_save_of_a_background_save_comes_in_the_next_call(tmp_path, call):
    ckpt = CheckpointManager(tmp_path, callbacks=(recorder := Recorder()))
    for _ in range(3):
        ckpt.step()
    ckpt.async_save().result()
    assert recorder.events == [("saving", 3)]
    getattr(ckpt, call)()
    assert recorder.events[1] == ("saved", 3)
    ckpt.close()


def test_a_signal_after_the_last_step_reaches_on_preempt(tmp_path):
    recorder = Recorder()
    with pytest.raises(safeckpt.Preempted), CheckpointManager(tmp_path, callbacks=[recorder]):
        signal.raise_signal(signal.SIGUSR1)
    assert recorder.events == [("saving", 0), ("saved", 0), ("preempted", "SIGUSR1")]


def test_what_callbacks_draw_is_undone(tmp_path):
    def draw(manager=None):
        return random.random(), np.random.rand(), torch.rand(()).item()

    def run(root, callbacks):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        ckpt, drawn = CheckpointManager(root, callbacks=callbacks), []
        for call in (ckpt.restore, ckpt.save, ckpt.async_save, ckpt.wait, ckpt.restore):
            call()
            drawn.append(draw())
        with pytest.raises(safeckpt.Preempted), ckpt:
            signal.raise_signal(signal.SIGTERM)
        return [*drawn, draw()]

    assert run(tmp_path / "a", [doing(hook, draw) for hook in HOOKS]) == run(tmp_path / "b", [])


@pytest.mark.parametrize("hook", HOOKS)
def test_an_exception_reaches_the_caller_after_the_other_callbacks(tmp_path, hook):
    recorder = Recorder()
    ckpt = CheckpointManager(tmp_path, callbacks=[doing(hook, fail), recorder])
    with pytest.raises(ZeroDivisionError), ckpt:
        ckpt.restore()
        signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    events = [("restored", None), ("saving", 1), ("saved", 1), ("preempted", "SIGTERM")]
    assert recorder.events == events[: {"on_restore": 1, "before_save": 2}.get(hook, 4)]
    assert steps(tmp_path) == ([1] if hook in ("on_save", "on_preempt") else [])


def test_a_failing_on_save_of_an_earlier_checkpoint_cancels_no_save(tmp_path):
    ckpt = CheckpointManager(tmp_path, callbacks=[doing("on_save", fail)])
    ckpt.async_save(1)
    with pytest.raises(ZeroDivisionError):
        ckpt.save(2)
    ckpt.close()
    assert steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("call", ["step", "save", "async_save", "restore", "close"])
def test_a_callback_may_not_drive_its_manager(tmp_path, call):
    callback = doing("on_restore", lambda manager: (manager.wait(), getattr(manager, call)()))
    ckpt = CheckpointManager(tmp_path, callbacks=[callback])
    with pytest.raises(RuntimeError, match=rf"called {call}\(\).*from the loop"):
        ckpt.restore()
    assert ckpt.save().step == 0


@pytest.mark.parametrize(
    ("given", "remedy"),
    [([Recorder], r"instance: Recorder\(\)"), ([print], "Derive your class"), ("wandb", "Derive")],
)
def test_what_is_no_callback_is_refused_at_once(tmp_path, given, remedy):
    with pytest.raises(TypeError, match=remedy):
        CheckpointManager(tmp_path, callbacks=given)


def test_a_change_to_extra_that_no_checkpoint_gets_is_warned_of(tmp_path):
    counting = doing("on_save", lambda manager: manager.extra.update(saves=1))
    with pytest.warns(safeckpt.CheckpointWarning, match="on_save has changed.*in before_save"):
        CheckpointManager(tmp_path, callbacks=[counting]).save()


def test_an_exit_in_an_earlier_on_save_does_not_cancel_the_preemptions_save(tmp_path):
    ckpt = CheckpointManager(tmp_path, callbacks=[doing("on_save", lambda _: sys.exit(0))])
    with pytest.raises(SystemExit), ckpt:
        ckpt.async_save().result()
        signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    assert steps(tmp_path) == [0, 1]


def test_a_wait_on_another_thread_leaves_on_save_to_the_training_thread(tmp_path):
    ckpt = CheckpointManager(tmp_path, callbacks=[recorder := Recorder()])
    future = ckpt.async_save()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ckpt.wait).result()
    assert future.done() and recorder.events == [("saving", 0)]
    ckpt.close()
    assert recorder.events[1:] == [("saved", 0)]


def test_ctrl_c_in_a_restore_does_not_skip_on_restore(tmp_path):
    pressing = SimpleNamespace(
        state_dict=dict, load_state_dict=lambda _: signal.raise_signal(signal.SIGINT)
    )
    ckpt = CheckpointManager(tmp_path, objects={"p": pressing}, callbacks=[recorder := Recorder()])
    ckpt.save()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ckpt.restore()
    signal.signal(signal.SIGINT, before)
    assert recorder.events[-1] == ("restored", 0)


def test_on_preempt_comes_once_if_the_script_catches_preempted(tmp_path):
    ckpt = CheckpointManager(tmp_path, callbacks=[recorder := Recorder()])
    with pytest.raises(safeckpt.Preempted), ckpt, pytest.raises(safeckpt.Preempted):
        signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    assert recorder.events.count(("preempted", "SIGTERM")) == 1


def test_state_that_before_save_makes_storable_passes_the_rehearsal(tmp_path):
    tidying = doing("before_save", lambda manager: manager.extra.clear())
    ckpt = CheckpointManager(tmp_path, save_every=3, callbacks=[tidying])
    ckpt.extra["hook"] = lambda: None
    for _ in range(3):
        ckpt.step()
    assert steps(tmp_path) == [3]
