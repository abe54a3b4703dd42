"""Which rank writes what: equal state once, spread over the ranks, and the rest per rank."""

import heapq
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safeckpt.distributed.group import Group
from safeckpt.errors import MismatchError, bullets
from safeckpt.format import shards
from safeckpt.format.encode import TensorPayload
from safeckpt.format.manifest import Mesh, Sharded, StoredObject, byte_size, checksum
from safeckpt.format.tree import references
from safeckpt.state.identity import identify
from safeckpt.state.snapshot import Snapshot

_WHAT = "a save's comparison of the ranks"
_LOCAL = 'If the ranks train different models, give each a root and process_group="local".'


@dataclass
class Share:
    """One rank's part in a save."""

    #: What it writes for the manifest's own table.
    common: list[TensorPayload]
    #: What it writes for its own table: shards, and tensors that differ from rank 0's.
    own: list[TensorPayload] = field(default_factory=list)
    own_objects: dict[str, StoredObject] = field(default_factory=dict)
    per_rank: list[str] = field(default_factory=list)
    meshes: list[Mesh] = field(default_factory=list)
    sharded: dict[str, Sharded] = field(default_factory=dict)

    @property
    def payloads(self) -> list[TensorPayload]:
        """All that it writes."""
        return self.common + self.own


class _Report(NamedTuple):
    """How a rank differs from rank 0. Its size does not grow with the number of ranks."""

    tensors: list[str]
    objects: list[str]
    #: Those of the tensors that are sharded here, and the objects that only one of the two has.
    shards: list[str]
    odd: list[str]
    #: For each kind of shard that several ranks hold, a checksum of all that this rank has.
    replicas: dict[Any, str]
    shard_bytes: int


def divide(group: Group, snapshot: Snapshot) -> Share:
    if group.size == 1:
        return Share(list(snapshot.payloads.values()))
    # Rank 0 says how each tensor is compared, since another rank may hold it on another device.
    on_devices = group.from_first(
        _WHAT, lambda: {name for name, p in snapshot.payloads.items() if not p.tensor.is_cpu}
    )
    mine = group.everywhere(_WHAT, lambda: _Holdings(snapshot, group.rank, group.size, on_devices))
    prints, trees = group.from_first(_WHAT, lambda: (mine.prints, mine.trees))
    report = mine.compare(prints, trees)
    unequal, per_rank, diverged = group.agree(_WHAT, lambda: report, mine.judge)
    if diverged:
        ranks, kind = diverged
        group.agree(_WHAT, lambda: mine.replica_prints(kind) if group.rank in ranks else {}, _blame)
    return mine.share(report, unequal, per_rank)


class _Holdings:
    """What one rank has, and how that compares."""

    def __init__(self, snapshot: Snapshot, rank: int, size: int, on_devices: set[str]) -> None:
        self.snapshot, self.rank, self.size = snapshot, rank, size
        payloads = snapshot.payloads.values()
        self.plain = [payload for payload in payloads if payload.placement is None]
        self.replicas: dict[Any, list[TensorPayload]] = {}
        self.own_shards: list[TensorPayload] = []
        self.own_objects: dict[str, StoredObject] = {}
        self.meshes: dict[tuple[Any, ...], int] = {}
        self.sharded: dict[str, Sharded] = {}
        coordinates: list[tuple[int, ...] | None] = []
        for payload in payloads:
            if payload.placement is None:
                continue
            shape, mesh_shape, mesh_ranks, splits = payload.placement
            mesh = self.meshes.setdefault((mesh_shape, mesh_ranks), len(self.meshes))
            if mesh == len(coordinates):
                coordinates.append(shards.coordinate(mesh_ranks.index(rank), mesh_shape))
            at, replica = coordinates[mesh] or (), len(self.sharded)
            self.sharded[payload.name] = Sharded.model_construct(
                dtype=payload.dtype, shape=shape, mesh=mesh, splits=list(splits), replica=replica
            )
            # Rank 0's mesh is the one on record. Any beside it holds replicas of its shards.
            writers = shards.replica_at(mesh_shape, splits, replica)
            if 0 in mesh_ranks and all(at[axis] == index for axis, index in writers.items()):
                self.own_shards.append(payload)
            if math.prod(mesh_shape[axis] for axis, _ in splits) < size:
                kind = (mesh, splits, tuple(at[axis] for axis, _ in splits))
                self.replicas.setdefault(kind, []).append(payload)
        replicated = [payload for found in self.replicas.values() for payload in found]
        identify(self.plain + replicated, on_devices)
        self.prints = {p.name: _print(p, snapshot.parameters.get(p.name)) for p in payloads}
        self.trees = {
            name: checksum(json.dumps([item.kind, item.state, item.notes]).encode())
            for name, item in snapshot.objects.items()
        }

    def compare(self, prints: dict[str, str], trees: dict[str, str]) -> _Report:
        tensors = [k for k in prints | self.prints if prints.get(k) != self.prints.get(k)]
        unequal = set(tensors)
        objects = []
        for name, item in self.snapshot.objects.items():
            if self.trees[name] != trees.get(name) or (
                unequal and unequal.intersection(references([item.state, item.notes]))
            ):
                objects.append(name)
        self.own_objects = {
            name: item
            for name, item in self.snapshot.objects.items()
            if self.trees[name] != trees.get(name)
        }
        replicas = {
            kind: checksum(repr(self.replica_prints(kind)).encode()) for kind in self.replicas
        }
        sharded = [name for name in tensors if name in self.sharded]
        odd, size = sorted(trees.keys() ^ self.trees.keys()), sum(p.size for p in self.own_shards)
        return _Report(tensors, objects, sharded, odd, replicas, size)

    def replica_prints(self, kind: Any) -> dict[str, Any]:
        return {payload.name: _content(payload) for payload in self.replicas[kind]}

    def judge(self, reports: list[_Report]) -> tuple[set[str], list[str], Any]:
        """On rank 0: what differs anywhere, and two ranks whose replicas do, if any."""
        unequal: dict[str, int] = {}
        objects: dict[str, int] = {}
        holders: dict[Any, tuple[int, str]] = {}
        diverged = None
        for rank, report in enumerate(reports):
            for name in report.tensors:
                unequal.setdefault(name, rank)
            for name in report.objects:
                objects.setdefault(name, rank)
            for kind, digest in report.replicas.items():
                holder, expected = holders.setdefault(kind, (rank, digest))
                if digest != expected:
                    diverged = diverged or ((holder, rank), kind)
            if report.odd:
                raise MismatchError(
                    f"Of ranks 0 and {rank}, only one has registered {', '.join(report.odd)}. "
                    f"{_LOCAL} Nothing was saved."
                )
        sharded = set(self.sharded).union(*(report.shards for report in reports))
        _refuse_unequal(
            f"{name}: rank {rank} differs from rank 0"
            for name, rank in unequal.items()
            if name in self.snapshot.parameters or name in sharded
        )
        expected_bytes = sum(byte_size(k, a.dtype, a.shape) for k, a in self.sharded.items())
        if sum(report.shard_bytes for report in reports) != expected_bytes:
            raise MismatchError(
                "The ranks' shards do not add up to whole tensors: their device meshes overlap, or "
                f"some ranks have sharded tensors that rank 0 lacks. {_LOCAL} Nothing was saved."
            )
        return set(unequal), list(objects), diverged

    def share(self, report: _Report, unequal: set[str], per_rank: list[str]) -> Share:
        equal = [payload for payload in self.plain if payload.name not in unequal]
        # Frozen tensors are dealt out apart, so that they stay in the same files at every save.
        frozen = {name for name, trainable in self.snapshot.parameters.items() if not trainable}
        common = _dealt([p for p in equal if p.name in frozen], self.rank, self.size)
        common += _dealt([p for p in equal if p.name not in frozen], self.rank, self.size)
        differing = set(report.tensors)
        if self.rank == 0:
            common += [payload for payload in self.plain if payload.name in unequal]
        own = self.own_shards + [payload for payload in self.plain if payload.name in differing]
        meshes = [Mesh(shape=shape, ranks=list(ranks)) for shape, ranks in self.meshes]
        return Share(common, own, self.own_objects, per_rank, meshes, self.sharded)


def _content(payload: TensorPayload) -> Any:
    return payload.digests if payload.fingerprint is None else payload.fingerprint


def _print(payload: TensorPayload, trainable: bool | None) -> str:
    """What must be the same on two ranks for a tensor to be stored under one entry."""
    if placement := payload.placement:
        facts: Any = (placement.shape, placement.mesh_shape, placement.splits)
    else:
        facts = (payload.shape, _content(payload))
    return checksum(repr((payload.dtype, facts, trainable)).encode())


def _dealt(payloads: list[TensorPayload], rank: int, size: int) -> list[TensorPayload]:
    """This rank's part of an even deal, which every rank works out alike."""
    loads, mine = [(0, each) for each in range(size)], set()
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
            f"through its wrapper. {_LOCAL} Nothing was saved."
        )
