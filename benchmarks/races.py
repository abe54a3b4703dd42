"""safeckpt, with every check on, beside its peers and the raw limits."""

import itertools
import os
import shutil
import timeit
from pathlib import Path

import fsspec
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch_checkpointing as meta
from torch_checkpointing.config import SyncCheckpointSaverConfig
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

import safeckpt
from benchmarks.measure import Contender, race


def manager(workload, root, **options):
    return safeckpt.CheckpointManager(
        root, model=workload.model, optimizer=workload.optimizer, progress=False, **options
    )


def _raw_write(tensors, path):
    with open(path, "wb") as file:
        for tensor in tensors.values():
            file.write(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
        file.flush()
        os.fsync(file.fileno())


def _dcp_writer(path):
    return dcp.FileSystemWriter(path, thread_count=2)


def _metas():
    storage = LocalFileSystemStorageConfig(use_direct_io=False)
    return meta.CheckpointManager.Config(
        save=SyncCheckpointSaverConfig(), storage_config=storage
    ).build()


def _drop_cache(home):
    for path in filter(Path.is_file, home.rglob("*")):
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _savers(workload, home):
    ours = manager(workload, home / "ours")
    return {
        "safeckpt": ours.save,
        "torch.save": lambda: torch.save(workload.state(), home / "torch"),
        "safetensors": lambda: safetensors.torch.save_file(workload.flat(), home / "safetensors"),
        "DCP": lambda: dcp.save(workload.state(), storage_writer=_dcp_writer(home / "dcp")),
        "torch_checkpointing": lambda: _metas().save(str(home / "meta"), workload.state()),
    }


def _clear(home):
    """But for safeckpt's latest checkpoint, whose loss its next save would look into."""
    old = [Path(each.path) for each in safeckpt.checkpoints(home / "ours")[:-1]]
    for path in [*home.iterdir(), *old]:
        if path.name != "ours":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def save(workload, home, rounds):
    savers = _savers(workload, home)
    savers["write and fsync"] = lambda: _raw_write(workload.flat(), home / "raw")
    return race(
        {name: Contender(run, lambda: _clear(home)) for name, run in savers.items()}, rounds
    )


def restore(workload, home, rounds, is_cold=False):
    def with_metas():
        workload.load(_metas().load(str(home / "meta"), into=workload.state()))

    def with_dcp():
        state = workload.state()
        dcp.load(state, checkpoint_id=home / "dcp")
        workload.load(state)

    def with_safetensors():  # cloned, or the optimizer's state would be unread pages of the file
        tensors = safetensors.torch.load_file(home / "safetensors")
        workload.load_flat({key: tensor.clone() for key, tensor in tensors.items()})

    for run in _savers(workload, home).values():
        run()
    ours, size = manager(workload, home / "ours"), sum(t.nbytes for t in workload.flat().values())
    loaders = {
        "safeckpt": ours.restore,
        "no limit": lambda: ours.restore(memory_limit=2 * size + 2**20),
        "a limit of a tenth": lambda: ours.restore(memory_limit=max(size // 10, 2**20)),
        "torch.load": lambda: workload.load(torch.load(home / "torch")),
        "safetensors": with_safetensors,
        "DCP": with_dcp,
        "torch_checkpointing": with_metas,
    }
    after = (lambda: _drop_cache(home)) if is_cold else object
    try:
        return race({name: Contender(run, after) for name, run in loaders.items()}, rounds)
    finally:
        _clear(home)


def one_file(workload, home, rounds):
    """``safeckpt.save`` and ``load`` of a state dict, with no live objects."""
    state, ours, theirs = workload.state(), home / "one", home / "other"
    saves = {
        "safeckpt": Contender(lambda: safeckpt.save(state, ours)),
        "torch.save": Contender(lambda: torch.save(state, theirs)),
    }
    loads = {
        "safeckpt": Contender(lambda: safeckpt.load(ours)),
        "torch.load": Contender(lambda: torch.load(theirs)),
    }
    return race(saves, rounds), race(loads, rounds)


def stall(workload, home, rounds):
    ours, pending = manager(workload, home / "ours"), []
    sources = list(workload.flat().values())
    targets = [torch.zeros_like(t, device="cpu", pin_memory=t.is_cuda) for t in sources]

    def finish():
        pending.pop().result()
        _clear(home)

    def with_dcp():
        writer = _dcp_writer(home / "dcp")
        pending.append(dcp.async_save(workload.state(), storage_writer=writer))

    contenders = {
        "safeckpt": Contender(lambda: pending.append(ours.async_save()), finish),
        "dcp.async_save": Contender(with_dcp, finish),
        "plain copy": Contender(lambda: torch._foreach_copy_(targets, sources)),
    }
    return race(contenders, rounds)


def object_store(workload, server, rounds, empty_trash):
    ours = manager(workload, server.url("ours"), storage_options=server.options)
    url, files = server.url("torch.pt"), server.filesystem()

    def torch_save():
        with fsspec.open(url, "wb", **server.options) as file:
            torch.save(workload.state(), file)

    def torch_load():
        with fsspec.open(url, "rb", **server.options) as file:
            workload.load(torch.load(file))

    def clear():
        old = safeckpt.checkpoints(server.url("ours"), storage_options=server.options)[:-1]
        for path in filter(files.exists, [url, *(each.path for each in old)]):
            files.rm(files.find(path))
        empty_trash()

    saves = {"safeckpt": Contender(ours.save, clear), "torch.save": Contender(torch_save, clear)}
    race(saves, rounds)
    ours.save()
    torch_save()
    loads = {"safeckpt": Contender(ours.restore), "torch.load": Contender(torch_load)}
    return saves, race(loads, rounds)


def incremental(workload, home, rounds):
    """The times, and the share of each checkpoint's bytes that are in files of its own."""
    ours = manager(workload, home / "incremental", incremental=True, keep_last=2)
    whole, steps = manager(workload, home / "whole", keep_last=2), itertools.count(1)
    seen, shares = set(), []

    def account():
        stats = [file.stat() for file in Path(safeckpt.open_checkpoint(root).path).iterdir()]
        new = [stat for stat in stats if stat.st_ino not in seen]
        seen.clear()  # a deleted file's inode may be used again
        seen.update(file.stat().st_ino for file in root.glob("step-*/*"))
        shares.append(sum(stat.st_size for stat in new) / sum(stat.st_size for stat in stats))

    root = home / "incremental"
    ours.save(next(steps))
    account()
    contenders = {
        "safeckpt": Contender(lambda: ours.save(next(steps)), account),
        "incremental=False": Contender(lambda: whole.save(next(steps))),
    }
    return race(contenders, rounds), shares[2:]


def step(home, rounds):
    class Empty:
        def step(self):
            pass

    def calls(target):
        return Contender(lambda: timeit.timeit("target.step()", globals={"target": target}))

    with safeckpt.CheckpointManager(home / "steps", save_every="1h") as ours:
        return race({"safeckpt": calls(ours), "an empty method": calls(Empty())}, rounds)
