"""The trainer's own state, as one of the manager's objects."""

import contextlib
import copy
import dataclasses
import json
import time
from collections import Counter, deque
from typing import TYPE_CHECKING, Any

from transformers.trainer_callback import ExportableState

from safeckpt import rng
from safeckpt.errors import UnsupportedTypeError, bullets, warn
from safeckpt.format.encode import StateEncoder
from safeckpt.hooks import Comparable
from safeckpt.integrations.patching import replaced
from safeckpt.integrations.transformers.place import Place
from safeckpt.state.copies import copied, require_storable, same
from safeckpt.state.dtensor import Unsharder

if TYPE_CHECKING:
    from safeckpt.integrations.transformers.private import Internals

#: Arguments that shape the run, beside those of the optimizer, which the manager compares.
_SETTINGS = (
    *("seed", "data_seed", "gradient_accumulation_steps", "dataloader_drop_last"),
    *("train_sampling_strategy", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    *("max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16"),
)
_TIMED = ("runtime", "per_second", "preparation_time")
_COUNTS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos")
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


class Progress(Comparable):
    """Of the ``TrainerState`` and of callbacks' arguments, it holds what training has changed.

    So a new ``save_steps`` or patience in the script takes effect, and one that a callback set
    comes back.
    """

    def __init__(self, trainer: Any, internals: "Internals") -> None:
        self._trainer, self._internals = trainer, internals
        self._built_state = _plain(self._fields())
        self._warned: set[str] = set()
        self._built_args = {
            key: self._storable(key, each.state().get("args", {}))
            for key, each in self._callbacks()
        }
        self.place = Place()
        #: Marks from before the epoch's ``on_epoch_begin``.
        self.top: dict[str, Any] = {}
        #: What an epoch's end logs of its last step.
        self.last_step: dict[str, Any] = {}
        #: In a rescue, a result of ``asked``: the step's log, evaluation, save or stop is to come.
        self.pending: dict[str, Any] | None = None
        #: The last step at which the trainer asked for a ``checkpoint-N``.
        self.exported: int | None = None
        #: During the save for a ``checkpoint-N``, after which the trainer calls ``on_save``.
        self.owes_on_save = False
        #: When the run would have started, had it never stopped.
        self.started = time.time()

    def state_dict(self) -> dict[str, Any]:
        state = _changed(self._fields(), self._built_state)
        return {
            "state": _text(state),  # as stock stores it, and quick for a long history
            "callbacks": self._states(),
            "counters": self._internals.counters(),
            "last_step": self.last_step,
            "pending": self.pending,
            "place": self.place._asdict(),
            "top": self.top,
            "exported": self.exported,
            "owes_on_save": self.owes_on_save,
            "seconds": time.time() - self.started,
            "settings": self.settings(),
        }

    def compared(self) -> dict[str, Any]:
        """Without what a save moves, such as the counts of operations: it may go by the clock."""
        state = _plain(self._fields())
        logs = [
            {k: v for k, v in x.items() if not k.endswith(_TIMED)} for x in state["log_history"]
        ]
        return {
            **state,
            "log_history": logs,
            "best_model_checkpoint": None,
            "total_flos": None,
            "callbacks": self._states(),
            "counters": {k: v for k, v in self._internals.counters().items() if "flos" not in k},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._trainer.state).update(json.loads(saved["state"]))
        self._set_callbacks(saved["callbacks"])
        self._internals.set_counters(saved["counters"])
        self.last_step, self.exported = saved["last_step"], saved["exported"]
        self.place, self.top, self.pending = Place(**saved["place"]), saved["top"], saved["pending"]
        self.started = time.time() - saved["seconds"]

    def state_in(self, saved: dict[str, Any]) -> Any:
        """The ``TrainerState`` as it was at that save."""
        state = copy.copy(self._trainer.state)
        vars(state).update(self._built_state | json.loads(saved["state"]))
        return state

    def asked(self) -> dict[str, Any]:
        """What the trainer's ``control`` asks for, but for a stop at ``max_steps``."""
        trainer = self._trainer
        control = {name: bool(value) for name, value in vars(trainer.control).items()}
        control["should_training_stop"] &= trainer.state.global_step < trainer.state.max_steps
        return {"control": control, "had_strategy": trainer.args.eval_strategy != "no"}

    def ask_again(self) -> None:
        """Since then the user may have lengthened the run, or turned off a broken evaluation."""
        assert self.pending
        control, state = self._trainer.control, self._trainer.state
        vars(control).update(self.pending["control"])
        control.should_training_stop |= state.global_step >= state.max_steps
        if self.pending["had_strategy"] and self._trainer.args.eval_strategy == "no":
            control.should_evaluate = False

    def repeat_on_save(self) -> None:
        """For the callbacks that have their state back. Others would write files without it."""
        trainer = self._trainer
        handler, control = trainer.callback_handler, copy.copy(trainer.control)
        for _, callback in self._callbacks():
            try:
                with replaced(handler, "callbacks", [callback]), rng.preserved():
                    handler.on_save(trainer.args, trainer.state, control)
            except Exception as error:  # it may count on an earlier event of the same process
                warn(
                    f"{type(callback).__name__}.on_save failed with {error!r} when the resume "
                    "repeated it, so the resume may not be exact. Put all it needs in its state()."
                )

    def _states(self) -> dict[str, dict[str, Any]]:
        return {key: self._values(key, _as_held(each)) for key, each in self._callbacks()}

    def mark(self) -> dict[str, Any]:
        """What a callback can see, for ``rewind``."""
        state = self._trainer.state
        counts = _plain({name: getattr(state, name) for name in (*_COUNTS, *_BEST)})
        return {"counts": counts, "logs": len(state.log_history), "callbacks": self._states()}

    def rewind(self, marked: dict[str, Any] | None, epoch: int) -> None:
        """To the top of that epoch. A stock checkpoint has no mark."""
        state = self._trainer.state
        if marked:
            vars(state).update(marked["counts"], log_history=state.log_history[: marked["logs"]])
        else:
            state.epoch = float(epoch)
        self._set_callbacks(marked["callbacks"] if marked else {})

    def take_over(self, stock: Any) -> None:
        """Go on from the ``TrainerState`` of a stock checkpoint."""
        names = (*_COUNTS, *_BEST, "log_history")
        vars(self._trainer.state).update({name: getattr(stock, name) for name in names})
        values, live = {}, dict(self._callbacks())
        for name, states in stock.stateful_callbacks.items():
            count = sum(type(each).__name__ == name for each in live.values())
            # With several of one class, stock appends their states at each save.
            newest = states[len(states) - count :] if isinstance(states, list) else [states]
            for key, state in ((f"{name}.{at}", each) for at, each in enumerate(newest)):
                values[key] = self._values(key, state)
        self._set_callbacks(values)

    def settings(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            **_plain({key: getattr(trainer.args, key, None) for key in _SETTINGS}),
            "train_batch_size": trainer.state.train_batch_size,
            "samples a step": trainer.get_total_train_batch_size(trainer.args),
            "steps in all": self._built_state["max_steps"],
        }

    def compare(self, then: dict[str, Any], where: str) -> None:
        if changed := {k: v for k, v in self.settings().items() if then.get(k, v) != v}:
            lines = [f"{k}: {then[k]!r} in the checkpoint, {v!r} now" for k, v in changed.items()]
            warn(
                f"{where} was saved with other training arguments:\n{bullets(lines)}\nThe run "
                "goes on from there with the new ones, except that it keeps its seeds, and the "
                "length, warmup and other settings of its learning-rate schedule. To change "
                'the schedule too, pass checkpoint_options={"new_hyperparameters": True}. For a '
                "new run, choose another output_dir."
            )

    def _fields(self) -> dict[str, Any]:
        state = self._trainer.state
        names = (field.name for field in dataclasses.fields(state))
        return {name: getattr(state, name) for name in names if name != "stateful_callbacks"}

    def _callbacks(self) -> list[tuple[str, Any]]:
        found, counts = [], Counter[str]()
        for each in self._trainer.callback_handler.callbacks:
            if isinstance(each, ExportableState):
                name = type(each).__name__
                found.append((f"{name}.{counts[name]}", each))
                counts[name] += 1
        return found

    def _values(self, key: str, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes to set on a callback that the script has just built."""
        arguments = self._storable(key, state.get("args", {}))
        arguments = _unlike(arguments, self._built_args.get(key, {}))
        return arguments | self._storable(key, state.get("attributes", {}))

    def _storable(self, key: str, values: dict[str, Any]) -> dict[str, Any]:
        """Copies, with their types. What no checkpoint can hold becomes JSON."""
        found = {}
        for name, value in values.items():
            try:
                StateEncoder(Unsharder(None)).encode(value, where := f"{key}.{name}")
                found[name] = copied(value)
            except UnsupportedTypeError as error:
                found[name] = _plain(value)
                if where not in self._warned:
                    self._warned.add(where)
                    warn(f"{error}\nIt is saved as JSON instead, so a resume may not be exact.")
        return found

    def _live(self, key: str, callback: Any) -> dict[str, Any]:
        state = callback.state()
        return self._storable(key, {**state.get("args", {}), **state.get("attributes", {})})

    def _set_callbacks(self, saved: dict[str, dict[str, Any]]) -> None:
        """In place, since the script may hold them, and their order matters."""
        for key, callback in self._callbacks():
            values = self._built_args.get(key, {}) | saved.get(key, {})
            for name, value in _unlike(values, self._live(key, callback)).items():
                _put(callback, name, copied(value))
            if _unlike(values, self._live(key, callback)):
                warn(
                    f"{type(callback).__name__} has not got its state back, so the resume may not "
                    "be exact. In its state(), name each value as the attribute that holds it."
                )


def _as_held(callback: Any) -> dict[str, Any]:
    """Its ``state()``, with the attributes themselves where it has only converted them for JSON."""

    def held(name: str, value: Any) -> Any:
        own = getattr(callback, name, value)
        if own is not value:
            for form in own, dict(own) if isinstance(own, dict) else own:  # without a factory
                with contextlib.suppress(UnsupportedTypeError):
                    require_storable(form, name)
                    return form if same(form, value) else value
        return value

    state = callback.state()
    return {**state, "attributes": {k: held(k, v) for k, v in state.get("attributes", {}).items()}}


def _put(callback: Any, name: str, value: Any) -> None:
    """Set an attribute, which keeps its type if ``state()`` gave a plain list or dict for it."""
    held, state = getattr(callback, name, None), callback.state()
    given = {**state.get("args", {}), **state.get("attributes", {})}.get(name)
    if type(held) is type(value):
        setattr(callback, name, value)
    elif (type(value) is list and isinstance(held, deque | set)) or (
        type(value) is dict and isinstance(held, dict)
    ):
        held.clear()
        (held.extend if isinstance(held, deque) else held.update)(value)
    else:
        if type(held) not in (type(given), type(None), int, float):
            warn(
                f"{type(callback).__name__}.{name} is a {type(held).__name__}, and comes back as a "
                f"{type(value).__name__}, so the resume may not be exact. In its state(), give "
                "the attribute as it is."
            )
        setattr(callback, name, value)


def _unlike(now: dict[str, Any], then: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in now.items() if k not in then or not same(v, then[k])}


def _changed(now: dict[str, Any], then: dict[str, Any]) -> dict[str, Any]:
    """Compared as text if they are not equal, since NaN never is."""

    def is_same(a: Any, b: Any) -> bool:
        return bool(a == b) or (type(a) is type(b) and bool(a and b) and _text(a) == _text(b))

    return {k: v for k, v in now.items() if k not in then or not is_same(v, then[k])}


def _text(value: Any) -> str:
    return json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def _plain(value: Any) -> Any:
    return json.loads(_text(value))
