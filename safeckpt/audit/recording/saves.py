"""Sorts the script's calls of ``save()`` into kinds, since a resume from one stands for its kind.

Two are alike if the same chain of calls has made them, and the same registered values have changed
by the next step. So an epoch whose end also decays the rate is another kind than one that does not.
"""

import collections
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


class Saves:
    """Those of one manager."""

    def __init__(self, sites: list[Site]) -> None:
        """The first of each kind is added to ``sites``."""
        self._sites = sites
        self._counts = collections.Counter[str]()
        self._kinds: set[tuple[str, frozenset[str]]] = set()
        #: Those that no step has followed yet.
        self.open: list[tuple[Site, State]] = []

    def site(self, frame: FrameType, step: int) -> Site:
        lines = [f"{each.f_code.co_filename}:{line}" for each, line in traceback.walk_stack(frame)]
        chain = xxhash.xxh3_64_hexdigest(ascii(lines).encode())
        self._counts[chain] += 1
        return Site(as_text(lines[0]), chain, self._counts[chain], step)

    def add(self, site: Site, state: State) -> None:
        if all(each.chain != site.chain for each in self._sites):
            self._sites.append(site)
        self.open.append((site, state))

    def stepped(self, now: State) -> None:
        for site, then in self.open:
            changed = (k for k, v in now.items() if v.kind in _TELLING and then.get(k) != v)
            kind = site.chain, frozenset(_INDEX.sub("", name) for name in changed)
            if kind not in self._kinds and site not in self._sites:
                self._sites.append(site)
            self._kinds.add(kind)
        self.open.clear()
