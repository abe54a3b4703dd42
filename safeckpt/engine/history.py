"""What the last save held, and the warnings that come from comparing it with the next."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from safeckpt.distributed.group import Group
from safeckpt.errors import warn
from safeckpt.state.identity import Identity, identify
from safeckpt.state.snapshot import Snapshot


class _Record(NamedTuple):
    """A save without its tensors."""

    step: int
    objects: Any
    tensors: dict[str, Identity]
    optimizer_steps: int

    @classmethod
    def of(cls, snapshot: Snapshot, step: int) -> "_Record":
        tensors = {name: Identity.of(payload) for name, payload in snapshot.payloads.items()}
        return cls(step, snapshot.objects, tensors, snapshot.optimizer_steps)

    def agrees_with(self, other: "_Record", names: Iterable[str]) -> bool:
        return all(self.tensors[name].matches(other.tensors.get(name)) for name in names)


class History:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._last: _Record | None = None
        self._warned: set[str] = set()

    def forget(self) -> None:
        self._last = None

    def is_saved(self, snapshot: Snapshot, step: int) -> bool:
        """Whether the last save holds just this state, on every rank."""

        def same() -> bool:
            last = self._last
            if last is None or (last.step, last.objects) != (step, snapshot.objects):
                return False
            printed = {name for name, each in last.tensors.items() if each.fingerprint is not None}
            identify(snapshot.payloads.values(), printed)
            return _Record.of(snapshot, step).agrees_with(last, snapshot.payloads)

        return self._group.agree("the last save", same, all)

    def check_setup(self, snapshot: Snapshot, idle_loaders: list[str]) -> None:
        for name in snapshot.strays:
            self._once(
                f"{name} holds no parameter of anything that is registered, so what it trains is "
                "not the model that is saved. Build it from the model's own parameters, after the "
                "model is copied, sharded or replaced, and register every model that it trains."
            )
        if idle_loaders:
            self._once(
                f"Steps were taken, but {' or '.join(idle_loaders)} was never iterated, so a "
                "resume will not continue the data. Register the loader that the loop uses: "
                "something like Accelerate's prepare() may have replaced it."
            )

    def record(self, snapshot: Snapshot, step: int) -> None:
        last, now = self._last, _Record.of(snapshot, step)
        self._last = now
        if last is None:
            return
        trained = [name for name, trainable in snapshot.parameters.items() if trainable]
        stepped = now.optimizer_steps > last.optimizer_steps and not snapshot.strays
        still = stepped and now.agrees_with(last, trained)
        if self._group.agree("the end of a save", lambda: still, all):
            self._once(
                "Optimizer steps were taken, but no trainable parameter has changed since the last "
                "checkpoint. Check the learning rate, that gradients reach the registered model, "
                "and that the optimizer holds its parameters. `safeckpt diff` shows what moves."
            )

    def _once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
