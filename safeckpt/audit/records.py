"""What the audit and the script's processes tell each other, through files in one directory."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from safeckpt.version import __version__


class Value(NamedTuple):
    kind: str
    text: str  # a small value itself, or a digest


class Batches(NamedTuple):
    """What one loader has handed out since the last step."""

    digests: list[str]
    registered: bool = True
    threaded: bool = False  # to another thread than the one that steps


class Site(NamedTuple):
    """One of the script's calls of ``save()``, or a ``step()`` that ``save_every`` has saved in."""

    line: str  # with its file
    chain: str  # a digest of the calls that have led there
    step: int
    is_scheduled: bool
    changes: str = ""  # a digest of the names of what has changed by the next step, if one came


class Moment(BaseModel):
    """The script at a ``step()``, or at a ``save()`` of a manager that never steps."""

    manager: int = 0
    #: "saved" at the checkpoint, "restored" just after it is read, "step" for those that follow.
    event: str = "step"
    step: int
    batches: dict[str, Batches] = {}
    state: dict[str, Value] = {}
    #: What the script holds and no manager does.
    live: dict[str, Value] = {}


class Tally(BaseModel):
    """What one manager has done. Managers are told apart by their roots."""

    root: str
    scratch: str  # the name of the directory that stands in for the root
    asked_to_restore: bool = False
    restored: bool = False  # from its own root
    steps: bool = False  # whether it calls step()
    calls: list[int] = []  # the step of each call before the checkpoint, up to a limit
    compared: int = 0  # how many came after


class Status(BaseModel):
    """How far one process has come."""

    rank: int = 0
    managers: list[Tally] = []
    lead: int | None = None  # the manager that reached the step to save at
    saved_at: int | None = None
    closer: int | None = None  # the manager at whose step the process stopped
    sites: list[Site] = []  # the first save of each kind
    site: Site | None = None  # the one whose save is the checkpoint, if it is not the audit's

    @property
    def is_training(self) -> bool:
        return self.lead is not None or any(each.calls or each.compared for each in self.managers)


class Plan(BaseModel):
    version: str = __version__
    at: int | None = None
    steps: int | None = None
    #: Take the checkpoint from the script's own save of this kind, if one comes by ``at``.
    site: Site | None = None
    #: After its first step, a resume gets the first run's registered state and these variables.
    put_back: list[str] | None = None
    #: For a resume, how each rank ended the first run.
    first: dict[int, Status] = {}


@dataclass
class Recording:
    """One rank of one run."""

    status: Status
    moments: list[Moment] = field(default_factory=list)


class Folder:
    """The directory of one run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.plan, self.output = self.path / "plan.json", self.path / "output.txt"
        self.roots = self.path / "roots"
        self.reached = self.path / "reached"  # holds the id of each Python that the audit is in
        self.refused = self.path / "refused"  # says why a Python could not be watched
        self.kept = self.path.parent / "kept"  # the roots as they were at the checkpoint
        self.next = self.path.parent / "next"  # the same, a step later
        self.values = self.path.parent / "values"  # the script's variables then, by rank
        self.lock = self.path.parent / "lock"  # held for as long as the audit lives

    def write_status(self, status: Status) -> None:
        staged = self.path / f"{os.getpid()}.staged"
        staged.write_text(status.model_dump_json(), "utf-8")
        while True:
            try:
                return os.replace(staged, staged.with_suffix(".status"))
            except PermissionError:
                if os.name != "nt":  # there, it means that the audit is reading the old one
                    raise

    def append(self, moment: Moment) -> None:
        with open(self.path / f"{os.getpid()}.moments", "a", encoding="utf-8") as file:
            file.write(moment.model_dump_json() + "\n")

    def forget_moments(self) -> None:
        (self.path / f"{os.getpid()}.moments").unlink()

    def statuses(self) -> dict[Path, Status]:
        paths = sorted(self.path.glob("*.status"))
        return {path: Status.model_validate_json(path.read_bytes()) for path in paths}

    def recordings(self) -> list[Recording]:
        found = []
        for path, status in self.statuses().items():
            log = path.with_suffix(".moments")
            lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
            found.append(Recording(status, list(map(Moment.model_validate_json, lines))))
        return found


def copy_root(source: Path, target: Path) -> None:
    """By hard links where there are any: safeckpt never changes a file that it has written."""

    def link(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copyfile(old, new)

    shutil.rmtree(target, ignore_errors=True)
    if source.exists():
        shutil.copytree(
            source, target, copy_function=link, ignore=shutil.ignore_patterns(".*.lock")
        )
