"""Values of a state dict that stay in storage until their keys are known to be wanted."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from safeckpt.format.dcp import Deferred, read_whole
from safeckpt.format.decode import Classes
from safeckpt.format.stored import View
from safeckpt.format.tree import children
from safeckpt.format.values import decoder_for
from safeckpt.state import dtensor
from safeckpt.state.base import paired


class Node(NamedTuple):
    """A value in one of our checkpoints or files."""

    view: View
    tree: Any

    def outline(self) -> Any:
        return self.view.outline(self.tree)


def unread(view: View, tree: Any) -> Any:
    """A dict with a ``Node`` for each value. Anything else is read."""
    nodes = children(tree) if isinstance(tree, dict) and "instance" not in tree else {}
    if nodes and "dict" in tree:
        tree = {"dict": [[key, None] for key, _ in tree["dict"]]}
    elif nodes:
        content = tree["OrderedDict"]
        tree = {"OrderedDict": content | {"items": [[key, None] for key, _ in content["items"]]}}
    value = decoder_for(view, [tree], {}, None, "wanted").decode(tree)
    if nodes:
        value.update({key: Node(view, node) for key, node in nodes.items()})
    return value


def read(
    values: Mapping[Any, Any],
    live: Mapping[Any, Any] = {},
    *,
    classes: Classes = "wanted",
    progress: bool | None = None,
    stand_ins: Mapping[str, Any] = {},
) -> dict[Any, Any]:
    """The values of one source, verified. Where ``live`` has a DTensor, only this rank's part."""
    found = {k: read_whole(each) if _is_deferred(each) else each for k, each in values.items()}
    nodes = {k: each for k, each in values.items() if type(each) is Node}
    if nodes:
        view, trees = next(iter(nodes.values())).view, [each.tree for each in nodes.values()]
        outlines = {k: each.outline() for k, each in nodes.items()} if dtensor.in_use() else {}
        targets = dtensor.targets(paired(outlines, dict(live)))
        decoded = decoder_for(view, trees, targets, progress, classes, stand_ins).decode(trees)
        found.update(zip(nodes, decoded, strict=True))
    return found


def _is_deferred(value: Any) -> bool:
    """Whether it is from a DCP folder, which takes dicts and lists apart."""
    if type(value) in (dict, list):
        return any(map(_is_deferred, value.values() if type(value) is dict else value))
    return type(value) is Deferred


def shape_of(value: Any) -> tuple[int, ...] | None:
    """None for what is no tensor."""
    shape = getattr(value.outline() if type(value) is Node else value, "shape", None)
    return None if shape is None else tuple(shape)
