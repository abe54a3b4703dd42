import errno
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import torch

import safeckpt
from tests.format.support import assert_identical

FROZEN = "model-frozen-00000.safetensors"


class Run:
    """A frozen model with 1% trainable."""

    def __init__(self, root, **options):
        self.model = torch.nn.Sequential(torch.nn.Linear(1000, 1000), torch.nn.Linear(1000, 10))
        self.model[0].requires_grad_(False)
        self.manager = safeckpt.CheckpointManager(
            root, model=self.model, incremental=True, **options
        )

    def save(self):
        self.model[1].bias.data += 1
        checkpoint = self.manager.async_save(self.manager.global_step + 1).result()
        assert_identical(checkpoint.load("model"), self.model.state_dict())
        return checkpoint


def inode(checkpoint):
    return Path(checkpoint.path, FROZEN).stat().st_ino


def test_from_the_third_save_on_two_copies_alternate(tmp_path):
    run = Run(tmp_path)
    saves = [run.save() for _ in range(3)]
    run = Run(tmp_path)
    run.manager.restore()
    saves += [run.save() for _ in range(2)]
    a, b = map(inode, saves[:2])
    assert a != b and list(map(inode, saves)) == [a, b, a, b, a]
    sizes = {file.name: file.stat().st_size for file in Path(saves[-1].path).iterdir()}
    assert sum(sizes.values()) - sizes[FROZEN] < 0.02 * sum(sizes.values())


def test_neighbours_share_nothing_whatever_retention_has_left(tmp_path):
    run = Run(tmp_path)
    saves = [run.save() for _ in range(4)]
    shutil.rmtree(saves[0].path)
    shutil.rmtree(saves[2].path)
    assert inode(run.save()) != inode(saves[3])


def test_keeping_two_is_enough(tmp_path):
    run = Run(tmp_path, keep_last=2)
    assert len({inode(run.save()) for _ in range(6)}) == 2


def test_each_checkpoint_is_complete_in_itself(tmp_path):
    run = Run(tmp_path / "root")
    copy = shutil.copytree([run.save() for _ in range(3)][-1].path, tmp_path / "copy")
    shutil.rmtree(tmp_path / "root")
    assert_identical(safeckpt.open_checkpoint(copy).load("model"), run.model.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.add_(1),
        lambda weight: weight.data[-1, -1].add_(1),
        lambda weight: weight.numpy().__setitem__((5, 5), 7),
        lambda weight: setattr(weight, "data", weight.T),
        lambda weight: setattr(weight, "data", weight.view(torch.int32)),
        lambda weight: weight.requires_grad_(),
    ],
)
def test_a_change_to_a_frozen_tensor_by_any_route_is_saved(tmp_path, change):
    run = Run(tmp_path)
    earlier = {inode(run.save()) for _ in range(3)}
    change(run.model[0].weight)
    assert inode(run.save()) not in earlier


def test_a_damaged_copy_spoils_neither_the_fallback_nor_the_next_save(tmp_path):
    run = Run(tmp_path)
    saves = [run.save() for _ in range(3)]
    with Path(saves[2].path, FROZEN).open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    with pytest.warns(safeckpt.CorruptCheckpointWarning):
        assert run.manager.restore() == saves[1]
    for _ in range(3):
        run.save().verify()


def test_without_links_the_file_is_written(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    run = Run(tmp_path)
    assert len({inode(run.save()) for _ in range(3)}) == 3


def test_a_damaged_remote_copy_is_not_passed_on_after_a_restore(tmp_path):
    run = Run(f"memory://{tmp_path}")
    saves = [run.save() for _ in range(2)]
    files, path = fsspec.filesystem("memory"), f"{saves[0].path}/{FROZEN}"
    files.pipe_file(path, files.cat_file(path)[:-6] + b"damage")
    run.manager.restore()
    for _ in range(3):
        run.save().verify()
