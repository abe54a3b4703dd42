"""Modules and optimizers of which each rank holds a part: joining their trees, and cutting them."""

from collections.abc import Callable, Iterable
from typing import Any

from safeckpt.format.manifest import StoredObject
from safeckpt.format.tree import children

KINDS = ("module", "optimizer")

#: A module's notes that go by its keys.
_BY_KEY = ("gradients", "unreduced", "made", "devices", "omitted", "transient", "left_out")
_LISTS = ("eval", "frozen", "frozen_as_built", "uninitialized")
_MEMBERS = ("params", "param_names")


def keys_of(item: StoredObject) -> list[str]:
    """A module's keys, or the parameters that an optimizer has state for."""
    node = item.state if item.kind == "module" else children(item.state).get("state")
    return list(children(node))


def parameters_of(optimizer: StoredObject) -> list[str]:
    return [name for group in _groups(optimizer) for name in _list(children(group).get("params"))]


def joined(own: StoredObject, others: Iterable[StoredObject]) -> StoredObject:
    """Where both have something, ``own`` wins."""
    state, notes = own.state, own.notes
    for other in others:
        if own.kind == "module":
            state, theirs, mine = _join(state, other.state), children(other.notes), children(notes)
            found = {k: _join(mine.get(k), theirs[k]) for k in (*_BY_KEY, *_LISTS) if k in theirs}
            notes = _with(notes, found)
        else:
            moments = _join(children(state).get("state"), children(other.state).get("state"))
            groups = _join_groups(_list(children(state).get("param_groups")), _groups(other))
            state = _with(state, {"state": moments, "param_groups": groups})
    return StoredObject(kind=own.kind, state=state, notes=notes)


def cut_module(item: StoredObject, keeps: Callable[[str], bool]) -> StoredObject:
    found = children(item.notes)
    notes = _with(item.notes, {key: _cut(found[key], keeps) for key in _BY_KEY if key in found})
    return StoredObject(kind=item.kind, state=_cut(item.state, keeps), notes=notes)


def with_modes(item: StoredObject, own: StoredObject) -> StoredObject:
    """Stages have paths in common, such as the root, and each has its own mode there."""
    notes = _with(item.notes, {"eval": children(own.notes).get("eval")})
    return StoredObject(kind=item.kind, state=item.state, notes=notes)


def cut_optimizer(
    item: StoredObject,
    holds: Callable[[str], bool],
    updates: Callable[[str], bool],
    count: int,
    *,
    has_empty: bool = False,
) -> StoredObject:
    """It ``holds`` some parameters in ``count`` groups, and has state for those it ``updates``."""
    groups = []
    for at, group in enumerate(_groups(item)):
        found = children(group)
        stay = list(map(holds, _list(found.get("params"))))
        lists = {
            key: [each for each, yes in zip(_list(found[key]), stay, strict=False) if yes]
            for key in _MEMBERS
            if key in found
        }
        if any(stay) or (at < count and (has_empty or not stay)) or all(stay):
            groups.append(_with(group, lists))
    moments = _cut(children(item.state).get("state"), updates)
    state = _with(item.state, {"state": moments, "param_groups": groups})
    return StoredObject(kind=item.kind, state=state, notes=item.notes)


def _groups(optimizer: StoredObject) -> list[Any]:
    return _list(children(optimizer.state).get("param_groups"))


def _list(node: Any) -> list[Any]:
    return node if type(node) is list else []


def _join_groups(own: list[Any], others: list[Any]) -> list[Any]:
    """Groups with equal settings are one, as the stages of a model have made them alike."""

    def settings(group: Any) -> dict[str, Any]:
        return {key: value for key, value in children(group).items() if key not in _MEMBERS}

    groups = list(own)
    known = {name for group in own for name in _list(children(group).get("params"))}
    for index, other in enumerate(others):
        theirs = children(other)
        new = [name not in known for name in _list(theirs.get("params"))]
        if not any(new):
            continue
        alike = [at for at, group in enumerate(groups) if settings(group) == settings(other)]
        at = index if index in alike else alike[0] if alike else len(groups)
        mine = children(groups[at]) if alike else {}
        lists = {
            key: _list(mine.get(key)) + [x for x, yes in zip(theirs[key], new, strict=True) if yes]
            for key in _MEMBERS
            if key in theirs
        }
        groups[at : at + 1] = [_with(groups[at] if alike else other, lists)]
    return groups


def _pairs(node: Any) -> list[Any] | None:
    if not isinstance(node, dict):
        return None
    pairs: list[Any] | None = node.get("dict", node.get("OrderedDict", {}).get("items"))
    return pairs


def _rebuilt(node: Any, pairs: list[Any]) -> Any:
    return (
        {"dict": pairs}
        if "dict" in node
        else {"OrderedDict": node["OrderedDict"] | {"items": pairs}}
    )


def _with(node: Any, changes: dict[str, Any]) -> Any:
    if (pairs := _pairs(node)) is None:
        return node
    kept = [[key, changes.get(key, value) if type(key) is str else value] for key, value in pairs]
    known = children(node)
    return _rebuilt(node, kept + [[k, v] for k, v in changes.items() if k not in known])


def _cut(node: Any, keeps: Callable[[str], bool]) -> Any:
    if (pairs := _pairs(node)) is None:
        return node
    return _rebuilt(node, [pair for pair in pairs if type(pair[0]) is not str or keeps(pair[0])])


def _join(own: Any, other: Any) -> Any:
    if type(own) is list and type(other) is list:
        return list(dict.fromkeys(own + other))
    if _pairs(own) is None or _pairs(other) is None:
        return other if own is None else own
    known = children(own)
    node = _with(own, {key: value for key, value in children(other).items() if key not in known})
    versions = [each.get("OrderedDict", {}).get("attributes") for each in (own, other)]
    if all(versions):  # of the modules in a state dict
        mine, theirs = (dict(map(tuple, each)) for each in versions)
        node["OrderedDict"]["attributes"] = [[k, _join(v, theirs.get(k))] for k, v in mine.items()]
    return node
