"""Stored trees to values: find their tensors, read and verify those, then decode."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from safeckpt.errors import CheckpointNotFoundError, MismatchError, warn
from safeckpt.format import shards
from safeckpt.format.decode import Classes, Place, StateDecoder, on_cpu
from safeckpt.format.fetch import fetch
from safeckpt.format.left_out import warn_of_left_out
from safeckpt.format.stored import View
from safeckpt.format.tree import references


class Target(NamedTuple):
    """The block of an array that this rank wants, and what makes a distributed tensor of it."""

    box: shards.Box
    distribute: Callable[[torch.Tensor], torch.Tensor]


def decoder_for(
    view: View,
    nodes: Iterable[Any],
    targets: Mapping[str, Target],
    progress: bool | None,
    classes: Classes = "needed",
    stand_ins: Mapping[str, torch.Tensor] = {},
) -> StateDecoder:
    """Read the tensors of some trees, and no others. The result decodes those trees."""
    boxes = {name: target.box for name, target in targets.items() if target.box}
    names = [name for name in references(list(nodes)) if name not in stand_ins]
    arrays = fetch(view, names, boxes, progress) | dict(stand_ins)
    distribute = {name: target.distribute for name, target in targets.items()}
    distribute |= dict.fromkeys(stand_ins, lambda tensor: tensor)
    return StateDecoder(view.stored.location, arrays, distribute, classes)


def read_objects(
    view: View, name: str | None, place: Place = on_cpu, classes: Classes = "needed"
) -> Any:
    """The state of one object, or a dict of all of them."""
    if name is not None and name not in view.objects:
        raise CheckpointNotFoundError(
            f"{view.stored.location} has no object {name!r}. It has: {', '.join(view.objects)}."
        )
    names = view.with_members(view.objects if name is None else [name])
    warn_of_left_out(view, names)
    if local := [
        k for k in view.stored.body.local if any(f"{k}.".startswith(f"{n}.") for n in names)
    ]:
        warn(f"The ranks of {view.stored.location} differ in {local[0]}. This is one rank's value.")
    if lost := [each for each in view.stored.summary.slimmed if each in names]:
        warn(f"{view.stored.location} was slimmed by keep_full, so {lost[0]} has lost its state.")
    nodes = {each: view.objects[each].state for each in names}
    decoder = decoder_for(view, nodes.values(), {}, None, classes)
    values = decoder.members = {}
    for each, node in nodes.items():
        values[each] = decoder.decode(node, place)
    if name is not None:
        return values[name]
    members = references(list(nodes.values()), "object")
    return {each: values[each] for each in view.objects if each not in members}


def mapped(map_location: Any, where: str) -> Place:
    """Placement by the rules of ``torch.load``'s ``map_location``."""
    if isinstance(map_location, str | torch.device):
        if torch.device(map_location).type == "cpu":
            return on_cpu
    elif not (map_location is None or isinstance(map_location, Mapping) or callable(map_location)):
        raise TypeError(
            f"map_location is a {type(map_location).__name__}. Pass a device, a string, a dict "
            "of devices or a function."
        )

    def place(tensor: torch.Tensor, saved: torch.device) -> torch.Tensor:
        device = map_location
        if isinstance(device, Mapping):
            device = device.get(str(saved))
        elif callable(device):
            plain = tensor if tensor.layout is torch.strided else torch.empty(0, device="cpu")
            device = getattr(device(plain.untyped_storage(), str(saved)), "device", None)
        if device is None and not exists(saved):
            raise MismatchError(
                f"{where} holds tensors from {saved}, which this process does not have. "
                'Pass map_location="cpu".'
            )
        return tensor.to(saved if device is None else device)

    return place


def exists(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    module = vars(torch).get(device.type)
    count: int = module.device_count() if module and hasattr(module, "device_count") else 0
    return (device.index or 0) < count
