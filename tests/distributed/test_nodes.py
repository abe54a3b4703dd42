"""Ranks on nodes whose mount does not show another node's new directories."""

import errno
import io
import os
from types import SimpleNamespace

import torch

from safeckpt import CheckpointManager
from safeckpt.storage import local
from tests.distributed.training import rank


def save_from_two_nodes(root):
    """NFS remembers a missing name, and Mountpoint keeps an empty directory to its own node."""
    made, mkdir = set(), os.mkdir

    def seen(call):
        def run(path, *arguments, **keywords):
            parts = str(path).removeprefix(str(root)).split("/")
            if str(path).startswith(str(root)) and "/".join([str(root), *parts[1:2]]) not in made:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            return call(path, *arguments, **keywords)

        return run

    if rank() == 1:
        os.stat, os.listdir, os.open = seen(os.stat), seen(os.listdir), seen(os.open)
        os.mkdir = lambda path: made.add(path) or mkdir(path)
        local.io = SimpleNamespace(FileIO=seen(io.FileIO))
    table = torch.full((3,), float(rank()))
    ckpt = CheckpointManager(root, objects={"table": table})
    assert ckpt.restore() is None
    ckpt.step()
    ckpt.save()
    table.fill_(9)
    assert ckpt.restore().step == 1
    assert (table == rank()).all()


def test_a_node_that_does_not_see_the_new_directory_saves_all_the_same(run, tmp_path):
    run(2, save_from_two_nodes, tmp_path.resolve() / "run")
