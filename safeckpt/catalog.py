"""Finding checkpoints: what a root holds, what a path names, and which one a request means."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

from safeckpt.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    CorruptCheckpointWarning,
    FormatVersionError,
    bullets,
    warn,
)
from safeckpt.format import single
from safeckpt.format.lookalikes import mistaken
from safeckpt.format.manifest import PREFIX
from safeckpt.format.notes import Notes, mark, read_notes, unmark
from safeckpt.format.stored import Stored
from safeckpt.policy.retention import Candidate, ranked
from safeckpt.storage import Location, Options, resolve
from safeckpt.storage.base import Store, join, split
from safeckpt.storage.root import MANIFEST, Name, Root, is_data_file, slim_copy
from safeckpt.storage.strays import unusable
from safeckpt.threads import parallel_map

T = TypeVar("T")

_PICK = re.compile(r"(.+)@(latest|best|[0-9]+)", re.DOTALL)
_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


class Catalog:
    """The checkpoints of a root. Only their notes change, so the rest is looked at once."""

    def __init__(self, root: Root) -> None:
        self.root = root
        #: Those found corrupt since the last search began, and why.
        self.corrupt: dict[Name, str] = {}
        #: Those ever found corrupt, and not restored since. They count for no retention rule.
        self.distrusted: set[Name] = set()
        #: Directories that have no manifest and are not worth another look until the next search.
        self.ignored: set[Name] = set()
        self._others: list[Name] = []  # as of the last survey
        self._committed: set[Name] = set()
        self._metrics: dict[Name, Mapping[str, Any]] = {}
        self._rescues: set[Name] = set()
        #: As they were when they were last read.
        self.notes: dict[Name, Notes] = {}
        #: By checkpoint, the slim copies of it that are committed too. They are not listed.
        self.copies: dict[Name, list[Name]] = {}

    def __str__(self) -> str:
        return str(self.root)

    @property
    def sides(self) -> list["Catalog"]:
        """The catalogs of the roots that its checkpoints are in: two, if there is a mirror."""
        return [self]

    def side_of(self, name: Name) -> int:
        return 0

    def survey(self) -> tuple[list[Name], list[Name]]:
        """The committed directories and the others, each oldest first."""
        names = self.root.names()
        while True:
            self._committed.intersection_update(names)
            self.ignored.intersection_update(names)
            self._metrics = {name: self._metrics[name] for name in names if name in self._metrics}
            self.notes = {name: self.notes[name] for name in names if name in self.notes}
            new = [n for n in names if n not in self._committed and n not in self.ignored]
            found = parallel_map(self.root.is_committed, new, self.root.store.threads)
            self._committed.update(name for name, yes in zip(new, found, strict=True) if yes)
            others = self._others = [name for name in new if name not in self._committed]
            # One that was deleted since the listing may have made way for one that it missed.
            if not others or set(again := self.root.names()) <= set(names):
                return self._distinct([name for name in names if name in self._committed]), others
            names = again

    def _distinct(self, committed: list[Name]) -> list[Name]:
        first: dict[Name, Name] = {}
        self.copies = {}
        for name in committed:
            if (other := first.setdefault(name.full, name)) != name:
                self.copies.setdefault(other, []).append(name)
        return list(first.values())

    def read_notes(self, names: list[Name]) -> None:
        def read(name: Name) -> None:
            notes = read_notes(self.root.store, self.root.directory(name), self.notes.get(name))
            if notes is None:
                self._committed.discard(name)
            else:
                self.notes[name] = notes

        parallel_map(read, names, self.root.store.threads)

    def notes_of(self, name: Name) -> Notes:
        return self.notes.get(name) or Notes()

    def delete(self, name: Name, mark_as: str) -> bool:
        """Delete a checkpoint, unless it has got a note since its notes were last read."""
        store, directory, known = self.root.store, self.root.directory(name), self.notes_of(name)
        if mark(store, directory, mark_as, known) not in (None, known):
            unmark(store, directory, mark_as)
            return False
        for each in (*self.copies.get(name, ()), name):
            self.root.delete(each)
        return True

    def replace(self, name: Name, copy: Name) -> None:
        """After it has been slimmed."""
        self._committed.discard(name)
        self._committed.add(copy)
        self.ignored.add(name)  # a user's files may keep the directory there
        self.notes[copy] = self.notes_of(name)
        if name in self._metrics:
            self._metrics[copy] = self._metrics[name]

    def forget(self, name: Name) -> None:
        """After an attempt to delete it."""
        self._committed.discard(name)

    def unusable(self, above: Name | None = None) -> list[str]:
        """Why directories of the last survey that look like checkpoints cannot be used."""
        names = [name for name in self._others if above is None or name > above]
        found = parallel_map(partial(unusable, self.root), names, self.root.store.threads)
        return list(filter(None, found))

    def open_committed(self) -> dict[Name, Stored]:
        """Every checkpoint whose summary reads, oldest first. ``corrupt`` has the others."""
        opened: dict[Name, Stored] = {}
        while True:
            names = self.survey()[0]
            opened |= self._open_all([name for name in names if name not in opened])
            self.read_notes([name for name in names if name not in self.notes])
            if self.are_committed(names):
                return {name: opened[name] for name in names if name in opened}

    def are_committed(self, names: list[Name]) -> bool:
        """False once one of them has been found deleted, which makes their listing stale."""
        return self._committed.issuperset(names)

    def add(self, name: Name, stored: Stored) -> None:
        self._committed.add(name)
        self._metrics[name] = stored.metrics
        if stored.summary.rescue:
            self._rescues.add(name.full)

    def open(self, name: Name) -> Stored | None:
        """The checkpoint, or None if its summary does not read."""
        try:
            stored = Stored(self.root.store, self.root.directory(name))
        except CorruptCheckpointError as error:
            self.reject(name, error)
            return None
        self.add(name, stored)
        return stored

    def _open_all(self, names: list[Name]) -> dict[Name, Stored]:
        found = parallel_map(self.open, names, self.root.store.threads)
        return {name: stored for name, stored in zip(names, found, strict=True) if stored}

    def reject(self, name: Name, error: CorruptCheckpointError) -> None:
        if not self.root.is_committed(name):  # it was deleted under the reader
            self._committed.discard(name)
        else:
            self.corrupt[name] = str(error)
            self.distrusted.add(name)

    def candidates(self, names: list[Name], with_metrics: bool) -> list[Candidate]:
        """Committed checkpoints as the retention rules see them."""
        known = self._metrics.keys() | self.corrupt.keys()
        if with_metrics:
            self._open_all([name for name in names if name not in known])
        for name in {name[:2]: name for name in names}.values():  # a rescue is its job's last save
            with contextlib.suppress(FormatVersionError):
                self._open_once(name)
        return [
            Candidate(
                str(name),
                name.step,
                self._all_metrics(name),
                name in self.distrusted,
                name.full in self._rescues,
            )
            for name in names
            if name in self._committed
        ]

    def _all_metrics(self, name: Name) -> Mapping[str, Any]:
        saved, notes = self._metrics.get(name, {}), self.notes.get(name)
        return {**saved, **notes.metrics} if notes and notes.files else saved

    def is_newer_format(self, name: Name) -> bool:
        try:
            self._open_once(name)
        except FormatVersionError:
            return True
        return False

    def _open_once(self, name: Name) -> None:
        if name not in self._metrics and name not in self.corrupt:
            self.open(name)


def is_checkpoint(store: Store, path: str) -> bool:
    """Whether a directory is one checkpoint, under any name, as opposed to a root."""
    names = store.names(path)
    if any(map(Name.parse, names)):
        return False
    if Name.parse(split(path)[1]):
        return True
    if MANIFEST not in names:
        return False
    manifest = join(path, MANIFEST)  # which may be the user's own
    return any(map(is_data_file, names)) or (
        store.is_file(manifest)
        and store.read(manifest, 0, min(store.size(manifest), len(PREFIX))) == PREFIX
    )


def open_at(store: Store, path: str) -> Stored | None:
    """The checkpoint or the single file at a path. None if the path can only be a root."""
    where = store.describe(path)
    if store.is_file(path):
        if split(path)[1] == MANIFEST:
            return Stored(store, split(path)[0])
        if not single.is_ours(store, path):
            raise CheckpointNotFoundError(
                mistaken(store, path)
                or f"{where} is a file that safeckpt did not write, or whose start is damaged. "
                "safeckpt.load and safeckpt.load_weights read torch.save and safetensors files."
            )
        return single.StoredFile(store, path)
    if not is_checkpoint(store, path):
        return None
    if store.names(path):
        return Stored(store, path)
    raise CheckpointNotFoundError(f"{where} does not exist. Retention may have deleted it.")


def parse_which(which: object) -> str | int | None:
    """``"latest"``, ``"best"`` or a step; None for anything else."""
    if isinstance(which, Integral) and not isinstance(which, bool):
        return int(which)
    if isinstance(which, str) and which.isdecimal() and not os.path.exists(which):
        return int(which)
    return which if isinstance(which, str) and which in ("latest", "best") else None


def pick(location: Location, options: Options) -> tuple[Store, str, str | int | None]:
    """A place, and what follows the ``@`` of ``ROOT@latest``, ``ROOT@best`` or ``ROOT@STEP``.

    A name that ends like that is taken literally if it is there.
    """
    store, path = resolve(location, options)
    text = str(location) if "://" in str(location) else os.fsdecode(location)
    match = _PICK.fullmatch(text)
    if match is None or store.is_file(path) or store.names(path):
        return store, path, None
    store, path = resolve(match[1], options)
    if store.is_file(path) or is_checkpoint(store, path):
        raise ValueError(
            f"{store.describe(path)} is not a root, so there is no @{match[2]} to pick in it."
        )
    return store, path, int(match[2]) if match[2].isdecimal() else match[2]


class Search:
    """The checkpoints of a root to try for one request, in turn."""

    def __init__(
        self, catalog: Catalog, which: str | int, ranking: tuple[str, str] | None = None
    ) -> None:
        self.catalog, self.which, self.ranking = catalog, which, ranking
        self._found: Name | None = None
        for each in (catalog, *catalog.sides):  # they may have been repaired or brought back
            each.corrupt.clear()
            each.ignored.clear()

    def next(self) -> tuple[Name, Stored] | None:
        """The next to try. None only for the latest of a root that has none."""
        catalog = self.catalog
        while True:  # listed anew each time, since a writer's retention may be at work
            names = catalog.survey()[0]
            name: Name | None
            if self.which == "best":
                name = self._best(names)
                if name is None:
                    continue
            elif self.which == "latest":
                name = self._latest(names)
            else:
                name = self._at_step(names)
            if name is None:
                return None
            if name in catalog.corrupt:
                raise CorruptCheckpointError(
                    f"{catalog.corrupt[name]}\nName another checkpoint: `safeckpt verify "
                    f"{catalog.root}` shows which are sound. Nothing was changed."
                )
            if stored := catalog.open(name):
                self._found = name
                return name, stored

    def warnings(self) -> list[str]:
        """What was passed over on the way to the one that ``next`` gave last."""
        found, lines = self._found, []
        for side in self.catalog.sides if found else ():
            lines += [
                f"Passed over the corrupt checkpoint of step {name.step}: {fault}"
                for name, fault in sorted(side.corrupt.items(), reverse=True)
                if self.which == "best" or (found and name >= found)
            ]
            if isinstance(self.which, str):
                doubts = side.unusable(found if self.which == "latest" else None)
                lines += [f"Passed over what may be a checkpoint: {doubt}" for doubt in doubts]
        if found and self.which == "best":
            lines += [
                f"Passed over metrics that were added to step {name.step}: {file} is damaged."
                for name, notes in self.catalog.notes.items()
                for file in notes.damaged
            ]
        return lines

    def _latest(self, names: list[Name]) -> Name | None:
        catalog = self.catalog
        for name in reversed(names):
            if name not in catalog.corrupt:
                return name
        remedy = "or start over in another root. Nothing was changed."
        if names:
            raise CorruptCheckpointError(
                f"Every checkpoint in {catalog} is corrupt:\n"
                f"{bullets([catalog.corrupt[name] for name in reversed(names)])}\n"
                f"Bring one back from a backup, {remedy}"
            )
        if doubts := [doubt for side in catalog.sides for doubt in side.unusable()]:
            raise OSError(
                f"{catalog} holds what look like checkpoints, and none can be used:\n"
                f"{bullets(doubts)}\nMount or repair them, {remedy}"
            )
        return None

    def _at_step(self, names: list[Name]) -> Name:
        for name in reversed(names):
            if name.step == self.which:
                return name
        steps = ", ".join(map(str, sorted({name.step for name in names})[-20:])) or "none"
        raise CheckpointNotFoundError(
            f"{self.catalog} has no checkpoint of step {self.which}. Its last steps: {steps}."
        )

    def _best(self, names: list[Name]) -> Name | None:
        """None if one was deleted meanwhile, perhaps for a better one."""
        catalog = self.catalog
        if not names:
            raise CheckpointNotFoundError(f"{catalog.root} has no checkpoint.")
        ranking = self.ranking or self._saved_ranking(names)
        catalog.read_notes(names)
        found = catalog.candidates(names, with_metrics=True)
        if not catalog.are_committed(names):
            return None
        if ranking is None:
            raise CheckpointNotFoundError(
                f"{catalog.root} has no best checkpoint: its run had no monitor. Give the "
                "manager a monitor and a mode, or name a step."
            )
        monitor, mode = ranking
        # One whose data is corrupt is still the best: another is not what was asked for.
        order = ranked([Candidate(c.name, c.step, c.metrics) for c in found], monitor, mode)
        best = Name.parse(order[0].name) if order else None
        if best is None:
            raise CheckpointNotFoundError(
                f"No checkpoint in {catalog.root} has a number for the metric {monitor!r}. "
                f"Save with metrics={{{monitor!r}: ...}}."
            )
        return best

    def _saved_ranking(self, names: list[Name]) -> tuple[str, str] | None:
        for stored in filter(None, map(self.catalog.open, reversed(names))):
            if stored.summary.monitor and stored.summary.mode:
                return stored.summary.monitor, stored.summary.mode
        return None


def still_at(store: Store, path: str, kind: type[Stored] = Stored) -> str:
    """Where a checkpoint that was once committed is now. Raises if it has been deleted."""
    marker = path if kind is single.StoredFile else join(path, MANIFEST)
    if found := path if store.is_file(marker) else slim_copy(store, path):
        return found
    raise CheckpointNotFoundError(
        f"{store.describe(marker)} does not exist: the checkpoint has been deleted, or its save "
        "did not finish. To keep one from retention while you use it, pin() it."
    ) from None


def read_from(store: Store, path: str, which: str | int, read: Callable[[Stored], T]) -> T:
    """Apply ``read`` to the checkpoint at a path, or to the first sound one of a root."""
    stored = None
    try:
        if stored := open_at(store, path):
            if isinstance(which, int) and which != stored.summary.step:
                raise CheckpointNotFoundError(f"{stored.location} is not of step {which}.")
            return read(stored)
    except (CorruptCheckpointError, CheckpointNotFoundError):
        if not (stored or Name.parse(split(path)[1])) or store.is_file(path):
            raise
        if (now := still_at(store, path)) == path:
            raise
        return read_from(store, now, which, read)
    search = Search(Catalog(Root(store, path)), which)
    while found := search.next():
        try:
            result = read(found[1])
        except CorruptCheckpointError as error:
            search.catalog.reject(found[0], error)
            continue
        for message in search.warnings():
            warn(message, CorruptCheckpointWarning)
        return result
    files = [name for name in sorted(store.names(path)) if name.endswith(_WEIGHTS)]
    hint = f" To read one of its files, name it: {', '.join(files[:5])}." if files else ""
    raise CheckpointNotFoundError(f"There is no checkpoint at {store.describe(path)}.{hint}")


def lineage(store: Store, stored: Stored, count: int) -> list[Stored]:
    """Up to ``count`` checkpoints of distinct steps that led to this one, which comes last."""
    parent, last = split(stored.path)
    found, catalog = [stored], Catalog(Root(store, parent))
    if (end := Name.parse(last)) is None:
        return found
    spans = [(Name.parse(a) or (), Name.parse(b) or ()) for a, b in stored.summary.abandoned]
    for name in reversed(catalog.survey()[0]):
        is_abandoned = any(after < name.full <= through for after, through in spans)
        if len(found) < count and name < end and name.step < end.step and not is_abandoned:
            found.append(read_from(store, catalog.root.directory(name), "latest", lambda s: s))
            end = name
    return found[::-1]
