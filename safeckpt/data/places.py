"""Plain records of where a loader stands. Their fields are those of its saved state."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass
class Pass:
    """One trip through the data, which one ``iter(loader)`` started."""

    epoch: int
    turn: int  # how many passes came before it in its epoch
    position: int = 0
    cursor: dict[str, Any] | None = None  # how far its reader got; replaced, never changed
    drift: dict[str, Any] | None = None  # of the sampler as it began; None until it is opened

    @property
    def key(self) -> tuple[int, int]:
        return self.epoch, self.turn


@dataclass
class Body:
    """An epoch of ``epochs()`` that has begun."""

    epoch: int
    mark: Any  # the host's record of how it began
    turns: int = 0  # passes begun
    above: int = 0  # how many of the first were only looks at the data, above the inner loop
    drift: dict[str, Any] | None = None  # as the first of those looks began


@dataclass
class Place:
    """A point from which a loader can go on."""

    next_epoch: int = 0  # of the next pass that does not continue one
    passes: list[Pass] = field(default_factory=list)  # those to continue, oldest first
    body: Body | None = None
    cut: int | None = None  # the position at which the loop last left a pass, and went on
    marked: int = 0  # `next_epoch` when an epoch of any loader of the group last began

    @property
    def epoch(self) -> int:
        if self.body is not None:
            return self.body.epoch
        return self.passes[-1].epoch if self.passes else self.next_epoch

    @property
    def position(self) -> int:
        return self.passes[-1].position if self.passes else 0

    def to_tree(self) -> dict[str, Any]:
        return {
            **vars(self),
            "passes": [dict(vars(one)) for one in self.passes],
            "body": self.body and dict(vars(self.body)),
        }

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Place":
        passes = [Pass(**one) for one in tree["passes"]]
        return replace(cls(**tree), passes=passes, body=tree["body"] and Body(**tree["body"]))
