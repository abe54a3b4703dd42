"""After Ctrl-C at any point of any call, checkpoints hold their own steps and the run goes on."""

import contextlib
import itertools
import os
import signal
import sys
import threading

import pytest
import torch

import safeckpt
from safeckpt import CheckpointManager

PACKAGE = os.path.dirname(safeckpt.__file__) + os.sep
#: Here every point is tried, and in each other module the first.
CLOSELY = tuple(
    PACKAGE + name
    for name in (
        "manager",
        "interrupts",
        "engine/background",
        "engine/checkpointer",
        "state/restore",
    )
)


@pytest.fixture(autouse=True)
def quick_disk_and_pythons_handler(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


class Run:
    """Every value of its state equals the step."""

    def __init__(self, root, **options):
        self.root, self.inner = root, torch.nn.Linear(2, 2, bias=False)
        self.model = torch.nn.Sequential(torch.nn.DataParallel(self.inner))
        self.tensor = torch.zeros(2)
        self.ckpt = CheckpointManager(root, model=self.model, objects={"t": self.tensor}, **options)

    def train(self):
        step = self.ckpt.global_step + 1
        self.inner.weight.data.fill_(step), self.tensor.fill_(step)
        self.ckpt.extra["step"] = step

    def step(self):
        self.train()
        self.ckpt.step()

    def check(self):
        assert isinstance(self.model[0], torch.nn.DataParallel)
        found = safeckpt.checkpoints(self.root)
        for checkpoint in found:
            state = checkpoint.load()
            values = [*state["model"]["0.weight"].flatten(), *state["t"], state["extra"]["step"]]
            assert set(map(float, values)) == {checkpoint.step}
        return [checkpoint.step for checkpoint in found]


def interrupted(call, tried):
    """Sends SIGINT at a new one of the points at which Python looks for signals, if one is left."""
    came = []

    def profile(frame, event, argument):
        name = frame.f_code.co_filename
        if event not in ("call", "c_return") or not name.startswith(PACKAGE):
            return
        place = (name, frame.f_code.co_name, frame.f_lasti) if name.startswith(CLOSELY) else name
        if place not in tried:
            tried.add(place)
            came.append(place)
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)
    return bool(came)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["step", "save", "async_save", "wait", "close", "restore", "exit"])
def test_ctrl_c_at_any_point_mixes_no_steps_and_loses_no_save(tmp_path, call):
    tried = set()
    for point in itertools.count():
        run = Run(tmp_path / str(point), save_every=2, background=True, signals=None)
        ckpt = run.ckpt
        run.step()
        ckpt.async_save()
        action = getattr(ckpt, call, None) or (lambda ckpt=ckpt: ckpt.__exit__(None, None, None))
        if call in ("step", "restore", "exit"):
            run.train()
            ckpt.global_step = 1 if call == "step" else 2
        came = interrupted(action, tried)
        if call == "step":
            ckpt.global_step = 2  # Ctrl-C may have come before it counted
        ckpt.save()
        run.step()
        ckpt.async_save()
        ckpt.close()
        found = run.check()
        assert (found[0], found[-1]) == (1, ckpt.global_step)
        if not came:
            break
    assert point > 5


def test_ctrl_c_in_the_wait_for_a_slow_save_does_not_free_its_buffers(tmp_path, gate):
    run = Run(tmp_path, save_every=1, background=True)
    run.step()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run.step()
    threading.Timer(0.3, gate.set).start()
    run.step()
    run.ckpt.close()
    assert run.check() == [1, 3]


def test_ctrl_c_that_leaves_a_block_without_handlers_waits_for_the_save(tmp_path, gate):
    run = Run(tmp_path, save_every=1, background=True, signals=None)
    with pytest.raises(KeyboardInterrupt), run.ckpt:
        run.step()
        threading.Timer(0.2, gate.set).start()
        raise KeyboardInterrupt
    assert run.check() == [1]


def test_a_restore_that_is_broken_off_must_be_repeated_before_any_save(tmp_path):
    class Impatient:
        presses = 2

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            while self.presses:
                self.presses -= 1
                signal.raise_signal(signal.SIGINT)

    ckpt = CheckpointManager(tmp_path, objects={"user": Impatient()}, signals=None)
    ckpt.save()
    ckpt.step()
    with ckpt:
        with pytest.raises(KeyboardInterrupt):
            ckpt.restore()
        for call in (ckpt.step, ckpt.save, ckpt.async_save):
            with pytest.raises(safeckpt.MismatchError, match=r"interrupted.*restore\(\) again"):
                call()
    assert len(safeckpt.checkpoints(tmp_path)) == 1
    ckpt.restore()
    assert ckpt.save().step == 0
