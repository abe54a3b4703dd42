"""Learning-rate schedulers, nested ones too."""

from collections.abc import Callable, Collection
from typing import Any

from safeckpt.state.base import Action, Adapter, Captured, Restoring, Saved, Shared, nothing
from safeckpt.state.copies import copied, differences, require_storable, same
from safeckpt.state.optim import lr_state
from safeckpt.state.optim.hyperparameters import Rescale, base_rate, merged, reordered
from safeckpt.torch_private.stateful import LAST_RATES, NESTED, require_scheduler

_RATES = ("base_lrs", LAST_RATES)
_BY_GROUP = (*_RATES, "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums")


class SchedulerAdapter(Adapter[Any]):
    kind = "scheduler"
    keeps_device = True

    def __init__(self, name: str, target: Any, shared: Shared) -> None:
        super().__init__(name, target, shared)
        require_scheduler(name, target)
        state = lr_state.state_of(target)
        require_storable(state, name)
        rates = [base_rate(group) for group in target.optimizer.param_groups]
        #: The state as the script built it, and as the run that goes on did.
        self._script = self._built = copied({"state": state, "rates": rates})

    def capture(self) -> Captured:
        notes = {"type": _type(self.target), "built": self._built}
        if own := lr_state.own_functions(self.target):
            notes["own_functions"] = own
        return Captured(lr_state.state_of(self.target), notes)

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        state, built, kind = saved.state, saved.notes["built"], _type(self.target)
        if saved.notes["type"] != kind:
            problem = f"{self.name}: {saved.notes['type']} in the checkpoint, {kind} now"
            restoring.problems.append(problem)
            return nothing
        restoring.problems += [
            f"{self.name}: group {at} was added in training with an lr_lambda of its own, which "
            "is code: add the group and its function before restore()"
            for at in saved.notes.get("own_functions", ())
            if at >= len(self.target.optimizer.param_groups)
        ]
        if id(self.target.optimizer.param_groups) in restoring.regrouped:
            return self._regrouped(state, built["state"], restoring)
        order = restoring.group_order.get(id(self.target.optimizer.param_groups))
        if order and order != sorted(order):
            trees = [state, built]
            state, built = _by_group(trees, (*_BY_GROUP, "rates"), lambda v: reordered(v, order))

        old, new = _settings(built["state"], self._script["state"])
        if restoring.new_hyperparameters:
            scales = list(map(Rescale, built["rates"], self._script["rates"]))

            def rescaled(rates: list[Any]) -> list[Any]:  # a group added later follows the first
                return [scales[at if at < len(scales) else 0](r) for at, r in enumerate(rates)]

            state, built = _by_group(merged(state, old, new), _RATES, rescaled), self._script
        else:
            restoring.overruled += [line for _, line in differences(old, new, self.name)]

        def apply() -> None:
            self.rewind([state])
            self._built = built

        return apply

    def _regrouped(self, state: Any, built: Any, restoring: Restoring) -> Action:
        """The state is another stage's, so what goes by group comes from the optimizer's groups."""

        def lists(tree: Any) -> Any:
            return _without(tree, lambda key: key == LAST_RATES or key not in (*_BY_GROUP, NESTED))

        if not same(lists(state), lists(built)):
            restoring.problems.append(
                f"{self.name}: training has changed its settings for each group, which cannot "
                "follow them into another split. Restore on the saved split"
            )

        def apply() -> None:
            groups = self.target.optimizer.param_groups
            rates = {"base_lrs": list(map(base_rate, groups))}
            rates[LAST_RATES] = [group["lr"] for group in groups]
            self.rewind([_with_lists(state, self._script["state"], rates)])

        return apply

    def mark(self) -> Any:
        return [copied(lr_state.state_of(self.target))]

    def rewind(self, mark: Any) -> None:
        lr_state.load(self.target, copied(mark[0]))


def _type(scheduler: Any) -> str:
    nested = ", ".join(map(_type, getattr(scheduler, NESTED, ())))
    return type(scheduler).__name__ + (f"({nested})" if nested else "")


def _by_group(state: Any, keys: Collection[str], change: Callable[[list[Any]], Any]) -> Any:
    """A state with its lists by parameter group changed, at any depth."""
    if type(state) is list:
        return [_by_group(item, keys, change) for item in state]
    if type(state) is not dict:
        return state
    return {
        key: change(item) if key in keys and type(item) is list else _by_group(item, keys, change)
        for key, item in state.items()
    }


def _settings(old: Any, new: Any) -> tuple[Any, Any]:
    """Two states as built, less the rates (the optimizer's) and keys that only one torch has."""
    if type(old) is dict and type(new) is dict:
        both = {k: _settings(old[k], new[k]) for k in old if k in new and k not in _RATES}
        return {k: pair[0] for k, pair in both.items()}, {k: pair[1] for k, pair in both.items()}
    if type(old) is list and type(new) is list and len(old) == len(new):
        pairs = list(map(_settings, old, new))
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return old, new


def _without(state: Any, drops: Callable[[str], bool]) -> Any:
    kept = {key: item for key, item in state.items() if not drops(key)}
    return kept | (
        {NESTED: [_without(one, drops) for one in kept[NESTED]]} if NESTED in kept else {}
    )


def _with_lists(state: Any, script: Any, rates: dict[str, list[Any]]) -> Any:
    """``state``, with the lists by group of ``rates``, or else of the script."""
    lists = {key: rates.get(key, script.get(key)) for key in _BY_GROUP if key in state}
    if NESTED in state:
        pairs = zip(state[NESTED], script[NESTED], strict=True)
        lists[NESTED] = [_with_lists(saved, built, rates) for saved, built in pairs]
    return {**state, **lists}
