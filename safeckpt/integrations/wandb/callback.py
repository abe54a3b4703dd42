"""Tells a W&B run of checkpoints and of a preemption."""

import contextlib
import functools
import math
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from signal import Signals
from typing import Any

import wandb

from safeckpt.callbacks import Callback
from safeckpt.catalog import Catalog
from safeckpt.checkpoint import Checkpoint
from safeckpt.errors import warn
from safeckpt.integrations.wandb import private, runs
from safeckpt.manager import CheckpointManager, setup_of
from safeckpt.policy.retention import Candidate, ranked


class WandbCallback(Callback):
    """Logs each checkpoint as a reference artifact, and ends a preempted run as preempted.

    ``run`` may be None or disabled on the ranks that do not log.
    """

    def __init__(self, run: "wandb.Run | None") -> None:
        if run is not None and not hasattr(run, "log_artifact"):
            raise TypeError(
                f"WandbCallback takes a W&B run, and got a {type(run).__name__}. Pass what "
                "safeckpt.integrations.wandb.init(root) returns."
            )
        private.reference("probe", "file:///")
        self._run = run
        self._best: list[Candidate] | None = None  # one at most, once the root has been looked at

    def on_restore(self, manager: CheckpointManager, checkpoint: Checkpoint | None) -> None:
        if run := self._live_run():
            self._start(manager, run, has_saved=False)

    def on_save(self, manager: CheckpointManager, checkpoint: Checkpoint) -> None:
        if not (run := self._live_run()):
            return
        self._start(manager, run, has_saved=True)
        path, metrics = checkpoint.path, checkpoint.metrics
        name = path.rpartition("/")[2]
        self._rank(manager, [Candidate(name, checkpoint.step, metrics)])
        is_best = any(each.name == name for each in self._best or ())
        with _tolerated(f"log {path}"):
            artifact = private.reference(
                re.sub(r"[^\w.-]", "-", f"safeckpt-{run.id}", flags=re.ASCII)[:128],
                path if "://" in path else Path(path).as_uri(),
            )
            plain = {key: _for_json(value) for key, value in metrics.items()}
            artifact.metadata = {"path": path, "step": checkpoint.step, "metrics": plain}
            run.log_artifact(artifact, aliases=["latest", "best"] if is_best else ["latest"])

    def on_preempt(self, manager: CheckpointManager, signal: Signals) -> None:
        # Ctrl-C is no preemption: a sweep would requeue the trial.
        if signal != Signals.SIGINT and (run := self._live_run()):
            with _tolerated("mark the run as preempted"):
                run.mark_preempting()
                run.finish(exit_code=128 + signal)  # left to itself, W&B would record 0

    def _live_run(self) -> "wandb.Run | None":
        # Lightning's stand-in for a run has a function for every attribute.
        return self._run if self._run is not None and not self._run.disabled else None

    def _start(self, manager: CheckpointManager, run: wandb.Run, *, has_saved: bool) -> None:
        setup = setup_of(manager)
        if self._best is None:
            if setup.rank == 0:
                runs.claim(setup.roots, run, has_saved=has_saved)
            self._best = []
            _outlive_the_service(run, manager)
            for catalog in map(Catalog, setup.roots if setup.ranking else ()):
                catalog.read_notes(names := catalog.survey()[0])
                self._rank(manager, catalog.candidates(names, with_metrics=True))

    def _rank(self, manager: CheckpointManager, more: list[Candidate]) -> None:
        if ranking := setup_of(manager).ranking:
            self._best = ranked([*(self._best or ()), *more], *ranking)[:1]


def _outlive_the_service(run: wandb.Run, manager: CheckpointManager) -> None:
    """A scheduler's signal ends W&B's own process too. The step must still come to its save."""
    log, watched = run.log, weakref.ref(manager)

    @functools.wraps(log)
    def tolerant(*args: Any, **kwargs: Any) -> None:
        try:
            log(*args, **kwargs)
        except ConnectionError:
            if not getattr(watched(), "preempted", False):
                raise

    for owner in (run, wandb) if wandb.run is run else (run,):
        vars(owner)["log"] = tolerant


def _for_json(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _tolerated(what: str) -> Iterator[None]:
    """A tracker's trouble must neither stop training nor change a preempted job's status."""
    try:
        yield
    except Exception as error:
        warn(f"W&B could not {what}: {error!r}. The checkpoint itself is saved.")
