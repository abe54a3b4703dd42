import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import safeckpt
from safeckpt import CheckpointManager
from tests.format.support import assert_identical
from tests.format.test_codec import DTYPES, VIEWS, random_tensor


def test_the_checkpoint_holds_the_state_at_the_call(tmp_path, gate):
    model = torch.nn.Linear(2, 2)
    manager = CheckpointManager(tmp_path, model=model)
    manager.extra.update(log=[1], array=np.zeros(3), blob=bytearray(9000))
    bias = model.bias.detach().clone()
    future = manager.async_save(5, metrics={"loss": 1.0})
    model.bias.data.fill_(torch.nan)
    manager.extra["log"].append(2)
    manager.extra["array"] += 1
    manager.extra["blob"][0] = 1
    manager.step()
    assert not future.done() and not future.cancel() and safeckpt.checkpoints(tmp_path) == []
    gate.set()
    stored = future.result().load()
    assert future.result().step == 5 and torch.equal(stored["model"]["bias"], bias)
    assert_identical(stored["extra"], {"log": [1], "array": np.zeros(3), "blob": bytearray(9000)})


def test_every_dtype_and_view_survives_the_copy(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.extra["dtypes"] = [random_tensor(d, s) for d in DTYPES for s in [(), (0,), (3, 2)]]
    manager.extra["views"] = [
        v(torch.randn(3, 4, 5, 6, dtype=torch.cfloat)) for v in VIEWS.values()
    ]
    with torch.inference_mode():
        manager.async_save()
    assert_identical(manager.async_save().result().load("extra"), manager.extra)


def test_a_slow_store_delays_the_next_save(tmp_path, gate):
    weight = torch.zeros(4)
    manager = CheckpointManager(tmp_path, objects={"weight": weight})
    first = manager.async_save(1)
    weight += 1
    threading.Timer(0.2, gate.set).start()
    second = manager.async_save(2)
    assert first.done()
    assert [f.result().load("weight")[0].item() for f in (first, second)] == [0, 1]


def test_a_state_that_grows_and_shrinks_is_saved_whole(tmp_path):
    manager = CheckpointManager(tmp_path)
    for size in (10, 1_000_000, 5):
        manager.extra["buffer"] = torch.rand(size)
        stored = manager.async_save().result().load("extra")
        assert torch.equal(stored["buffer"], manager.extra["buffer"])


@pytest.mark.parametrize("call", ["step", "save", "async_save", "wait", "close", "restore"])
def test_a_failure_is_raised_once_by_the_next_call(tmp_path, full_disk, call):
    manager = CheckpointManager(tmp_path)
    assert isinstance(manager.async_save().exception(), OSError)
    full_disk.undo()
    with pytest.raises(OSError, match="No space"):
        getattr(manager, call)()
    assert manager.save() == safeckpt.open_checkpoint(tmp_path)


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_is_raised_at_the_end_of_the_block(tmp_path, full_disk, error):
    with pytest.raises(OSError, match="No space"), CheckpointManager(tmp_path) as manager:
        manager.async_save().exception()
        if error:
            raise error


def test_the_guard_runs_off_the_training_thread_and_commits_nothing(tmp_path):
    model = torch.nn.Linear(2, 2)
    model.bias.data[0] = torch.nan
    manager = CheckpointManager(tmp_path, model=model)
    manager.async_save()
    with pytest.raises(safeckpt.NonFiniteError, match="model/bias"):
        manager.close()
    assert safeckpt.checkpoints(tmp_path) == []


def test_loader_workers_may_fork_during_a_save(tmp_path, gate):
    weight = torch.rand(1_000_000)
    loader = safeckpt.DataLoader(range(8), batch_size=2, num_workers=2)
    manager = CheckpointManager(tmp_path, loader=loader, objects={"weight": weight})
    future = manager.async_save()
    assert torch.cat(list(loader)).tolist() == list(range(8))
    workers = iter(loader)
    gate.set()
    assert torch.equal(future.result().load("weight"), weight)
    assert len(list(workers)) == 4


AT_EXIT = """
import atexit, sys, time, safeckpt
from safeckpt.storage.local import LocalStore

def slow(*arguments, write=LocalStore.write):
    time.sleep(0.3)
    if sys.argv[2] == "fail":
        raise OSError("the disk is gone")
    write(*arguments)

LocalStore.write = slow
atexit.register(print, "other handlers ran")
safeckpt.CheckpointManager(sys.argv[1]).async_save(7)
"""


@pytest.mark.parametrize(("outcome", "status", "steps"), [("work", 0, [7]), ("fail", 1, [])])
def test_the_interpreter_waits_at_exit_and_reports_a_failure(tmp_path, outcome, status, steps):
    command = [sys.executable, "-c", AT_EXIT, tmp_path, outcome]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "other handlers ran\n")
    assert ("the disk is gone" in result.stderr) == bool(status)
    assert [checkpoint.step for checkpoint in safeckpt.checkpoints(tmp_path)] == steps


def test_steps_whose_save_failed_are_saved_at_a_clean_exit(tmp_path, full_disk):
    with CheckpointManager(tmp_path) as manager:
        manager.step()
        manager.async_save()
        with pytest.raises(OSError, match="No space"):
            manager.wait()
        full_disk.undo()
    assert safeckpt.open_checkpoint(tmp_path).step == 1


def test_a_dtype_that_torch_cannot_copy_is_saved(tmp_path):
    packed = torch.arange(4, dtype=torch.uint8)
    manager = CheckpointManager(tmp_path)
    manager.extra["packed"] = packed.view(torch.uint4)
    back = manager.async_save().result().load("extra")["packed"]
    assert back.dtype is torch.uint4 and torch.equal(back.view(torch.uint8), packed)


def test_a_step_does_not_wait_for_a_done_callback(tmp_path, gate):
    manager, stepped, called = CheckpointManager(tmp_path), threading.Event(), threading.Event()
    outcome = []
    manager.async_save().add_done_callback(
        lambda _: (called.set(), outcome.append(stepped.wait(30)))
    )
    gate.set()
    called.wait()
    manager.step()
    stepped.set()
    manager.wait()
    assert outcome == [True]
