"""The ``rename`` and the ``skip`` that would make stored tensors fit a module."""

import json
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from safeckpt.state.selection import Renaming, dotted, patterns_for, prefixes_of

#: By name, something that is equal for tensors that fit each other.
Forms = Mapping[str, Hashable]

_FEW, _MOST = 4, 200


class Remedy(NamedTuple):
    rename: dict[str, str]
    skip: list[str]

    def below(self, name: str) -> "Remedy":
        """With a module's own name in front."""
        rename = {dotted(name, old): dotted(name, new) for old, new in self.rename.items()}
        return Remedy(rename, [dotted(name, pattern) for pattern in self.skip])

    def __or__(self, other: "Remedy") -> "Remedy":
        return Remedy(self.rename | other.rename, [*self.skip, *other.skip])

    def advice(self, more: "Remedy | None") -> str:
        """Lines for an error, with the arguments to pass in place of these."""
        if more is None or not 0 < len(more.rename) + len(more.skip) <= _MOST:
            return ""
        terms = ["what it renames is the same on both sides"] * bool(more.rename)
        terms += ["what it skips may stay as it is now"] * bool(more.skip)
        both = (self | more)._asdict().items()
        text = ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in both if v)
        return f"Or pass this, if {' and '.join(terms)}:\n  {text}\n"


def for_objects(stored: Mapping[str, str], live: Mapping[str, str], *, may_rename: bool) -> Remedy:
    """Each has the kinds, by name, of the objects that the other side lacks."""
    rename, counts = {}, [Counter(side.values()) for side in (stored, live)]
    for old, kind in stored.items() if may_rename else ():
        new = next((name for name in live if live[name] == kind), old)
        if counts[0][kind] == counts[1][kind] == 1 and _parent(old) == _parent(new):
            rename[old] = new
    if "container" in (stored[old] for old in rename):  # its members follow it
        moved = Renaming(rename)
        rename |= {old: moved(old) for old in stored if moved(old) in live}
    paired = {*rename, *rename.values()}
    return Remedy(rename, [name for name in {**stored, **live} if name not in paired])


def propose(
    stored: Forms,
    live: Forms,
    misfits: Collection[str],
    ties: Mapping[str, Hashable],
    *,
    may_rename: bool,
    tolerated: Collection[str] = (),
) -> Remedy | None:
    """None if nothing would be left to load. ``ties`` is as ``Selection`` takes it."""
    settled = {*stored, *live}.difference(misfits)
    old, new = ({k: v for k, v in side.items() if k not in settled} for side in (stored, live))
    pairs = _pairs(old, new, settled) if may_rename else {}
    renaming = Renaming(_rules(pairs, settled))
    moved = Counter(map(renaming, stored))
    if max(moved.values(), default=0) > 1:
        pairs, renaming, moved = {}, Renaming(), Counter()
    fitting = settled.union(pairs.values())
    refused = [key for key in misfits if key not in tolerated]
    left = [renaming(key) for key in refused if key in stored]
    left += [key for key in refused if key in live or key not in stored]
    left += [key for key in moved if key in live and key not in stored]  # beside its layer
    bad = dict.fromkeys(key for key in left if key not in fitting)
    identities = {ties[key] for key in bad if key in ties}
    bad |= dict.fromkeys(key for key, identity in ties.items() if identity in identities)
    good = fitting.difference(bad)
    return Remedy(renaming.rules, _cover(bad, good)) if good else None


def _pairs(stored: Forms, live: Forms, settled: Collection[str]) -> dict[str, str]:
    """The tensors of layers that hold the same, and whose names end or start as no other's does."""
    partly = set(map(_parent, settled))
    left, right = (_layers(side, partly) for side in (stored, live))
    depth = max((layer.count(".") + 1 for layer in left), default=0)
    cuts = [slice(-count, None) for count in range(depth, 0, -1)]
    pairs: dict[str, str] = {}
    for cut in (*cuts, *(slice(count) for count in range(depth, -1, -1))):
        buckets: dict[Hashable, tuple[list[str], list[str]]] = {}
        for side, layers in enumerate((left, right)):
            for layer, forms in layers.items():
                alike = frozenset(forms.items()), tuple(layer.split(".")[cut])
                buckets.setdefault(alike, ([], []))[side].append(layer)
        for olds, news in buckets.values():
            if len(olds) == len(news) == 1 and olds != news:
                pairs |= {dotted(*olds, leaf): dotted(*news, leaf) for leaf in left.pop(*olds)}
                del right[news[0]]
    staying = {prefix for name in settled for prefix in prefixes_of(name)}
    return {} if any(_jumps(*pair, staying) for pair in pairs.items()) else pairs


def _layers(forms: Forms, but: Collection[str]) -> dict[str, dict[str, Hashable]]:
    layers: dict[str, dict[str, Hashable]] = {}
    for name, form in forms.items():
        layer, _, leaf = name.rpartition(".")
        if layer not in but:
            layers.setdefault(layer, {})[leaf] = form
    return layers


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _jumps(old: str, new: str, staying: Collection[str]) -> bool:
    """Whether a numbered layer would pass one that stays. More likely, both have moved along."""
    for before, after in zip(prefixes_of(old), prefixes_of(new), strict=False):
        if before != after:
            ends = [name.rpartition(".")[2] for name in (before, after)]
            if not all(end.isdecimal() and len(end) < 5 for end in ends):
                return False
            between = range(*sorted(map(int, ends)))
            return any(dotted(_parent(before), str(at)) in staying for at in between[1:])
    return False


def _rules(pairs: Mapping[str, str], settled: Collection[str]) -> dict[str, str]:
    """The shortest prefixes that make these moves, and move nothing that is settled."""
    options = {}
    for old, new in pairs.items():
        before, after = old.split("."), new.split(".")
        options[old] = [(old, new)]
        while before and after and before.pop() == after.pop():
            options[old].insert(0, (".".join(before), ".".join(after)))
    votes = Counter(rule for rules in options.values() for rule in rules)
    below = Counter(each for name in (*pairs, *settled) for each in ("", *prefixes_of(name)))
    return dict(
        next((rule for rule in rules if votes[rule] == below[rule[0]]), rules[-1])
        for rules in options.values()
    )


def _cover(bad: Collection[str], good: Collection[str]) -> list[str]:
    """Whole layers by their names if they are few, and else globs."""
    taken = {prefix for name in good for prefix in prefixes_of(name)}
    layers = {next((p for p in prefixes_of(name) if p not in taken), name): None for name in bad}
    if len(layers) <= _FEW:
        return list(layers)
    return min(list(layers), patterns_for(bad, good), key=len)
