"""Optimizers: state by parameter name and in its own dtypes, and groups added in training."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from safeckpt.errors import UnsupportedTypeError
from safeckpt.state.base import (
    Action,
    Adapter,
    Captured,
    Restoring,
    Saved,
    Shared,
    copy_into,
    misfit,
    nothing,
)
from safeckpt.state.copies import copied, differences, same
from safeckpt.state.hyperparameters import Rescale, base_rate, reordered
from safeckpt.state.unwrap import imported_types

Group = dict[str, Any]
_MEMBERS = ("params", "param_names")
_RATES = ("lr", "initial_lr")


def _settings(group: Group) -> Group:
    return {key: copied(value) for key, value in group.items() if key not in _MEMBERS}


class OptimizerAdapter(Adapter[Optimizer]):
    kind = "optimizer"

    def __init__(self, name: str, target: Optimizer, shared: Shared) -> None:
        if isinstance(target, imported_types("torch.distributed.optim", "ZeroRedundancyOptimizer")):
            raise UnsupportedTypeError(
                f"{name} is a ZeroRedundancyOptimizer, whose shards cannot be stored correctly. "
                "Use a plain optimizer under DDP, or shard with FSDP2."
            )
        super().__init__(name, target, shared)
        #: The settings as the script built them, and as the run that goes on did.
        self._script = self._built = {"groups": self.mark(), "defaults": _settings(target.defaults)}

    def _tensors(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The registered parameters, and by position this optimizer's others."""
        registered = self.shared.parameters()
        known = set(map(id, registered.values()))
        loose: dict[str, torch.Tensor] = {}
        for index, group in enumerate(self.target.param_groups):
            others = [tensor for tensor in group["params"] if id(tensor) not in known]
            loose |= {f"#{index}.{at}": tensor for at, tensor in enumerate(others)}
        return registered, loose

    def capture(self) -> Captured:
        registered, loose = self._tensors()
        names = {id(tensor): name for name, tensor in reversed((registered | loose).items())}
        state = self.target.state_dict()
        by_index: dict[int, str] = {}
        groups = []
        for packed, group in zip(state["param_groups"], self.target.param_groups, strict=True):
            members = [names[id(tensor)] for tensor in group["params"]]
            by_index.update(zip(packed["params"], members, strict=True))
            groups.append({**packed, "params": members})
        by_name = {by_index.get(key, key): value for key, value in state["state"].items()}
        notes: dict[str, Any] = {
            "type": type(self.target).__name__,
            "built": self._built,
            "parameters": {name: tensor.detach() for name, tensor in loose.items()},
            "gradients": self.shared.gradients.capture(loose.items()),
        }
        trainable = {id(notes["parameters"][k]): t.requires_grad for k, t in loose.items()}
        state = {**state, "state": by_name, "param_groups": groups}
        return Captured(state, notes, "nonfinite", trainable)

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        registered, loose = self._tensors()
        for name, values in outline.state["state"].items():
            if name in registered or name in loose:
                live = registered.get(name, loose.get(name))
                yield from ((array, live) for array in values.values())
        for part in ("parameters", "gradients"):
            yield from ((array, loose.get(name)) for name, array in outline.notes[part].items())

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        state, notes = saved
        registered, loose = self._tensors()
        tensors = registered | loose
        problems = self._misfits(saved, tensors, loose)
        order = [] if problems else self._match(saved, tensors, restoring, problems)
        restoring.problems += problems
        if problems:
            return nothing
        restoring.group_order[id(self.target)] = order
        groups = reordered(state["param_groups"], order)
        built = {**notes["built"], "groups": reordered(notes["built"]["groups"], order)}
        if restoring.new_hyperparameters:
            groups = [self._updated(group, built, at) for at, group in enumerate(groups)]
            built = self._script
        else:
            changes = _changes(built["groups"], self._script["groups"], f"{self.name}.param_groups")
            restoring.overruled += changes

        def apply() -> None:
            for name, value in notes["parameters"].items():
                copy_into(loose[name], value)
            self.shared.gradients.apply(loose.items(), notes["gradients"])
            self._load(state, groups, tensors)
            self._built = built

        return apply

    def _misfits(
        self, saved: Saved, tensors: dict[str, torch.Tensor], loose: dict[str, torch.Tensor]
    ) -> list[str]:
        state, notes = saved
        kind = type(self.target).__name__
        if notes["type"] != kind:
            return [f"{self.name}: {notes['type']} in the checkpoint, {kind} now"]
        names = [name for group in state["param_groups"] for name in group["params"]]
        problems = [
            f"{self.name}: parameter {name} is only in the checkpoint"
            for name in names
            if name not in tensors
        ]
        for name, value in notes["parameters"].items():
            if name in loose and (reason := misfit(value, loose[name])):
                problems.append(f"{self.name}: parameter {name}: {reason}")
        for name in names:  # in case the module itself is skipped, and so is not checked
            moments = [v for v in state["state"].get(name, {}).values() if torch.is_tensor(v)]
            live = tensors.get(name)
            if live is None or is_lazy(live) or not live.ndim:
                continue
            alike = [v.shape for v in moments if v.ndim == live.ndim and 1 not in v.shape]
            if alike and live.shape not in alike and kind in vars(torch.optim) and kind != "LBFGS":
                problems.append(
                    f"{self.name}: the state of {name} has shape {tuple(alike[0])} in the "
                    f"checkpoint, and the parameter {tuple(live.shape)} now"
                )
        return problems or self.shared.gradients.problems(self.name, loose, notes["gradients"])

    def _match(
        self,
        saved: Saved,
        tensors: dict[str, torch.Tensor],
        restoring: Restoring,
        problems: list[str],
    ) -> list[int]:
        """The saved index of each group: first those that exist now, then those to rebuild."""
        groups = [[id(tensors[name]) for name in g["params"]] for g in saved.state["param_groups"]]
        free = dict(enumerate(map(set, groups)))
        names = {id(tensor): name for name, tensor in tensors.items()}
        order = []
        for at, group in enumerate(self.target.param_groups):
            members = list(map(id, group["params"]))
            held = set(members)
            index = max(free, key=lambda i: (free[i] == held, len(free[i] & held)), default=None)
            if index is None or (held and not free[index] & held):
                if at >= len(self._script["groups"]):
                    break  # added in training after this checkpoint: it goes again
                problems.append(f"{self.name}: group {at} is missing from the checkpoint")
                continue
            different = free.pop(index) ^ held
            order.append(index)
            if not restoring.new_hyperparameters:
                problems += [
                    f"{self.name}: {names[each]} is in group {at} "
                    f"{'now' if each in held else 'in the checkpoint'} only"
                    for each in sorted(different, key=names.__getitem__)
                ]
            if isinstance(self.target, torch.optim.LBFGS) and members != groups[index]:
                problems.append(f"{self.name}: LBFGS needs its parameters in the saved order")
        taken = {id(p) for group in self.target.param_groups[: len(order)] for p in group["params"]}
        for index, held in free.items():
            if index < len(saved.notes["built"]["groups"]) or held & taken:
                problems.append(f"{self.name}: group {index} is only in the checkpoint")
        return order + list(free)

    def _updated(self, group: Group, built: dict[str, Any], at: int) -> Group:
        """A saved group under the script's new settings. One added later follows the defaults."""
        is_built = at < min(len(built["groups"]), len(self._script["groups"]))
        old, new = (b["groups"][at] if is_built else b["defaults"] for b in (built, self._script))
        rescale = Rescale(base_rate(old), base_rate(new))
        updated = {**group, **{key: rescale(group[key]) for key in _RATES if key in group}}
        for key, value in new.items():
            changed = key not in old or not same(old[key], value)
            if changed and key not in _RATES and (is_built or same(group.get(key), old.get(key))):
                updated[key] = copied(value)
        return updated

    def _load(
        self, state: dict[str, Any], groups: list[Group], tensors: dict[str, torch.Tensor]
    ) -> None:
        optimizer = self.target
        del optimizer.param_groups[len(groups) :]
        for group in groups[len(optimizer.param_groups) :]:
            members: list[Any] = [tensors[name] for name in group["params"]]
            if "param_names" in group:
                members = list(zip(group["param_names"], members, strict=True))
            optimizer.add_param_group({**_settings(group), "params": members})

        by_id = {id(tensors[k]): value for k, value in state["state"].items() if k in tensors}
        values = {key: value for key, value in state["state"].items() if key not in tensors}
        before, packed = list(optimizer.param_groups), []
        parameters: list[torch.Tensor] = []
        for live, group in zip(before, groups, strict=True):
            indices = list(range(len(parameters), len(parameters) + len(live["params"])))
            # A key that the script's group has and the saved one lacks is of a newer library.
            packed.append({**_settings(live), **_settings(group), "params": indices})
            parameters += live["params"]
        values |= {at: by_id[id(p)] for at, p in enumerate(parameters) if id(p) in by_id}
        optimizer.load_state_dict({**state, "state": values, "param_groups": packed})

        # Whoever holds a group or its tensor learning rate must still hold the real one.
        for live, loaded in zip(before, list(optimizer.param_groups), strict=True):
            _set(live, dict(loaded))
        optimizer.param_groups[:] = before
        for group in before:
            for parameter in group["params"]:
                if id(parameter) in by_id:
                    like = parameter if group.get("fused") else None
                    loaded = optimizer.state[parameter]
                    optimizer.state[parameter] = _uncast(loaded, by_id[id(parameter)], like)

    def mark(self) -> Any:
        return [_settings(group) for group in self.target.param_groups]

    def rewind(self, mark: Any) -> None:
        del self.target.param_groups[len(mark) :]  # the epoch's own code adds them again
        for group, settings in zip(self.target.param_groups, mark, strict=False):
            _set(group, copied(settings))

    def hold(self) -> Action:
        optimizer, loose = self.target, self._tensors()[1]
        groups, mark, state = list(optimizer.param_groups), self.mark(), copy.copy(optimizer.state)
        gradients = self.shared.gradients.hold(loose.items())

        def undo() -> None:
            optimizer.param_groups[:] = groups
            optimizer.state = copy.copy(state)
            self.rewind(mark)
            self.shared.gradients.apply(loose.items(), gradients)

        return undo


def _changes(old: list[Group], new: list[Group], path: str) -> list[str]:
    """Where the script builds the groups otherwise. A key that one side lacks is no change."""
    return [
        line
        for at, (a, b) in enumerate(zip(old, new, strict=False))
        for key in a
        if key in b and not (key == "lr" and "initial_lr" in a and "initial_lr" in b)
        for _, line in differences(a[key], b[key], f"{path}.{at}.{key}")
    ]


def _set(group: Group, values: Group) -> None:
    for key, value in values.items():
        live = group.get(key)
        if isinstance(live, torch.Tensor) and not misfit(value, live):
            copy_into(live, value)
        else:
            group[key] = value


def _uncast(loaded: Any, saved: Any, like: torch.Tensor | None) -> Any:
    """Undo what torch does to state as it loads: casting tensors, and rebuilding iterables."""
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        if loaded.dtype != saved.dtype:
            loaded = saved.to(loaded.device)
        if like is not None and loaded.shape == like.shape and loaded.stride() != like.stride():
            return torch.empty_like(like, dtype=loaded.dtype).copy_(loaded)  # as fused kernels need
        return loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {k: _uncast(v, saved[k], like) if k in saved else v for k, v in loaded.items()}
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(_uncast(a, b, like) for a, b in zip(loaded, saved, strict=True))
    return saved if isinstance(saved, str | bytes) else loaded
