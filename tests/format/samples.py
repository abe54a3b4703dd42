"""Classes of each kind that can be stored. Stored fixtures name them, so they do not change."""

import collections
import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np
import torch

import safeckpt


class Stage(enum.Enum):
    WARM = "warm"
    FULL = (1, 2)
    CODE = torch.nn.ReLU


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Word(str, enum.Enum):
    YES = "yes"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


Transition = collections.namedtuple("Transition", "state action after")


class Span(NamedTuple):
    low: Any
    high: Any = None


@dataclasses.dataclass
class Progress:
    step: Any = 0
    history: Any = dataclasses.field(default_factory=list)

    @dataclasses.dataclass(frozen=True, slots=True)
    class Key:
        name: Any


@safeckpt.register_type
class Box:
    __slots__ = ("__dict__", "lid", "unused")

    def __init__(self, content, lid=None):
        self.content, self.lid = content, lid


class Window:
    def __init__(self, values):
        self.values, self.scratch = values, None


safeckpt.register_type(Window, name="window", encode=lambda w: w.values, decode=Window)


@safeckpt.register_type
class Table(dict):
    pass


@safeckpt.register_type
class Tagged(torch.Tensor):
    pass


@safeckpt.register_type
class Scaled(torch.Tensor):
    """Integers and a scale, which pass for floats."""

    def __new__(cls, codes, scale, bits=8):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale, bits=8):
        self.codes, self.scale, self.bits = codes, scale, bits

    def __tensor_flatten__(self):
        return ["codes", "scale"], {"bits": self.bits}

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Scaled(**inner, **context)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        first = args[0]
        if function is torch.ops.aten.detach.default:
            return Scaled(first.codes.detach(), first.scale.detach(), first.bits)
        if function is torch.ops.aten.copy_.default:
            first.codes.copy_(args[1].codes)
            first.scale.copy_(args[1].scale)
            return first
        raise NotImplementedError(function)

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale})"


def scaled(value=1):
    return Scaled(torch.full((2, 3), value, dtype=torch.int8), torch.full((2,), value / 2))


def marked(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def instances():
    table = Table(a=1)
    table.title = "t"
    return [
        *(Stage.WARM, Stage.FULL, Stage.CODE, Level.HIGH, Word.YES, Access.READ | Access.WRITE),
        *(Span(1, torch.ones(2)), torch.arange(4.0).view(2, 2).max(0), Progress(1, [Level.LOW])),
        {Progress.Key("k"): 1, Stage.WARM: 2, Span(1): {Level.LOW}},
        *(Box(torch.ones(1), lid=2), Window([1, 2]), table),
        *(
            scaled(),
            torch.nn.Parameter(scaled(2)),
            marked(torch.ones(2).as_subclass(Tagged), tag=1),
        ),
        marked(torch.nn.Parameter(torch.ones(2)), no_decay=True, mask=torch.ones(2), at=Level.LOW),
    ]


def rows(count):
    """One of each kind of column."""
    frames = [np.full(2, at, "f") for at in range(count + 1)]
    return [
        (
            *(frames[at], frames[at + 1], at, at / 2, at % 2 == 0, None, np.float32(at)),
            *(f"é{at}", b"b" * (at % 3), [at] * (at % 3), (), {at: 1}, {"loss": at / 4}),
            *(Span(at, Level.LOW), torch.tensor([at]), at if at % 2 else None, 1j),
        )
        for at in range(count)
    ]
