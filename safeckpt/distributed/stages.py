"""Ranks that hold different parts of a module or an optimizer, as pipeline stages and ZeRO do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safeckpt.distributed.group import Group
from safeckpt.errors import MismatchError
from safeckpt.format import unions
from safeckpt.format.manifest import StoredObject, checksum
from safeckpt.format.tree import references
from safeckpt.state.snapshot import Snapshot

_WHAT = "a save's comparison of the ranks"


@dataclass
class Stages:
    """A stage is all the ranks that hold the same tensors of those objects."""

    #: The ranks of each. Rank 0's comes first.
    ranks: list[list[int]]
    objects: list[str] = field(default_factory=list)
    dealt: list[str] = field(default_factory=list)
    #: For each tensor that not all have, the first stage that has it.
    first: dict[str, int] = field(default_factory=dict)

    def of(self, rank: int) -> int:
        return next(at for at, ranks in enumerate(self.ranks) if rank in ranks)


class _Part(NamedTuple):
    """What the first rank of a stage tells rank 0."""

    objects: dict[str, StoredObject]
    facts: dict[str, Any]  # by tensor


class Union(NamedTuple):
    stages: Stages
    #: On rank 0: the joined objects, and the facts of the tensors that it lacks.
    objects: dict[str, StoredObject]
    facts: dict[str, Any]


def unite(group: Group, snapshot: Snapshot, facts_of: Callable[[str], Any]) -> Union:
    items = {name: item for name, item in snapshot.objects.items() if item.kind in unions.KINDS}
    keys = {name: _digest(_keys(item)) for name, item in items.items()}
    names = group.agree(_WHAT, lambda: (keys, snapshot.peers), _differing)
    if not names:
        return Union(Stages([list(range(group.size))]), {}, {})
    mine = {name: items[name] for name in names}
    tensors = references([[item.state, item.notes] for item in mine.values()])
    digest = _digest([*tensors, *(keys[name] for name in names)])
    ranks = group.agree(_WHAT, lambda: digest, _alike)
    is_first, found = any(each[0] == group.rank for each in ranks), Union(Stages(ranks), {}, {})

    def join(reports: list[_Part | None]) -> Stages:
        parts = [part for part in reports if part]
        everywhere = set(parts[0].facts).intersection(*(part.facts for part in parts))
        stages = Stages(ranks, names)
        for at, part in enumerate(parts):
            for tensor in part.facts.keys() - everywhere - stages.first.keys():
                stages.first[tensor] = at
                found.facts.update({tensor: part.facts[tensor]} if at else {})
        for name in names:
            own, *others = (part.objects[name] for part in parts)
            found.objects[name] = unions.joined(own, others)
            if own.kind == "optimizer" and _is_dealt([own, *others], found.objects[name]):
                stages.dealt.append(name)
        return stages

    part = _Part(mine, {name: facts_of(name) for name in tensors}) if is_first else None
    return found._replace(stages=group.agree(_WHAT, lambda: part, join))


def _keys(item: StoredObject) -> list[str]:
    held = unions.parameters_of(item) if item.kind == "optimizer" else []
    return [*unions.keys_of(item), *(f"#{name}" for name in held)]


def _digest(names: list[str]) -> str:
    return checksum(repr(sorted(names)).encode())


def _differing(ranks: list[tuple[dict[str, str], dict[str, str]]]) -> list[str]:
    """The objects whose keys differ. ``peers`` names the ranks that a wrapper keeps equal."""
    names = [k for k, v in ranks[0][0].items() if any(keys.get(k, v) != v for keys, _ in ranks)]
    for name in names:
        seen: dict[str, tuple[int, str]] = {}
        for rank, (keys, peers) in enumerate(ranks):
            if name not in keys:  # which the comparison reports
                return []
            first, digest = seen.setdefault(peers.get(name, str(rank)), (rank, keys[name]))
            if digest != keys[name]:
                raise MismatchError(
                    f"{name} has other keys on rank {rank} than on rank {first}, which are under "
                    "one DDP or FSDP2 wrapper. Build it alike on both. Nothing was saved."
                )
    return names


def _alike(digests: list[str]) -> list[list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, digest in enumerate(digests):
        ranks.setdefault(digest, []).append(rank)
    return list(ranks.values())


def _is_dealt(parts: list[StoredObject], whole: StoredObject) -> bool:
    stateful = set(unions.keys_of(whole))
    return any(
        stateful.intersection(unions.parameters_of(p)) - set(unions.keys_of(p)) for p in parts
    )
