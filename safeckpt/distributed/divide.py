"""Which rank writes what: equal state once, spread over the ranks, and the rest per rank."""

import heapq
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safeckpt.distributed.group import Group
from safeckpt.distributed.stages import Stages, Union, unite
from safeckpt.errors import MismatchError, bullets
from safeckpt.format import shards
from safeckpt.format.encode import TensorPayload
from safeckpt.format.manifest import Mesh, Sharded, StoredObject, byte_size, checksum
from safeckpt.format.tree import references
from safeckpt.state.identity import identify
from safeckpt.state.snapshot import Snapshot

_WHAT = "a save's comparison of the ranks"
_LOCAL = 'If the ranks train different models, give each a root and process_group="local".'
#: More ranks than this write equal tensors only if each gets this much, or every rank's restore
#: would open files in proportion to the ranks.
_FEW_WRITERS, _WRITER_BYTES = 8, 64 << 20


@dataclass
class Share:
    """One rank's part in a save."""

    #: What it writes for the manifest's own table.
    common: list[TensorPayload]
    #: What it writes for its own table: shards, and tensors that differ from the manifest's.
    own: list[TensorPayload] = field(default_factory=list)
    own_objects: dict[str, StoredObject] = field(default_factory=dict)
    #: On rank 0, fields of the manifest's body.
    body: dict[str, Any] = field(default_factory=dict)

    @property
    def payloads(self) -> list[TensorPayload]:
        """All that it writes."""
        return self.common + self.own


class _Report(NamedTuple):
    """How a rank differs from the first that has each tensor. It does not grow with the ranks."""

    tensors: list[str]
    objects: list[str]
    #: Those of the tensors that may not differ, and the objects that rank 0 or this one lacks.
    refused: list[str]
    odd: list[str]
    #: For each kind of shard that several ranks hold, a checksum of all that this rank has.
    replicas: dict[Any, str]
    shard_bytes: int
    local: list[str]


class _Shard(NamedTuple):
    """How an array is sharded."""

    dtype: str
    placement: shards.Placement
    replica: int


def divide(group: Group, snapshot: Snapshot) -> Share:
    if group.size == 1:
        return Share(list(snapshot.payloads.values()))
    # Rank 0 says how each tensor is compared, since another rank may hold it on another device.
    on_cpu = group.from_first(
        _WHAT, lambda: {k: p.tensor.is_cpu for k, p in snapshot.payloads.items()}
    )
    mine = group.everywhere(_WHAT, lambda: _Holdings(snapshot, group.rank, group.size, on_cpu))
    union = unite(group, snapshot, lambda name: (mine.prints[name], mine.sharded.get(name)))
    others = {name: text for name, (text, _) in union.facts.items()}
    prints, trees = group.from_first(_WHAT, lambda: (mine.prints | others, mine.trees))
    report = mine.compare(prints, trees, union.stages)
    body = mine.body(union)
    unequal, diverged = group.agree(_WHAT, lambda: report, lambda all_: mine.judge(all_, body))
    if diverged:
        ranks, kind = diverged
        group.agree(
            _WHAT, lambda: mine.replica_prints(kind[1:]) if group.rank in ranks else {}, _blame
        )
    return mine.share(report, unequal, union.stages, body)


class _Holdings:
    """What one rank has, and how that compares."""

    def __init__(self, snapshot: Snapshot, rank: int, size: int, on_cpu: dict[str, bool]) -> None:
        self.snapshot, self.rank, self.size = snapshot, rank, size
        payloads = snapshot.payloads.values()
        self.plain = [payload for payload in payloads if payload.placement is None]
        self.replicas: dict[Any, list[TensorPayload]] = {}
        self.own_objects: dict[str, StoredObject] = {}
        self.sharded: dict[str, _Shard] = {}
        #: Each shard that this rank writes if its mesh is the one on record, and that mesh's ranks.
        self._shards: list[tuple[TensorPayload, set[int]]] = []
        meshes: dict[Any, tuple[int, tuple[int, ...], set[int]]] = {}
        for payload in payloads:
            if payload.placement is None:
                continue
            _, mesh_shape, mesh_ranks, splits = payload.placement
            if (key := (mesh_shape, mesh_ranks)) not in meshes:
                coordinate = shards.coordinate(mesh_ranks.index(rank), mesh_shape)
                meshes[key] = len(meshes), coordinate, set(mesh_ranks)
            (mesh, at, members), replica = meshes[key], len(self.sharded)
            self.sharded[payload.name] = _Shard(payload.dtype, payload.placement, replica)
            writers = shards.replica_at(mesh_shape, splits, replica)
            if all(at[axis] == index for axis, index in writers.items()):
                self._shards.append((payload, members))
            if math.prod(mesh_shape[axis] for axis, _ in splits) < size:
                kind = (mesh, splits, tuple(at[axis] for axis, _ in splits))
                self.replicas.setdefault(kind, []).append(payload)
        compared = self.plain + [payload for found in self.replicas.values() for payload in found]
        identify(compared, {p.name for p in compared if not on_cpu.get(p.name, p.tensor.is_cpu)})
        self.prints = {p.name: _print(p, snapshot.parameters.get(p.name)) for p in payloads}
        self.trees = {
            name: checksum(json.dumps([item.kind, item.state, item.notes]).encode())
            for name, item in snapshot.objects.items()
        }

    def compare(self, prints: dict[str, str], trees: dict[str, str], stages: Stages) -> _Report:
        snapshot, stage = self.snapshot, stages.of(self.rank)
        names = (k for k in prints | self.prints if k in self.prints or k not in stages.first)
        tensors = [name for name in names if prints.get(name) != self.prints.get(name)]
        unequal = set(tensors)
        objects = []
        for name, item in snapshot.objects.items():
            if self.trees[name] != trees.get(name) or name in stages.objects:
                self.own_objects[name] = item
            if name in self.own_objects or (
                unequal and unequal.intersection(references([item.state, item.notes]))
            ):
                objects.append(name)
        # The mesh on record is that of the first rank with the array. Any beside it has replicas.
        self.own_shards = [
            payload
            for payload, members in self._shards
            if stages.ranks[stages.first.get(payload.name, 0)][0] in members
        ]
        replicas = {
            (stage, *kind): checksum(repr(self.replica_prints(kind)).encode())
            for kind in self.replicas
        }
        fixed = self.sharded.keys() | (snapshot.parameters.keys() - snapshot.local.keys())
        odd, size = sorted(trees.keys() ^ self.trees.keys()), sum(p.size for p in self.own_shards)
        local = list(snapshot.local.values()) if stages.ranks[stage][0] == self.rank else []
        return _Report(
            tensors, objects, [k for k in tensors if k in fixed], odd, replicas, size, local
        )

    def replica_prints(self, kind: Any) -> dict[str, Any]:
        return {payload.name: _content(payload) for payload in self.replicas[kind]}

    def body(self, union: Union) -> dict[str, Any]:
        if self.rank:
            return {}
        meshes: dict[Any, int] = {}
        sharded = {}
        others = {name: shard for name, (_, shard) in union.facts.items() if shard}
        for name, (dtype, (shape, *key, splits), replica) in (self.sharded | others).items():
            mesh = meshes.setdefault(tuple(key), len(meshes))
            sharded[name] = Sharded.model_construct(
                dtype=dtype, shape=shape, mesh=mesh, splits=list(splits), replica=replica
            )
        return {
            "objects": self.snapshot.objects | union.objects,
            "meshes": [Mesh(shape=shape, ranks=list(ranks)) for shape, ranks in meshes],
            "sharded": sharded,
            "unions": union.stages.objects,
            "dealt": union.stages.dealt,
        }

    def judge(self, reports: list[_Report], body: dict[str, Any]) -> tuple[set[str], Any]:
        """On rank 0: what differs anywhere, and two ranks whose replicas do, if any."""
        unequal: dict[str, int] = {}
        holders: dict[Any, tuple[int, str]] = {}
        diverged = None
        for rank, report in enumerate(reports):
            for name in report.tensors:
                unequal.setdefault(name, rank)
            for kind, digest in report.replicas.items():
                holder, expected = holders.setdefault(kind, (rank, digest))
                if digest != expected:
                    diverged = diverged or ((holder, rank), kind)
            if report.odd:
                raise MismatchError(
                    f"Of ranks 0 and {rank}, only one has registered {', '.join(report.odd)}. "
                    f"{_LOCAL} Nothing was saved."
                )
        fixed = set(body["sharded"]).union(*(report.refused for report in reports))
        fixed |= self.snapshot.parameters.keys() - self.snapshot.local.keys()
        _refuse_unequal(
            f"{name}: rank {rank} differs from {'rank 0' if name in self.prints else 'another'}"
            for name, rank in unequal.items()
            if name in fixed
        )
        expected_bytes = sum(byte_size(k, a.dtype, a.shape) for k, a in body["sharded"].items())
        if sum(report.shard_bytes for report in reports) != expected_bytes:
            raise MismatchError(
                "The ranks' shards do not add up to whole tensors: their device meshes overlap, or "
                f"some ranks have sharded tensors that rank 0 lacks. {_LOCAL} Nothing was saved."
            )
        body["per_rank"] = list(dict.fromkeys(name for each in reports for name in each.objects))
        body["local"] = list(dict.fromkeys(name for each in reports for name in each.local))
        return set(unequal), diverged

    def share(
        self, report: _Report, unequal: set[str], stages: Stages, body: dict[str, Any]
    ) -> Share:
        stage, common = stages.of(self.rank), []
        # Frozen tensors are dealt out apart, so that they stay in the same files at every save.
        piles: dict[tuple[int | None, bool], list[TensorPayload]] = {}
        for payload in self.plain:
            first = stages.first.get(payload.name)
            if payload.name in unequal:
                common += [payload] * (self.rank == stages.ranks[first or 0][0])
            elif first in (None, stage):
                is_frozen = self.snapshot.parameters.get(payload.name) is False
                piles.setdefault((first, is_frozen), []).append(payload)
        for (first, _), pile in piles.items():
            common += _dealt(
                pile, self.rank, range(self.size) if first is None else stages.ranks[first]
            )
        differing = set(report.tensors)
        own = self.own_shards + [payload for payload in self.plain if payload.name in differing]
        return Share(common, own, self.own_objects, body)


def _content(payload: TensorPayload) -> Any:
    return payload.digests if payload.fingerprint is None else payload.fingerprint


def _print(payload: TensorPayload, trainable: bool | None) -> str:
    """What must be the same on two ranks for a tensor to be stored under one entry."""
    if placement := payload.placement:
        facts: Any = (placement.shape, placement.mesh_shape, placement.splits)
    else:
        facts = (payload.shape, _content(payload))
    return checksum(repr((payload.dtype, facts, trainable)).encode())


def _dealt(payloads: list[TensorPayload], rank: int, ranks: Sequence[int]) -> list[TensorPayload]:
    """This rank's part of an even deal, which every rank works out alike."""
    count = min(len(ranks), max(_FEW_WRITERS, sum(p.size for p in payloads) // _WRITER_BYTES))
    loads, mine = [(0, ranks[at * len(ranks) // count]) for at in range(count)], set()
    for payload in sorted(payloads, key=lambda payload: (-payload.size, payload.name)):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + payload.size, taker))
        if taker == rank:
            mine.add(payload.name)
    return [payload for payload in payloads if payload.name in mine]


def _blame(prints: list[dict[str, Any]]) -> None:
    (a, one), (b, other) = ((rank, found) for rank, found in enumerate(prints) if found)
    _refuse_unequal(
        f"{name}: rank {b} differs from rank {a}"
        for name in one | other
        if one.get(name) != other.get(name)
    )


def _refuse_unequal(faults: Iterable[str]) -> None:
    if lines := list(faults):
        raise MismatchError(
            f"Tensors that should be equal on the ranks are not:\n{bullets(lines)}\n"
            "The replicas have drifted apart: check that every model is wrapped in DDP and called "
            "through its wrapper. Name parameters that are meant to differ, such as local experts, "
            f"in per_rank=[...]. {_LOCAL} Nothing was saved."
        )
