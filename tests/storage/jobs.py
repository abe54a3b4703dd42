"""A stand-in for training whose whole state follows from its step, so that a restore is checked."""

import torch
from torch import nn

import safeckpt

LOCK = ".safeckpt.lock"


class Job:
    def __init__(self, root, options=None, *, table_bytes=64, **arguments):
        self.model = nn.Linear(3, 2)
        self.model.frozen = nn.Parameter(torch.arange(5.0), requires_grad=False)
        self.table = torch.zeros(table_bytes // 4)
        self.manager = safeckpt.CheckpointManager(
            root,
            model=self.model,
            objects={"table": self.table},
            storage_options=options,
            **arguments,
        )

    @classmethod
    def at(cls, place, path="run", **arguments):
        return cls(place.url(path), place.options, **arguments)

    def become(self, step):
        for tensor in self._changing():
            tensor.fill_(step)

    def save(self, step, **metrics):
        self.become(step)
        return self.manager.save(step, metrics=metrics or None)

    def restore(self, which="latest"):
        """The step that it came back to, or None."""
        self.become(-1)
        self.model.frozen.data.zero_()
        restored = self.manager.restore(which)
        if restored is None:
            self.model.frozen.data.copy_(torch.arange(5.0))
            return None
        assert self.manager.global_step == restored.step
        assert all((tensor == restored.step).all() for tensor in self._changing())
        assert self.model.frozen.tolist() == [0, 1, 2, 3, 4]
        return restored.step

    def close(self):
        self.manager.close()

    def _changing(self):
        return self.model.weight.data, self.model.bias.data, self.table


def steps(place, path="run"):
    """The steps of the directories that have a manifest, seen from outside."""
    manifests = [name for name in place.files(path) if name.endswith("/manifest.json")]
    return sorted(int(name.split("-")[1]) for name in manifests)


def litter(place, path="run"):
    """Whatever a root holds besides whole checkpoints."""
    files = [name for name in place.files(path) if name != LOCK]
    whole = {name.split("/")[0] for name in files if name.endswith("/manifest.json")}
    stray = [name for name in files if name.split("/")[0] not in whole or "/." in name]
    empty = [] if place.server else sorted(set(place.directories(path)) - whole)
    return stray + empty + place.uploads()


def data_files(place, checkpoint):
    directory = place.relative(checkpoint.path)
    return [f"{directory}/{name}" for name in place.files(directory) if name != "manifest.json"]


def damage(place, checkpoint):
    """Flip a bit of a tensor."""
    path = data_files(place, checkpoint)[-1]
    data = place.read(path)
    place.write(path, data[:-1] + bytes([data[-1] ^ 1]))


def copy(place, checkpoint, to, leave_out=()):
    directory = place.relative(checkpoint.path)
    for name in place.files(directory):
        if name not in leave_out:
            place.write(f"{to}/{name}", place.read(f"{directory}/{name}"))
