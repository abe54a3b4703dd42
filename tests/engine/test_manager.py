import datetime
import logging
import math
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch

import safeckpt
from safeckpt import CheckpointManager


def steps(root):
    return [checkpoint.step for checkpoint in safeckpt.checkpoints(root)]


def run(manager, count):
    for _ in range(count):
        manager.step()


@pytest.mark.parametrize("background", [False, True])
def test_saves_come_every_so_many_steps_and_at_a_clean_exit(tmp_path, background):
    with CheckpointManager(tmp_path, save_every=3, background=background) as manager:
        assert manager.restore() is None
        run(manager, 7)
    with CheckpointManager(tmp_path, save_every="3", background=background) as manager:
        assert manager.restore().step == manager.global_step == 7
        run(manager, 2)
    assert steps(tmp_path) == [3, 6, 7, 9]


def test_a_clean_exit_saves_what_changed_after_the_last_steps_save(tmp_path):
    weight = torch.zeros(1)
    with CheckpointManager(tmp_path, objects={"weight": weight}, save_every=2) as manager:
        run(manager, 2)
        weight += 1
    assert [c.load("weight").item() for c in safeckpt.checkpoints(tmp_path)] == [0, 1]


def test_no_exit_save_after_a_save_a_restore_or_an_exception(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.step()
        manager.save()
        manager.extra["later"] = 1
    with CheckpointManager(tmp_path) as manager:
        manager.restore()
        manager.step()
        manager.restore()
    with pytest.raises(ZeroDivisionError), CheckpointManager(tmp_path) as manager:
        manager.restore()
        manager.step()
        raise ZeroDivisionError
    assert steps(tmp_path) == [1]


def test_saves_come_by_the_clock(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    manager = CheckpointManager(tmp_path, save_every="10 min")
    for now in range(240, 2000, 240):  # noqa: B007
        manager.step()
    assert steps(tmp_path) == [3, 6]


def test_the_later_save_of_a_step_is_the_latest(tmp_path):
    manager = CheckpointManager(tmp_path)
    for value, step in enumerate([np.int64(9), 5, 5]):
        manager.extra["value"] = value
        manager.save(step)
    assert steps(tmp_path) == [9, 5, 5]
    for which, value in [(9, 0), (5, 2), ("9", 0), ("latest", 2)]:
        manager.restore(which)
        assert manager.extra == {"value": value}


def test_a_checkpoint_tells_its_facts(tmp_path):
    before = datetime.datetime.now(datetime.timezone.utc)
    manager = CheckpointManager(tmp_path, config={"lr": 0.1})
    loss = torch.ones(1, requires_grad=True) * 0.5
    saved = manager.save(4, metrics={"loss": loss, "top": np.float32(2), "bad": math.nan})
    for checkpoint in (saved, safeckpt.open_checkpoint(tmp_path), *safeckpt.checkpoints(tmp_path)):
        assert checkpoint == saved and Path(checkpoint.path).parent == tmp_path
        assert repr(checkpoint.metrics) == "{'loss': 0.5, 'top': 2.0, 'bad': nan}"
        assert (checkpoint.step, checkpoint.config) == (4, {"lr": 0.1})
        assert before <= checkpoint.created == saved.created
        assert checkpoint.load().keys() == {"extra", "rng"}
    with pytest.raises(AttributeError):
        saved.step = 5
    with pytest.raises(safeckpt.CheckpointNotFoundError, match="It has: extra, rng"):
        saved.load("model")


def test_best_is_found_in_another_process_without_the_monitor(tmp_path):
    manager = CheckpointManager(tmp_path, monitor="loss", mode="min")
    for step, loss in enumerate([3.0, 1.0, math.nan, 2.0]):
        manager.save(step, metrics={"loss": loss})
    assert safeckpt.open_checkpoint(tmp_path, "best").step == 1
    assert CheckpointManager(tmp_path).restore("best").step == 1


def test_only_the_latest_of_an_empty_root_is_none(tmp_path):
    manager = CheckpointManager(tmp_path / "new", monitor="loss", mode="min")
    assert manager.restore() is None and not (tmp_path / "new").exists()
    for which in ("best", 3, tmp_path / "other", "lastest"):
        with pytest.raises(safeckpt.CheckpointNotFoundError):
            manager.restore(which)
    with pytest.raises(safeckpt.CheckpointNotFoundError):
        safeckpt.open_checkpoint(tmp_path / "new")
    assert safeckpt.checkpoints(tmp_path / "new") == []


def test_a_root_holds_one_run(tmp_path):
    other = CheckpointManager(tmp_path / "other").save(50)
    CheckpointManager(tmp_path / "root").save(1)
    manager = CheckpointManager(tmp_path / "root")
    manager.restore(other)
    for write in (manager.step, manager.save, manager.async_save):
        with pytest.raises(safeckpt.ConflictError, match=r"Call restore\(\)"):
            write()
    manager.restore()
    manager.restore(other, skip="global_step")
    assert manager.save().step == 1


def test_a_checkpoints_path_as_the_root_is_refused_by_name(tmp_path):
    path = CheckpointManager(tmp_path / "root").save().path
    copy = shutil.copytree(path, tmp_path / "copy")
    for root in (path, path + "/", copy):
        with pytest.raises(ValueError, match="is one checkpoint"):
            CheckpointManager(root).restore()
        assert len(safeckpt.checkpoints(root)) == 1


def test_a_users_own_manifest_does_not_make_a_root_a_checkpoint(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    manager = CheckpointManager(tmp_path)
    assert manager.restore() is None
    assert manager.save() == safeckpt.open_checkpoint(tmp_path)


def test_a_closed_manager_can_still_restore(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(3)
        manager.save(4)
    assert manager.restore(3).step == manager.global_step == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.save(-1), "from 0"),
        (lambda m: m.save(1.5), "whole number"),
        (lambda m: m.save({"loss": 1}), "metrics="),
        (lambda m: m.save(metrics={"loss": [1, 2]}), r"metrics\['loss'\]"),
        (lambda m: m.save(metrics=0.5), "Pass a dict"),
        (lambda m: m.restore(skip=True), "Pass names"),
        (lambda m: m.restore(new_hyperparameters="false"), "True or False"),
        (lambda m: CheckpointManager("r", allow_nonfinite="false"), "True or False"),
        (lambda m: CheckpointManager(Path("s3://bucket") / "run"), "lost a slash"),
        (lambda m: CheckpointManager(" s3://bucket/run"), "gained a space"),
        (lambda m: m.restore(None), '"latest", "best"'),
        (lambda m: setattr(m, "extra", []), "must be a dict"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_saved(tmp_path, call, message):
    manager = CheckpointManager(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        call(manager)
    assert (steps(tmp_path), manager.global_step) == ([], 0)


def test_the_safetensors_package_opens_every_tensor_file(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6)))
    model.register_buffer("odd", torch.ones(3, dtype=torch.bool))
    manager = CheckpointManager(tmp_path, objects={"É/Net": model, "é_net": torch.nn.LSTM(1, 1)})
    manager.extra.update(wide=torch.ones(2, dtype=torch.complex128), text=np.array(["a"]))
    files, found = list(Path(manager.save().path).glob("*.safetensors")), {}
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            found |= {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    assert len(files) == 3
    assert all(torch.equal(found[f"É/Net/{k}"], v) for k, v in model.state_dict().items())


@pytest.mark.parametrize("save", ["save", "async_save"])
def test_each_save_logs_its_size_time_and_stall(tmp_path, caplog, save):
    manager = CheckpointManager(tmp_path, objects={"w": torch.ones(500_000)})
    with caplog.at_level(logging.INFO, "safeckpt"):
        getattr(manager, save)()
        manager.wait()
    (line,) = caplog.messages
    assert re.fullmatch(r"Saved \S+: 2\.0 MB in [\d.]+ s, stall [\d.]+ s", line)


@pytest.mark.parametrize(
    ("progress", "terminal", "delay", "shown"),
    [(True, False, 9, True), (False, True, 0, False)]
    + [(None, *case) for case in [(False, 0, False), (True, 0, True), (True, 600, False)]],
)
def test_a_bar_shows_for_long_work_on_a_terminal(
    tmp_path, capsys, monkeypatch, progress, terminal, delay, shown
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setattr("safeckpt.progress._DELAY_SECONDS", delay)
    manager = CheckpointManager(tmp_path, progress=progress)
    manager.save()
    manager.restore()
    output = capsys.readouterr().err
    assert ("Saving" in output, "Loading" in output) == (shown, shown)


def test_a_checkpoint_once_found_corrupt_never_counts_for_retention(tmp_path):
    manager = CheckpointManager(tmp_path, keep_last=2)
    manager.save(20)
    Path(manager.save(30).path, "state-00000.safetensors").unlink()
    with pytest.warns(safeckpt.CorruptCheckpointWarning):
        manager.restore()
    manager.restore(20)
    manager.save(40)
    assert steps(tmp_path) == [20, 40]


def test_a_signal_after_restoring_the_best_does_not_roll_the_run_back(tmp_path):
    manager = CheckpointManager(tmp_path, monitor="loss", mode="min")
    with pytest.raises(safeckpt.Preempted), manager:
        manager.save(1, metrics={"loss": 1})
        manager.save(100, metrics={"loss": 2})
        manager.restore("best")
        signal.raise_signal(signal.SIGTERM)
    assert steps(tmp_path) == [1, 100]


def test_a_signal_saves_a_loop_that_has_not_called_step(tmp_path):
    CheckpointManager(tmp_path, objects={"w": (w := torch.zeros(1, requires_grad=True))}).save()
    optimizer = torch.optim.SGD([w], lr=1)
    manager = CheckpointManager(tmp_path, optimizer=optimizer, objects={"w": w})
    with pytest.raises(safeckpt.Preempted), manager:
        manager.restore(skip="optimizer")
        w.sum().backward()
        optimizer.step()
        signal.raise_signal(signal.SIGTERM)
    assert safeckpt.open_checkpoint(tmp_path).load("w").item() == -1


def test_outside_the_block_an_earlier_signal_stops_nothing(tmp_path):
    with pytest.raises(safeckpt.Preempted), CheckpointManager(tmp_path) as manager:
        signal.raise_signal(signal.SIGTERM)
        manager.step()
    manager.step()
    assert manager.preempted and manager.save().step == 2


def test_metrics_without_the_monitor_are_logged(tmp_path, caplog):
    manager = CheckpointManager(tmp_path, monitor="val_loss", mode="min")
    with pytest.warns(safeckpt.CheckpointWarning, match="nearest name"):
        manager.save(metrics={"val/loss": 1})
    assert "lack the monitor 'val_loss'" in caplog.text


def test_very_deep_extra_is_refused_by_name(tmp_path):
    manager = CheckpointManager(tmp_path)
    for _ in range(2000):
        manager.extra = {"inner": manager.extra}
    with pytest.raises(safeckpt.UnsupportedTypeError, match="flatten it"):
        manager.save()


def test_a_tensor_given_as_the_step_is_not_counted_up_in_place(tmp_path):
    manager, count = CheckpointManager(tmp_path), torch.tensor(5)
    manager.global_step = count
    manager.step()
    assert (count, manager.save().step) == (5, 6)
