"""A root and its mirror as one catalog, and whether they hold the same run."""

from safeckpt.catalog import Catalog
from safeckpt.errors import ConflictError, CorruptCheckpointError, warn
from safeckpt.format.notes import Notes
from safeckpt.format.stored import Stored
from safeckpt.storage.base import split
from safeckpt.storage.root import Name, Record


class BothSides(Catalog):
    """Each checkpoint comes from the first side that has a sound copy of it."""

    def __init__(self, near: Catalog, far: Catalog) -> None:
        super().__init__(near.root)
        self._sides = [near, far]
        self._held: list[dict[Name, Name]] = [{}, {}]  # each side's names, by their full ones

    @property
    def sides(self) -> list[Catalog]:
        return self._sides

    def __str__(self) -> str:
        return "{} (with its mirror {})".format(*self._sides)

    def side_of(self, name: Name) -> int:
        return self._sides.index(self._holders(name)[0])

    def survey(self) -> tuple[list[Name], list[Name]]:
        found = [side.survey() for side in self._sides]
        self._committed = {name for committed, _ in found for name in committed}
        others = {name for _, others in found for name in others} - self._committed
        self._held = [{name.full: name for name in committed} for committed, _ in found]
        return self._distinct(sorted(self._committed)), sorted(others)

    def read_notes(self, names: list[Name]) -> None:
        """Those of both sides, since an evaluator may see only one."""
        self.notes = dict.fromkeys(names, Notes())
        for side, held in zip(self._sides, self._held, strict=True):
            side.read_notes([held[name.full] for name in names if name.full in held])
            for name in (each for each in names if each.full in held):
                self.notes[name] |= side.notes_of(held[name.full])

    def open(self, name: Name) -> Stored | None:
        for side in self._holders(name):
            if stored := side.open(name):
                self.add(name, stored)
                return stored
        self._give_up(name)
        return None

    def reject(self, name: Name, error: CorruptCheckpointError) -> None:
        self._holders(name)[0].reject(name, error)
        if not self._holders(name):
            self._give_up(name)

    def _holders(self, name: Name) -> list[Catalog]:
        return [s for s in self._sides if s.are_committed([name]) and name not in s.corrupt]

    def _give_up(self, name: Name) -> None:
        if faults := [side.corrupt[name] for side in self._sides if name in side.corrupt]:
            self.corrupt[name] = " ".join(faults)
            self.distrusted.add(name)
        else:
            self._committed.discard(name)


def run_of(stored: Stored) -> str | None:
    """A run that was saved with no id goes by the token of that checkpoint's writer."""
    name = Name.parse(split(stored.path)[1])
    return stored.summary.run or (name.token if name else None)


def check_same_run(
    near: Catalog, here: list[Name], far: Catalog, there: list[Name], records: list[Record]
) -> None:
    """``here`` and ``there`` are the sides' checkpoints, and ``records`` the mirror's."""
    ours = _latest(near, here)
    if ours is None:
        return
    if not there and not records:
        if ours.summary.mirror == str(far):
            warn(f"The mirror {far} has lost this run's checkpoints. It is filled from {near}.")
        elif ours.summary.mirror:
            raise ConflictError(
                f"{near} holds a run that is mirrored to {ours.summary.mirror}, and {far} is "
                "empty. If this is a new run, give it a root of its own. To move that run's "
                "mirror, first copy its latest checkpoint there. Nothing was changed."
            )
        return
    theirs = _latest(far, there)
    run = run_of(theirs) if theirs else records[-1].run if records else None
    writers = {name[:2] for name in there} | {record[:2] for record in records}
    if run not in (None, run_of(ours)) and not any(name[:2] in writers for name in here):
        how = "hold" if ours.summary.run else "share no checkpoint, so they may hold"
        raise ConflictError(
            f"{near} and its mirror {far} {how} different runs, as when a scratch path is reused. "
            "Give each run a root and a mirror of its own, or delete the one that you no longer "
            "need. Nothing was changed."
        )


def _latest(catalog: Catalog, names: list[Name]) -> Stored | None:
    return next(filter(None, map(catalog.open, reversed(names))), None)
