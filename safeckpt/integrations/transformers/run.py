"""One call of ``train()``: its manager, and what happens at each point of the trainer's loop."""

import collections
import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.data_loader import DataLoaderAdapter

from safeckpt import hooks, rng
from safeckpt.checkpoint import Checkpoint
from safeckpt.data.loader import vouch_for
from safeckpt.errors import CheckpointWarning, MismatchError, Preempted, bullets, warn
from safeckpt.files import load_weights
from safeckpt.integrations.accelerate.loader import prepare_loader
from safeckpt.integrations.loaders import resumable
from safeckpt.integrations.options import TRAINER
from safeckpt.integrations.patching import replaced
from safeckpt.integrations.transformers import adapters, origin, parts
from safeckpt.integrations.transformers.exporter import Exporter
from safeckpt.integrations.transformers.options import BEST, Options
from safeckpt.integrations.transformers.place import Place
from safeckpt.integrations.transformers.progress import Progress
from safeckpt.integrations.transformers.start import Start
from safeckpt.manager import (
    CheckpointManager,
    forgo_last_save,
    keep_for_rescue,
    mark,
    replay,
    signal_on_any_rank,
    step_to,
)
from safeckpt.state.modules.frozen import always_store
from safeckpt.storage import describe

if TYPE_CHECKING:
    from safeckpt.integrations.transformers.private import Internals


class Run:
    """Its methods stand in the order in which the trainer comes to them.

    A *boundary* is where the trainer logs, evaluates and saves: after each step and each epoch.
    Only there is the state whole, so only there does the manager step or save.
    """

    def __init__(
        self, trainer: Any, internals: "Internals", options: Options, request: Any, trial: Any
    ) -> None:
        self._trainer, self._internals, self._options = trainer, internals, options
        folder = internals.folder()
        self._where = options.place(str(folder), trial)
        #: Under an audit, where the ``checkpoint-N`` folders go instead.
        self.stand_in = hooks.observer and hooks.observer.stand_in(describe(folder), "write")
        if self.stand_in:
            if request is True or (request and _is_in(request, folder)):
                request = None  # the real run's past
            (folder := Path(self.stand_in)).mkdir(exist_ok=True)
        self._exporter = Exporter(trainer, internals, folder)
        self.start = Start(trainer, origin.find(request, folder, self._where))
        #: Holds the manager's ``with`` block.
        self.stack = contextlib.ExitStack()
        self.is_open = False
        #: From a resume until its first epoch is under way.
        self.is_returning = self.start.origin is not None
        #: From when a callback leaves a step between two of its batches, until the next step.
        self.is_torn = False
        self._is_at_boundary = False
        #: Takes back the effects of the callbacks that are running.
        self._undo: Callable[[], object] = object

    # Starting.

    def locate(self, updates_per_epoch: int) -> int | None:
        """The first epoch to enter, if any."""
        self.progress = Progress(self._trainer, self._internals)
        self._updates_per_epoch = updates_per_epoch
        is_meant = self._options.restoring.get("new_hyperparameters")
        self.start.locate(self.progress, updates_per_epoch, compare=not is_meant)
        return self.start.place.epoch if self.start.place else None

    def before_wrapping(self) -> None:
        model = self._trainer.model
        self._is_peft = adapters.is_peft(model)
        self._unbuildable = (
            adapters.made_by_script(model, self._internals.was_loaded) if self._is_peft else []
        )

    def open(self, model: Any, loader: Any) -> Any:
        """Build the manager and restore. Returns the loader to train on."""
        trainer, args, source = self._trainer, self._trainer.args, self.start.origin
        seed = args.seed if args.data_seed is None else args.data_seed
        if isinstance(loader, DataLoaderAdapter):
            loader = prepare_loader(trainer.accelerator, loader, seed=seed)
        self._loader = trainer.callback_handler.train_dataloader = resumable(loader, seed=seed)
        vouch_for(self._loader)
        always_store(getattr(module, name) for module, name in self._unbuildable)
        given = self._given = self._options.for_manager(args, is_peft=self._is_peft) | self._where
        own = given.get("objects") or {}
        self._parts = {k: v for k, v in parts.of(trainer).items() if not _is_among(v, own)}
        given["objects"] = {**self._parts, **own, TRAINER: self.progress}
        manager = self._manager = CheckpointManager(
            model=model,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
            loader=self._loader,
            **given,
        )
        self.stack.enter_context(manager)
        if isinstance(source, Checkpoint):
            as_built = mark(manager, [TRAINER])
            manager.restore(source, **self._options.restoring)
            self._undo = replay(manager, as_built)
        else:
            manager.restore()
            if source:  # only now, as the manager notes what the script has built
                self._internals.load_stock(source)
                manager.global_step, self._undo = trainer.state.global_step, replay(manager)
        self.is_open = True
        return self._loader

    def after_train_begin(self) -> None:
        self._take_back()
        if self.is_returning:
            self.start.fill(self.progress)  # the trainer has reset its counters
            self._exporter.find_best()
            self._exporter.repair(self.progress.exported)
            if self.start.saved and self.start.saved["owes_on_save"]:
                self.progress.repeat_on_save()

    def _take_back(self) -> None:
        undo, self._undo = self._undo, object
        undo()

    # Training.

    def before_epoch_begin(self) -> None:
        """In a resumed epoch, ``on_epoch_begin`` runs again, and sees what it saw."""
        place, progress = self.start.place, self.progress
        if self.is_returning and place and place.updates:
            top = {} if self._options.restoring.get("skip") else progress.top
            self._undo = replay(self._manager, top.get("manager"))
            progress.rewind(top.get("own"), place.epoch)
        else:
            progress.top = {"manager": mark(self._manager, [TRAINER]), "own": progress.mark()}

    def begin_epoch(self, epoch: int, boundary: Callable[[], None]) -> tuple[Iterable[Any], int]:
        """The epoch's batches, and how many of its steps are behind the run.

        ``boundary`` logs, evaluates and saves, which a rescued step may still have to.
        """
        self._take_back()
        start, trainer = self.start, self._trainer
        place = self.progress.place = (self.is_returning and start.place) or Place(epoch)
        self.is_returning, self._first_step = False, trainer.state.global_step - place.updates
        if not place.updates:
            return self._loader, 0
        trainer.control.should_training_stop |= start.is_finished
        if pending := self.progress.pending:
            self.progress.ask_again()
            self._manager.global_step -= 1
            boundary()
        is_stopped = trainer.control.should_training_stop or trainer.control.should_epoch_stop
        if place.is_spent or (pending and is_stopped):
            return (), place.updates
        return self._past(place) if start.stock else self._loader, place.updates

    def _past(self, place: Place) -> Iterable[Any]:
        """A stock checkpoint has no position of its loader, so its batches are read and dropped."""
        self._loader.set_epoch(place.epoch)
        batches = iter(self._loader.track(self._loader))
        count = place.updates * self._trainer.args.gradient_accumulation_steps
        collections.deque(itertools.islice(batches, count), maxlen=0)
        return batches

    def has_counted(self) -> bool:
        return bool(self._manager.global_step == self._trainer.state.global_step)

    def before_boundary(self, last_step: dict[str, Any]) -> dict[str, Any]:
        """Returns what to log of the last step, which a resumed epoch may not have seen."""
        progress, control = self.progress, self._trainer.control
        self._is_new_step = not self.has_counted()
        if self._is_new_step and not progress.pending:
            self.is_torn, progress.last_step = False, last_step
        epoch, updates = progress.place.epoch, self._trainer.state.global_step - self._first_step
        is_spent = (
            updates >= self._updates_per_epoch
            or self._loader.epoch > epoch
            or control.should_epoch_stop
            or (progress.place.is_spent and not self.start.is_finished)
        )
        progress.place = Place(epoch, updates, is_spent, is_closed=not self._is_new_step)
        if self._is_new_step and control.should_evaluate and not progress.pending:
            self._keep_for_rescue()
        self._is_at_boundary, progress.pending = True, None
        return last_step | progress.last_step

    def _keep_for_rescue(self) -> None:
        self.progress.pending = self.progress.asked()
        keep_for_rescue(self._manager, self._trainer.state.global_step)
        self.progress.pending = None

    def save(self) -> None:
        """The trainer wants a ``checkpoint-N``. The root gets the state first."""
        if self._is_at_boundary and not self.is_torn:
            trainer, manager = self._trainer, self._manager
            step = trainer.state.global_step
            trainer.store_flos()
            metrics = self._metrics(is_best=self._exporter.note_best(self.progress.exported))
            self.progress.exported = step
            if hooks.observer and self._is_new_step:  # the save stands for this step's step()
                manager.global_step = step
                hooks.observer.on_step(manager, has_saved=False)
            self._is_new_step = False
            save = manager.async_save if self._given.get("background") else manager.save
            try:
                with replaced(self.progress, "owes_on_save", True):
                    save(step, metrics=metrics)
            except Preempted:
                self._exporter.export(may_push=False)
                trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
                raise
            random = rng.get_global_state()
            self._undo = lambda: rng.set_global_state(random)  # a resume lacks on_save's draws
        self._exporter.export()

    def _metrics(self, *, is_best: bool) -> dict[str, Any]:
        state = self._trainer.state
        logs = itertools.takewhile(
            lambda log: log.get("step") == state.global_step, reversed(state.log_history)
        )
        found = {k: v for log in [*logs][::-1] for k, v in log.items() if isinstance(v, float)}
        best = float(state.best_metric) if is_best else None
        return found | ({BEST: best} if self._given.get("monitor") == BEST else {})

    def after_boundary(self) -> None:
        self._is_at_boundary = False
        self._take_back()
        if self._is_new_step or signal_on_any_rank(self._manager):
            step_to(self._manager, self._trainer.state.global_step)
        if self._trainer.control.should_training_stop and not self.progress.place.is_closed:
            self._keep_for_rescue()  # the epoch's end may still evaluate

    # Ending.

    def finish(self) -> None:
        """Leave the ``with`` block, whose last save must not see the best model's weights."""
        has_saves = self._trainer.args.save_strategy != "no" or self._given.get("save_every")
        if self.is_torn or not (has_saves or self.start.origin):
            forgo_last_save(self._manager)
        self.stack.close()
        self._exporter.finish(self._where["root"])

    def load_best(self) -> bool:
        """False if neither the root nor its mirror has it, as with the best of a stock run."""
        if (best := origin.at_step(self._exporter.best, self._where)) is None:
            return False
        try:
            load_weights(self._trainer.model, best)
        except MismatchError as error:  # such as a base layer that was unfrozen after that step
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* save_frozen=False", CheckpointWarning)
                load_weights(self._trainer.model, best.load("model"), strict=False)
            names = [line.strip() for line in str(error).splitlines() if line.startswith("  ")]
            warn(
                f"The best checkpoint, of step {best.step}, does not hold these as the model has "
                f"them now:\n{bullets(names)}\nAs under the stock trainer, the model ends with "
                "what that checkpoint holds, and the rest as of the last step, a mix that was not "
                f"evaluated. {self._where['root']} has both steps, for safeckpt.load_weights."
            )
        if ranks := self._parts.get(parts.ADALORA):  # an export is cut down to its pattern
            ranks.load_state_dict(best.load(parts.ADALORA))
        self._exporter.repair_best(lambda: self.progress.state_in(best.load(TRAINER)))
        return True


def _is_among(value: Any, objects: Mapping[str, Any]) -> bool:
    return any(value is each for each in objects.values())


def _is_in(request: Any, folder: Path) -> bool:
    path = request.path if isinstance(request, Checkpoint) else request
    return Path(path).resolve().is_relative_to(folder.resolve())
