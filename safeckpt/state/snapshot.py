"""The whole state, encoded: trees, and payloads that still point at the live tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safeckpt import devices, rng
from safeckpt.format.encode import StateEncoder, TensorPayload
from safeckpt.format.manifest import StoredObject, checksum
from safeckpt.format.tree import children, references
from safeckpt.state.base import Adapter, Captured
from safeckpt.state.copies import leaves
from safeckpt.state.dtensor import Unsharder, has_subclass_shards
from safeckpt.state.guard import Guard
from safeckpt.state.objects.generators import GeneratorAdapter
from safeckpt.state.objects.loader import LoaderAdapter
from safeckpt.state.registry import Registry
from safeckpt.state.selection import dotted


@dataclass
class Snapshot:
    guard: Guard
    objects: dict[str, StoredObject] = field(default_factory=dict)
    payloads: dict[str, TensorPayload] = field(default_factory=dict)
    #: For each payload, the first object that holds it.
    owners: dict[str, str] = field(default_factory=dict)
    #: The payloads that are parameters, and whether each is trainable.
    parameters: dict[str, bool] = field(default_factory=dict)
    #: The payloads that may hold no NaN, and whether each may hold no infinity either.
    guarded: dict[str, bool] = field(default_factory=dict)
    #: Those of the parameters that ``per_rank`` names, with their dotted names.
    local: dict[str, str] = field(default_factory=dict)
    #: By module under a wrapper, something that is equal on that wrapper's ranks.
    peers: dict[str, str] = field(default_factory=dict)
    #: The optimizers that hold no parameter of anything else.
    strays: list[str] = field(default_factory=list)
    optimizer_steps: int = 0
    #: The lowest version of the format that can hold all this.
    format_version: int = 1

    def check_finite(self, payloads: Iterable[TensorPayload]) -> None:
        guarded = self.guarded
        items = ((p.name, p.tensor, guarded[p.name]) for p in payloads if p.name in guarded)
        self.guard.check(items, self.parameters)


def capture_all(
    registry: Registry, asked: Sequence[Adapter[Any]], *, stopping: bool = False
) -> dict[str, Captured]:
    for loader in registry.of(LoaderAdapter):
        loader.stopping = stopping
    undo = [generator.hold() for generator in registry.of(GeneratorAdapter)]
    with rng.preserved() as random_state:  # someone's state_dict() may draw from a generator
        captured = {a.name: a.capture() for a in asked if a.kind not in ("generator", "rng")}
    for action in undo:
        action()
    captured |= {a.name: a.capture() for a in asked if a.kind == "generator"}
    return captured | {"rng": Captured(random_state)}


def take_snapshot(
    registry: Registry,
    *,
    stopping: bool = False,
    trial: bool = False,
    earlier: Mapping[str, Captured] = {},
) -> Snapshot:
    """With ``stopping``, training is over. A ``trial`` leaves out what asking would disturb.

    The objects that have an ``earlier`` capture are not asked.
    """
    devices.wait_for_kernels()
    wanted = [a for a in registry.adapters.values() if not (trial and a.minds_being_asked())]
    found = capture_all(registry, [a for a in wanted if a.name not in earlier], stopping=stopping)
    captured = {a.name: earlier.get(a.name) or found[a.name] for a in wanted}

    unsharder = Unsharder(registry.ranks)
    encoder = StateEncoder(unsharder)
    snapshot = Snapshot(
        registry.guard, payloads=encoder.payloads, optimizer_steps=registry.gradients.steps
    )
    local = registry.local_parameters()
    for name, each in captured.items():
        kind = registry.adapters[name].kind
        # A low-bit optimizer goes by the size of a shard, so a moment may be plain on some ranks.
        unsharder.keeps_all = kind == "optimizer" and has_subclass_shards(
            leaves(each.state["state"])
        )
        state = encoder.encode(each.state, name, (name,))
        unsharder.keeps_all = False
        _note_uses(snapshot, name, each, encoder, each.refuse)
        if each.peers:
            snapshot.peers[name] = checksum(repr(each.peers).encode())
        for key, node in (
            ({"": state} if kind == "tensor" else children(state)).items() if local else ()
        ):
            if (full := dotted(name, key)) in local:
                snapshot.local |= dict.fromkeys(references(node), full)
        notes = encoder.encode(each.notes, name, (name, "~"))
        _note_uses(snapshot, name, each, encoder, "nothing")
        snapshot.objects[name] = StoredObject(kind=kind, state=state, notes=notes)
        snapshot.format_version = max(snapshot.format_version, each.format_version, encoder.version)
        if kind == "optimizer":
            held = sum(len(group["params"]) for group in each.state["param_groups"])
            loose = [p.name for value, p in encoder.uses if id(value) in each.parameters]
            if held and held == sum(snapshot.owners[payload] == name for payload in loose):
                snapshot.strays.append(name)
    encoder.warn_of_depth()
    devices.wait_for_kernels()  # those that made tensors for the state, which other streams read
    return snapshot


def _note_uses(
    snapshot: Snapshot, name: str, captured: Captured, encoder: StateEncoder, refuse: str
) -> None:
    parameters, guarded = snapshot.parameters, snapshot.guarded
    for value, payload in encoder.uses:
        snapshot.owners.setdefault(payload.name, name)
        if value is None:
            continue
        trainable = captured.parameters.get(id(value))
        if trainable is not None and payload.name not in encoder.own_shards:
            parameters[payload.name] = trainable or parameters.get(payload.name, False)
        if id(value) in captured.packed:
            continue
        if trainable is not None or refuse == "nonfinite":
            guarded[payload.name] = True
        elif refuse == "nan":
            guarded.setdefault(payload.name, False)
