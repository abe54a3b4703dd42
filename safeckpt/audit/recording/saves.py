"""Sorts the script's saves into kinds, since a resume from one stands for its kind.

Two are alike if the same chain of calls has made them, and the same registered values have changed
by the next step. So an epoch whose end also decays the rate is another kind than one that does not.
"""

import re
import traceback
from collections.abc import Mapping
from types import FrameType

import xxhash

from safeckpt.audit.recording.roots import as_text
from safeckpt.audit.records import Site, Value

State = Mapping[str, Value]

_TELLING = ("rate", "setting", "value")  # the rest changes in every step
_INDEX = re.compile(r"\[\d+\]")


def site_of(frame: FrameType, step: int, *, is_scheduled: bool) -> Site:
    lines = [f"{each.f_code.co_filename}:{line}" for each, line in traceback.walk_stack(frame)]
    return Site(as_text(lines[0]), _digest(lines), step, is_scheduled)


def _digest(texts: list[str]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(texts).encode())


class Saves:
    """Those of one manager."""

    def __init__(self, sites: list[Site]) -> None:
        """The first of each kind is added to ``sites``."""
        self._sites = sites
        #: Those that no step has followed yet.
        self.open: list[tuple[Site, State]] = []

    def add(self, site: Site, state: State) -> None:
        if all(each.chain != site.chain for each in self._sites):
            self._sites.append(site)
        self.open.append((site, state))

    def stepped(self, now: State) -> dict[Site, Site]:
        """Each of those that were open, and it with its changes."""
        closed = {}
        for site, then in self.open:
            changed = (k for k, v in now.items() if v.kind in _TELLING and then.get(k) != v)
            changes = _digest(sorted({_INDEX.sub("", name) for name in changed}))
            closed[site] = site._replace(changes=changes)
            if site in self._sites:
                self._sites[self._sites.index(site)] = closed[site]
            elif all((each.chain, each.changes) != (site.chain, changes) for each in self._sites):
                self._sites.append(closed[site])
        self.open.clear()
        return closed
