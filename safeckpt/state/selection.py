"""Which of a checkpoint's tensors go into the live modules: the names in ``skip`` that go inside.

Wherever stored names meet live ones (weights, flags, gradients, optimizer state), they pass
through ``Selection.taken``.
"""

import fnmatch
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TypeVar

T = TypeVar("T")

_FEW = 4


class Selection:
    """Names are dotted, and start with the module's own where there are several modules."""

    def __init__(
        self,
        skip: Collection[str] = (),
        live: Mapping[str, Hashable] = {},
        stored: Iterable[str] = (),
    ) -> None:
        """``live`` gives each name something that is equal for tensors that are tied."""
        names = list({**dict.fromkeys(stored), **live})
        #: What each name or glob in ``skip`` matches.
        self.matches = _matches(skip, names)
        found = {name for some in self.matches.values() for name in some}
        tied = {live[name] for name in found if name in live}
        if found := found | {name for name, identity in live.items() if identity in tied}:
            found.update(name for name in names if not found.isdisjoint(_prefixes(name)))
        self.skipped = frozenset(found)

    def taken(self, stored: Mapping[str, T], prefix: str = "") -> dict[str, T]:
        """What is to be loaded of these, under the live names. ``prefix`` completes their keys."""
        return {key: value for key, value in stored.items() if not self.skips(key, prefix)}

    def skips(self, key: object, prefix: str = "") -> bool:
        return bool(self.skipped) and f"{prefix}{key}" in self.skipped


def _prefixes(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)


def _matches(patterns: Collection[str], names: Collection[str]) -> dict[str, list[str]]:
    """A pattern matches a name, and all that is below it. ``*`` matches dots too."""
    found: dict[str, list[str]] = {pattern: [] for pattern in patterns}
    globs = {p: re.compile(fnmatch.translate(p)).match for p in found if re.search(r"[*?[]", p)}
    for name in names if found else ():
        prefixes = list(_prefixes(name))
        hits = {prefix for prefix in prefixes if prefix in found}
        for pattern in hits.union(p for p, match in globs.items() if any(map(match, prefixes))):
            found[pattern].append(name)
    return found


def patterns_for(names: Collection[str], others: Collection[str], prefix: str = "") -> list[str]:
    """A short ``skip`` that matches all of ``names`` and none of ``others``, after ``prefix``."""
    if len(names) <= _FEW:
        return [prefix + name for name in names]
    chosen: list[str] = []
    left, unfit = dict.fromkeys(names), set()
    for name in names:
        if name not in left:
            continue
        parts = ["*" if part.isdecimal() else part for part in name.split(".")]
        tails = (".".join(["*", *parts[-count:]]) for count in range(1, len(parts) - 1))
        for pattern in (*_prefixes(".".join(parts)), *tails, name):
            if pattern not in unfit and not _matches([pattern], others)[pattern]:
                break
            unfit.add(pattern)
        chosen.append(prefix + pattern)
        for covered in _matches([pattern], left)[pattern] if pattern != name else ():
            del left[covered]
    return chosen
