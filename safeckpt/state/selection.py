"""Which of a checkpoint's tensors go into the live modules, and under which names.

A ``Renaming`` comes first, so ``skip`` sees the new names. Wherever those meet the live ones
(weights, flags, gradients, optimizer state), they pass through ``Selection.taken``.
"""

import fnmatch
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TypeVar

from safeckpt.errors import MismatchError

T = TypeVar("T")

_FEW = 4


class Renaming:
    """Maps dotted prefixes to others, all at once. The longest wins, and ``""`` is any name's."""

    def __init__(self, rename: Mapping[str, str] | None = None) -> None:
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(name, str) for pair in rename.items() for name in pair
        ):
            raise TypeError(
                f"rename is {rename!r:.80}. Pass a dict from stored names to live ones, such as "
                '{"model.fc": "model.head"}.'
            )
        self.rules = {old.rstrip("."): new.rstrip(".") for old, new in rename.items()}

    def __bool__(self) -> bool:
        return bool(self.rules)

    def rule(self, name: str) -> str | None:
        """The prefix by which this name moves."""
        found = [each for each in ("", *prefixes_of(name)) if each in self.rules] if self else []
        return found[-1] if found else None

    def __call__(self, name: str) -> str:
        old = self.rule(name)
        return name if old is None else dotted(self.rules[old], name[len(old) :].removeprefix("."))

    def unmatched(self, names: Iterable[str]) -> list[str]:
        found = {"", *(each for name in names for each in prefixes_of(name))}
        return [old for old in self.rules if old not in found]

    def require_distinct(self, names: Iterable[str], where: str) -> None:
        taken: dict[str, str] = {}
        for name in names:
            if (other := taken.setdefault(self(name), name)) != name:
                raise MismatchError(
                    f"rename gives {other} and {name} of {where} one name, {self(name)}. Rename "
                    "the one that you do not want to an unused name, and put that name in skip. "
                    "Nothing was changed."
                )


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
            found.update(name for name in names if not found.isdisjoint(prefixes_of(name)))
        self.skipped = frozenset(found)

    def taken(self, stored: Mapping[str, T], prefix: str = "") -> dict[str, T]:
        """What is to be loaded of these. ``prefix`` completes their keys."""
        return {key: value for key, value in stored.items() if not self.skips(key, prefix)}

    def skips(self, key: object, prefix: str = "") -> bool:
        return bool(self.skipped) and f"{prefix}{key}" in self.skipped


def prefixes_of(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _matches(patterns: Collection[str], names: Collection[str]) -> dict[str, list[str]]:
    """A pattern matches a name, and all that is below it. ``*`` matches dots too."""
    found: dict[str, list[str]] = {pattern: [] for pattern in patterns}
    globs = {p: re.compile(fnmatch.translate(p)).match for p in found if re.search(r"[*?[]", p)}
    for name in names if found else ():
        prefixes = list(prefixes_of(name))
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
        for pattern in (*prefixes_of(".".join(parts)), *tails, name):
            if pattern not in unfit and not _matches([pattern], others)[pattern]:
                break
            unfit.add(pattern)
        chosen.append(prefix + pattern)
        for covered in _matches([pattern], left)[pattern] if pattern != name else ():
            del left[covered]
    return chosen
