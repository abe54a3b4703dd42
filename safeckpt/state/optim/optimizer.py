"""Optimizers: state by parameter name and in its own dtypes, and groups added in training."""

import copy
from collections import deque
from collections.abc import Iterator
from itertools import compress
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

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
from safeckpt.state.copies import copied, is_small, leaves, require_storable
from safeckpt.state.omega import resolved
from safeckpt.state.optim.dealing import Unclaimed
from safeckpt.state.optim.groups import Group, assign, changes, match, settings, updated
from safeckpt.state.optim.hyperparameters import reordered
from safeckpt.state.optim.in_place import in_place, loads_plainly, own_tensors
from safeckpt.state.optim.shield import Shield
from safeckpt.state.replay import hold_tensors
from safeckpt.state.selection import Selection
from safeckpt.state.trainables import Trainables
from safeckpt.torch_private.tensors import version

_HELD_BYTES = 64 * 2**20  # of its state, while the top of an epoch runs again


class OptimizerAdapter(Adapter[Optimizer]):
    kind = "optimizer"
    device_keys = ("param_groups",)
    #: Whether it says which parameters this rank updates.
    deals_by_itself = False
    #: Whether some state waits for the rank that will ask for it. The ranks agree on this.
    is_dealing = False

    def __init__(self, name: str, target: Optimizer, shared: Shared) -> None:
        super().__init__(name, target, shared)
        require_storable(self.mark(), f"{name}.param_groups")
        defaults = {k: v for k, v in settings(target.defaults).items() if is_small(v)}
        #: The settings as the script built them, and as the run that goes on did.
        self._script = self._built = {"groups": self.mark(), "defaults": defaults}
        self._loose = Trainables(name, self._tensors()[1], shared.gradients)

    @property
    def local(self) -> Optimizer:
        """The optimizer that has this rank's state."""
        return self.target

    def before_restore(self) -> None:
        self.shared.starts = None

    def names(self) -> tuple[set[str], set[str]]:
        """Those of the parameters that it holds, and of those that this rank may update."""
        registered, loose = self._tensors()
        held, updated = (
            {id(each) for group in optimizer.param_groups for each in group["params"]}
            for optimizer in (self.target, self.local)
        )
        named = (registered | loose).items()
        return {k for k, v in named if id(v) in held}, {k for k, v in named if id(v) in updated}

    def taken(self) -> set[str]:
        state = self.local.state
        return {name for name, each in self.shared.parameters().items() if dict.get(state, each)}

    def forget(self, taken: set[str]) -> None:
        if isinstance(state := self.local.state, Unclaimed):
            for name, each in self.shared.parameters().items():
                if name in taken:
                    state.waiting.pop(each, None)

    def _state_dict(self) -> dict[str, Any]:
        return self.target.state_dict()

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
        state = self._state_dict()
        by_index: dict[int, str] = {}
        groups = []
        for packed, group in zip(state["param_groups"], self.target.param_groups, strict=True):
            members = [names[id(tensor)] for tensor in group["params"]]
            by_index.update(zip(packed["params"], members, strict=True))
            groups.append({k: resolved(v) for k, v in packed.items()} | {"params": members})
        by_name = {by_index.get(key, key): value for key, value in state["state"].items()}
        notes: dict[str, Any] = {
            "type": type(self.local).__name__,
            "built": self._built,
            "parameters": {name: tensor.detach() for name, tensor in loose.items()},
            **self._loose.capture(loose),
            **({"zero": True} if self.deals_by_itself else {}),
        }
        if waiting := getattr(self.local.state, "waiting", None):
            by_name |= {names[id(parameter)]: value for parameter, value in waiting.items()}
            notes["unclaimed"] = [names[id(parameter)] for parameter in waiting]
        trainable = {id(notes["parameters"][k]): t.requires_grad for k, t in loose.items()}
        state = {**state, "state": by_name, "param_groups": groups}
        return Captured(state, notes, "nonfinite", trainable)

    def counterparts(self, outline: Saved) -> Iterator[tuple[Any, Any]]:
        registered, loose = self._tensors()
        for name, values in outline.state["state"].items():
            if name in registered or name in loose:
                live = registered.get(name, loose.get(name))
                yield from ((array, live) for array in leaves(values))
        for part in ("parameters", "gradients"):
            yield from ((array, loose.get(name)) for name, array in outline.notes[part].items())

    def homes(self, outline: Saved, selection: Selection) -> Iterator[tuple[Any, Any, bool]]:
        if not loads_plainly(self.local) or outline.notes.get("unclaimed"):
            return
        registered, own = self.shared.parameters(), own_tensors(self.local, self.shared)
        for name, values in selection.taken(outline.state["state"]).items():
            if (parameter := registered.get(name)) is not None and isinstance(values, dict):
                for key, array in values.items():
                    live = own.get((id(parameter), key))
                    yield (array, parameter, False) if live is None else (array, live, True)

    def check(self, saved: Saved, restoring: Restoring) -> Action:
        registered, loose = self._tensors()
        tensors = registered | loose
        state, notes = saved = _selected(saved, tensors, restoring.selection)
        is_regrouped = id(self.target.param_groups) in restoring.regrouped
        problems = _unsplittable(saved, loose, restoring) if is_regrouped else []
        problems = problems or self._misfits(saved, tensors, loose)
        order, unmatched = ([], []) if problems else self._match(saved, tensors, restoring)
        if problems := problems or unmatched:
            restoring.problems += [f"{self.name}: {problem}" for problem in problems]
            return nothing
        restoring.group_order[id(self.target.param_groups)] = order
        # torch's own optimizers update all that they hold, and so does any on one rank.
        may_deal = self.shared.ranks and not type(self.local).__module__.startswith("torch.optim")
        unclaimed = (
            list(state["state"]) if self.name in restoring.dealt else notes.get("unclaimed", [])
        )
        unclaimed = unclaimed if may_deal and not self.deals_by_itself else []
        is_dealing = bool(unclaimed)
        apply_loose = self._loose.check(loose, notes, restoring)
        groups = reordered(state["param_groups"], order)
        built = {**notes["built"], "groups": reordered(notes["built"]["groups"], order)}
        if is_regrouped:  # the record is of another stage's groups
            built = self._script
        elif restoring.new_hyperparameters:
            groups = [updated(group, at, built, self._script) for at, group in enumerate(groups)]
            built = self._script
        else:
            path = f"{self.name}.param_groups"
            restoring.overruled += changes(built["groups"], self._script["groups"], path)

        def apply() -> None:
            for name, value in notes["parameters"].items():
                copy_into(loose[name], value)
            apply_loose(loose)
            moments = _placed(state["state"], tensors, restoring)
            waiting = {
                tensors[k]: moments.pop(k) for k in unclaimed if k in tensors and k in moments
            }
            rest = {k: v for k, v in state.items() if k not in ("state", "param_groups")}
            self._load({**restoring.to_saved_devices(rest), "state": moments}, groups, tensors)
            self._built, self.is_dealing = built, is_dealing
            if is_dealing:
                self.local.state = Unclaimed(self.local.state, waiting)

        return apply

    def _misfits(
        self, saved: Saved, tensors: dict[str, torch.Tensor], loose: dict[str, torch.Tensor]
    ) -> list[str]:
        state, notes = saved
        kind = type(self.local).__name__
        if notes["type"] != kind:
            return [f"{notes['type']} in the checkpoint, {kind} now"]
        names = [name for group in state["param_groups"] for name in group["params"]]
        problems = [
            f"parameter {name} is only in the checkpoint" for name in names if name not in tensors
        ]
        for name, value in notes["parameters"].items():
            if name in loose and (reason := misfit(value, loose[name])):
                problems.append(f"parameter {name}: {reason}")
        for name in names:  # in case the module itself is skipped, and so is not checked
            moments = [v for v in state["state"].get(name, {}).values() if torch.is_tensor(v)]
            live = tensors.get(name)
            if live is None or is_lazy(live) or not live.ndim:
                continue
            alike = [v.shape for v in moments if v.ndim == live.ndim and 1 not in v.shape]
            if alike and live.shape not in alike and kind in vars(torch.optim) and kind != "LBFGS":
                problems.append(
                    f"the state of {name} has shape {tuple(alike[0])} in the "
                    f"checkpoint, and the parameter {tuple(live.shape)} now"
                )
        return problems

    def _match(
        self, saved: Saved, tensors: dict[str, torch.Tensor], restoring: Restoring
    ) -> tuple[list[int], list[str]]:
        names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        then = [[names[id(tensors[k])] for k in g["params"]] for g in saved.state["param_groups"]]
        now = [[names[id(tensor)] for tensor in g["params"]] for g in self.target.param_groups]
        if isinstance(self.target, torch.optim.LBFGS) and then != now:  # its state is one vector
            return [], ["LBFGS needs the saved parameters, in the saved order"]
        skipped = restoring.selection.skipped
        then, now = ([[k for k in g if k not in skipped] for g in each] for each in (then, now))
        built = len(saved.notes["built"]["groups"]), len(self._script["groups"])
        exact = not restoring.new_hyperparameters
        return match(list(map(set, then)), list(map(set, now)), built, exact=exact)

    def _load(
        self, state: dict[str, Any], groups: list[Group], tensors: dict[str, torch.Tensor]
    ) -> None:
        optimizer = self.local
        del optimizer.param_groups[len(groups) :], self.target.param_groups[len(groups) :]
        for group in groups[len(optimizer.param_groups) :]:
            members: list[Any] = [tensors[name] for name in group["params"]]
            if "param_names" in group:
                members = list(zip(group["param_names"], members, strict=True))
            self.target.add_param_group({**settings(group), "params": members})

        by_id = {id(tensors[k]): value for k, value in state["state"].items() if k in tensors}
        own = own_tensors(optimizer, self.shared)
        filled, versions = in_place(own, by_id), list(map(version, own.values()))
        self._load_state(state, groups, tensors, filled)
        if versions != list(map(version, own.values())):  # it clears its tensors as it loads
            self._load_state(state, groups, tensors, by_id)

    def _load_state(
        self,
        state: dict[str, Any],
        groups: list[Group],
        tensors: dict[str, torch.Tensor],
        by_id: dict[int, Any],
    ) -> None:
        optimizer = self.local
        values = {key: value for key, value in state["state"].items() if key not in tensors}
        before, packed = list(optimizer.param_groups), []
        parameters: list[torch.Tensor] = []
        shield = Shield()
        for live, group in zip(before, groups, strict=True):
            # Not a list, which torch would search once for every tensor.
            indices = range(len(parameters), len(parameters) + len(live["params"]))
            # A key that the script's group has and the saved one lacks is of a newer library.
            packed.append({**settings(live), **settings(group), "params": indices})
            parameters += live["params"]
        values |= {
            at: shield.cover(by_id[id(p)]) for at, p in enumerate(parameters) if id(p) in by_id
        }
        optimizer.load_state_dict({**state, "state": values, "param_groups": packed})

        # Whoever holds a group or its tensor learning rate must still hold the real one.
        for live, loaded in zip(before, list(optimizer.param_groups), strict=True):
            assign(live, dict(loaded))
        optimizer.param_groups[:] = before
        for group in before:
            for parameter in group["params"]:
                if id(parameter) in by_id:
                    like = parameter if group.get("fused") else None
                    loaded = shield.uncover(optimizer.state[parameter])
                    optimizer.state[parameter] = _uncast(loaded, by_id[id(parameter)], like)

    def mark(self) -> Any:
        return [settings(group) for group in self.target.param_groups]

    def rewind(self, mark: Any) -> None:
        del self.target.param_groups[len(mark) :]  # the epoch's own code adds them again
        for group, values in zip(self.target.param_groups, mark, strict=False):
            assign(group, copied(values))

    def hold(self) -> Action:
        optimizer, loose = self.target, self._tensors()[1]
        groups, mark, state = list(optimizer.param_groups), self.mark(), copy.copy(self.local.state)
        undo_loose = self._loose.hold(loose)
        slots = [(each, dict(each)) for each in state.values() if isinstance(each, dict)]
        named = ((f"{self.name}'s {k}", v) for _, values in slots for k, v in values.items())
        undo_tensors = hold_tensors(named, _HELD_BYTES)

        def undo() -> None:
            optimizer.param_groups[:] = groups
            self.local.state = copy.copy(state)
            for each, values in slots:
                each.clear()
                each.update(values)
            undo_tensors()
            self.rewind(mark)
            undo_loose(loose)

        return undo


def _placed(
    moments: dict[Any, Any], tensors: dict[str, torch.Tensor], restoring: Restoring
) -> dict[Any, Any]:
    """torch moves a parameter's state to its device, but for the step, and nothing else."""
    place, placed = restoring.to_saved_devices, dict(moments)
    for key, values in moments.items():
        if key not in tensors:
            placed[key] = place(values)
        elif isinstance(values, dict) and "step" in values and not tensors[key].is_cpu:
            placed[key] = {**values, "step": place(values["step"])}
    return placed


def _selected(saved: Saved, tensors: dict[str, torch.Tensor], selection: Selection) -> Saved:
    """Skipped parameters start with no state, and those that are gone leave their groups."""
    if not selection.skipped:
        return saved
    state, groups = saved.state, []
    for group in state["param_groups"]:
        stay = [name in tensors or not selection.skips(name) for name in group["params"]]
        lists = (key for key in ("params", "param_names") if key in group)
        groups.append(group | {key: list(compress(group[key], stay)) for key in lists})
    moments = selection.taken(state["state"])
    return saved._replace(state={**state, "state": moments, "param_groups": groups})


def _uncast(loaded: Any, saved: Any, like: torch.Tensor | None) -> Any:
    """Undo what torch does to state as it loads: casting tensors, and rebuilding iterables."""
    if loaded is saved and not isinstance(saved, torch.Tensor):
        return saved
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
    if type(saved) is deque and type(loaded) is deque:
        return deque(_uncast(list(loaded), list(saved), like), saved.maxlen)
    return saved if isinstance(saved, str | bytes) else loaded


def _unsplittable(saved: Saved, loose: dict[str, torch.Tensor], restoring: Restoring) -> list[str]:
    """What keeps it from following its parameters into other stages."""
    stored = (name for group in saved.state["param_groups"] for name in group["params"])
    if loose or any(name.startswith("#") for name in stored):
        return [
            "it trains a tensor of no registered module, which cannot be found in another split. "
            "Restore on the saved split, make it a parameter of its stage, and save again"
        ]
    if restoring.new_hyperparameters:
        return ["change the split in one restore, and the hyperparameters in a later one"]
    return []
