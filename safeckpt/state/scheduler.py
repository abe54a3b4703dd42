"""Learning-rate schedulers, nested ones too."""

from typing import Any

from safeckpt.state.base import Action, Captured, Restoring, Saved, Shared, nothing
from safeckpt.state.copies import copied, differences
from safeckpt.state.hyperparameters import Rescale, base_rate, merged, reordered
from safeckpt.state.stateful import StatefulAdapter

_RATES = ("base_lrs", "_last_lr")
_BY_GROUP = (*_RATES, "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums")
_NESTED = "_schedulers"


class SchedulerAdapter(StatefulAdapter):
    kind = "scheduler"

    def __init__(self, name: str, target: Any, shared: Shared) -> None:
        super().__init__(name, target, shared)
        rates = [base_rate(group) for group in target.optimizer.param_groups]
        #: The state as the script built it, and as the run that goes on did.
        self._script = self._built = copied({"state": target.state_dict(), "rates": rates})

    def capture(self) -> Captured:
        return Captured(
            self.target.state_dict(), {"type": _type(self.target), "built": self._built}
        )

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        state, built, kind = saved.state, saved.notes["built"], _type(self.target)
        if saved.notes["type"] != kind:
            problem = f"{self.name}: {saved.notes['type']} in the checkpoint, {kind} now"
            restoring.problems.append(problem)
            return nothing
        order = restoring.group_order.get(id(self.target.optimizer))
        if order and order != sorted(order):
            state = _by_group(state, _BY_GROUP, lambda values: reordered(values, order))
            old = _by_group(built["state"], _BY_GROUP, lambda values: reordered(values, order))
            built = {"state": old, "rates": reordered(built["rates"], order)}

        old, new = _settings(built["state"], self._script["state"])
        if restoring.new_hyperparameters:
            scales = list(map(Rescale, built["rates"], self._script["rates"]))

            def rescaled(rates: list[Any]) -> list[Any]:  # a group added later follows the first
                return [scales[at if at < len(scales) else 0](r) for at, r in enumerate(rates)]

            state, built = _by_group(merged(state, old, new), _RATES, rescaled), self._script
        else:
            restoring.overruled += [line for _, line in differences(old, new, self.name)]

        def apply() -> None:
            self.target.load_state_dict(state)
            self._built = built

        return apply


def _type(scheduler: Any) -> str:
    nested = ", ".join(map(_type, getattr(scheduler, _NESTED, ())))
    return type(scheduler).__name__ + (f"({nested})" if nested else "")


def _by_group(state: Any, keys: tuple[str, ...], change: Any) -> Any:
    """A state with its lists by parameter group changed, at any depth."""
    changed = {key: change(state[key]) for key in keys if isinstance(state.get(key), list)}
    if _NESTED in state:
        changed[_NESTED] = [_by_group(inner, keys, change) for inner in state[_NESTED]]
    return {**state, **changed}


def _settings(old: Any, new: Any) -> tuple[Any, Any]:
    """Two states as built, less the rates (the optimizer's) and keys that only one torch has."""
    keys = [key for key in old if key in new and key not in _RATES]
    a, b = {key: old[key] for key in keys}, {key: new[key] for key in keys}
    if _NESTED in a:
        pairs = list(map(_settings, a[_NESTED], b[_NESTED]))
        a[_NESTED], b[_NESTED] = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return a, b
