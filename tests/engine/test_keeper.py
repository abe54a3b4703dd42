"""A run never starts over in silence, and never gets stuck on what lies in its root."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import safeckpt
from safeckpt.cli import main
from safeckpt.storage.local import LocalStore
from tests.storage.jobs import Job


def steps(root):
    return [each.step for each in safeckpt.checkpoints(root)]


def saved(root, *numbers, **options):
    job = Job(root, **options)
    job.restore()
    paths = [Path(job.save(step).path) for step in numbers]
    job.close()
    return paths


def unmount(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to("/not/mounted")


def as_text(path):
    shutil.rmtree(path)
    path.write_text("/scratch/run")


UNUSABLE = {
    "a link": unmount,
    "links inside": lambda path: [unmount(file) for file in path.iterdir()],
    "a link copied as text": as_text,
    "rsync": lambda path: (path / "manifest.json").rename(path / ".manifest.json.Xy12Ab"),
    "gzip": lambda path: (path / "manifest.json").rename(path / "manifest.json.gz"),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_root_whose_checkpoints_are_all_unusable_raises_and_names_them(tmp_path, kind):
    (path,) = saved(tmp_path, 1)
    UNUSABLE[kind](path)
    with pytest.raises(OSError, match=f"(?s)none can be used.*{path.name}") as raised:
        Job(tmp_path).restore()
    assert not isinstance(raised.value, FileNotFoundError)


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_newer_checkpoint_is_warned_of_and_never_deleted(tmp_path, kind, capsys):
    _, path = saved(tmp_path, 1, 2)
    UNUSABLE[kind](path)
    before = path.is_dir() and sorted(os.listdir(path))
    with pytest.warns(safeckpt.CorruptCheckpointWarning, match=path.name):
        saved(tmp_path, 3, 4, keep_last=1)
    saved(tmp_path, 5, keep_last=1)
    assert main(["prune", str(tmp_path), "--keep-last", "1", "--yes"]) == 0
    assert path.name in capsys.readouterr().err
    assert os.path.lexists(path) and (path.is_dir() and sorted(os.listdir(path))) == before


def nest(path):
    (path.parent / "run").mkdir()
    path.rename(path.parent / "run" / path.name)


@pytest.mark.parametrize(
    "mishap",
    [
        lambda path: path.rename(f"{path} (copy)"),
        lambda path: path.rename(path.with_name("best")),
        lambda path: (shutil.make_archive(path, "tar", path), shutil.rmtree(path)),
        lambda path: (path / "manifest.json").unlink(),
        nest,
    ],
    ids=["copy", "renamed", "packed", "no manifest", "nested"],
)
def test_what_a_copy_or_a_rename_left_is_warned_of_and_stays(tmp_path, mishap):
    mishap(saved(tmp_path, 1, 2, keep_last=1)[-1])
    before = set(tmp_path.rglob("*"))
    with pytest.warns(safeckpt.CheckpointWarning, match=f"(?s)does not look new.*{tmp_path}/"):
        saved(tmp_path, 1, 2, keep_last=1)
    assert before <= set(tmp_path.rglob("*"))


@pytest.mark.parametrize("below", ["", "deeper/run"])
def test_a_root_behind_a_broken_link_is_warned_of(tmp_path, below):
    (tmp_path / "runs").symlink_to(tmp_path / "scratch/runs")
    with pytest.warns(safeckpt.CheckpointWarning, match="runs is a link to .* not there"):
        assert Job(tmp_path / "runs" / below).restore() is None


def test_a_new_root_with_the_users_files_gives_no_warning(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/events").touch(), (tmp_path / "config.yaml").touch()
    assert Job(tmp_path).restore() is None


@pytest.mark.parametrize(
    ("lost", "what"), [([0, 1], "latest.*best"), ([0], "best"), ([1], "latest")]
)
def test_checkpoints_that_vanish_in_mid_run_give_one_warning(tmp_path, lost, what):
    job = Job(tmp_path, keep_last=1, keep_best=1, monitor="loss", mode="min")
    paths = [job.save(1, loss=1).path, job.save(2, loss=2).path]
    for index in lost:
        shutil.rmtree(paths[index])
    with pytest.warns(safeckpt.CheckpointWarning, match=f"has lost its {what}"):
        job.save(3, loss=3)
    assert job.save(4, loss=4).step == 4


@pytest.fixture
def quota(tmp_path, monkeypatch):
    """Sets a limit, in bytes, on what the root may hold."""
    write, limit = LocalStore.write, [float("inf")]

    def limited(store, path, size, content):
        if used(tmp_path) + size > limit[0]:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        write(store, path, size, content)

    monkeypatch.setattr(LocalStore, "threads", 1)
    monkeypatch.setattr(LocalStore, "write", limited)
    return lambda size: limit.__setitem__(0, size)


def used(root):
    return sum(file.stat().st_size for file in root.rglob("*") if file.is_file())


@pytest.mark.parametrize("killed", ["before the commit", "before retention", "while deleting"])
@pytest.mark.parametrize("spare", [0, 10_000])
def test_what_a_kill_left_does_not_fill_the_disk_for_every_restart(tmp_path, quota, killed, spare):
    paths = saved(tmp_path, 1, 2, table_bytes=100_000)
    if killed != "before retention":
        (paths[killed == "before the commit"] / "manifest.json").unlink()
    quota(used(tmp_path) + spare)
    job = Job(tmp_path, keep_last=1, table_bytes=10**5, save_every=1000)
    job.restore()
    job.manager.step()
    quota(2.2 * used(paths[killed != "before the commit"]))
    job.save(3)
    assert steps(tmp_path) == [3]


def test_a_full_disk_never_costs_the_checkpoint_that_was_restored(tmp_path, quota):
    _, unverified = saved(tmp_path, 1, 2)
    (unverified / "model-00000.safetensors").write_bytes(b"")
    quota(used(tmp_path))
    job = Job(tmp_path, keep_last=1)
    job.restore(1)
    with pytest.raises(OSError, match="quota"):
        job.save(3)
    assert steps(tmp_path) == [1, 2]


def test_checkpoints_that_cannot_be_deleted_stop_no_other_and_cost_one_try(tmp_path, monkeypatch):
    remove, tries = LocalStore.remove, []

    def held(store, path):
        if any(f"step-00000000{step}" in path for step in (1, 2, 3)) and path.endswith(".json"):
            tries.append(path)
            raise PermissionError(errno.EACCES, "Permission denied", path)
        remove(store, path)

    monkeypatch.setattr(LocalStore, "remove", held)
    job = Job(tmp_path, keep_last=2)
    with pytest.warns(safeckpt.CheckpointWarning, match="could not be cleared"):
        for step in range(1, 10):
            tries.clear()
            job.save(step)
    assert (steps(tmp_path), len(tries)) == ([1, 2, 3, 8, 9], 1)
    assert main(["prune", str(tmp_path), "--keep-last", "1", "--yes"]) == 2
    assert steps(tmp_path) == [1, 2, 3, 9]


def test_the_users_files_in_old_checkpoints_make_no_save_slower(tmp_path, monkeypatch):
    calls, costs = [], []
    for name in ("names", "size", "remove", "sync_directory"):
        call = getattr(LocalStore, name)
        monkeypatch.setattr(LocalStore, name, lambda *a, call=call: calls.append(1) or call(*a))
    job = Job(tmp_path, keep_last=2)
    for step in range(30):
        calls.clear()
        Path(job.save(step).path, "tokenizer.json").touch()
        costs.append(len(calls))
    assert costs[-1] == costs[5] and len(list(tmp_path.glob("*/tokenizer.json"))) == 30


def test_list_shows_remains_and_prune_removes_those_that_nobody_will_finish(tmp_path, capsys):
    dead, _, running = saved(tmp_path, 1, 2, 3)
    (dead / "manifest.json").unlink(), (running / "manifest.json").unlink()
    assert main(["list", str(tmp_path)]) == 0
    first, second = capsys.readouterr().err.splitlines()
    assert f"{dead.name} is the remains of a save (" in first and "running or was killed" in second
    main(["prune", str(tmp_path), "--keep-last", "1"])
    assert dead.exists()
    main(["prune", str(tmp_path), "--keep-last", "1", "--yes"])
    assert not dead.exists() and running.exists()
