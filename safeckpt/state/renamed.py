"""A checkpoint's objects under the names that ``rename`` gives them."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from safeckpt.errors import MismatchError
from safeckpt.format.left_out import left_out
from safeckpt.format.stored import View
from safeckpt.format.tree import Member, children
from safeckpt.state.base import Saved
from safeckpt.state.selection import Renaming, dotted, prefixes_of
from safeckpt.torch_private.modules import METADATA

#: A key's new name, or None if it has no place.
Move = Callable[[str], str | None]

#: Those of a module's notes and marks that list its parts, or go by them.
_BY_KEY = (
    *("eval", "frozen", "frozen_as_built", "gradients", "unreduced", "uninitialized"),
    *("made", "devices", "omitted", "transient"),
)


def stored_keys(view: View, name: str) -> list[str]:
    """All the tensors that a checkpoint knows a module to have."""
    item = view.objects[name]
    omitted = children(children(item.notes).get("omitted"))
    return [*children(item.state), *omitted, *left_out(view, name)]


def moved(named: Any, move: Move) -> Any:
    """A list of keys, or a mapping by key with its modules' versions, under the new names."""
    if not isinstance(named, Mapping):
        return [new for key in named if (new := move(str(key))) is not None]
    pairs = ((move(key) if isinstance(key, str) else key, key) for key in named)
    kind = dict if type(named) is dict else OrderedDict
    result = kind((new, named[key]) for new, key in pairs if new is not None)
    if isinstance(versions := getattr(named, METADATA, None), Mapping):
        staying = sorted(versions, key=lambda path: move(path) != path)  # one that moves in wins
        vars(result)[METADATA] = moved({path: versions[path] for path in staying}, move)
    return result


def moved_notes(notes: Mapping[str, Any], move: Move) -> dict[str, Any]:
    return {key: moved(each, move) if key in _BY_KEY else each for key, each in notes.items()}


def moved_optimizer(saved: Saved, renaming: Renaming) -> Saved:
    groups = []
    for group in saved.state["param_groups"]:
        groups.append(group | {"params": moved(group["params"], renaming)})
        if "param_names" in group:  # torch's own, which are mostly the ends of ours
            names = zip(group["param_names"], group["params"], strict=True)
            groups[-1]["param_names"] = [
                renaming(full).removeprefix(full.removesuffix(own)) if full.endswith(own) else own
                for own, full in names
            ]
    moments = moved(saved.state["state"], renaming)
    return saved._replace(state={**saved.state, "state": moments, "param_groups": groups})


class Renamed:
    """Making one raises unless each rule matches, and leaves every tensor in its object."""

    def __init__(self, view: View, renaming: Renaming, modules: Collection[str]) -> None:
        """``modules`` are the names of the live ones."""
        self._view, self._renaming, self._where = view, renaming, view.stored.location
        #: The name that each object has now, by the one that it was stored under.
        self.homes = {name: self._home(name, modules) for name in view.objects}
        #: The objects by the names that they have now.
        self.objects = {self.homes[name]: item for name, item in view.objects.items()}
        self.stored_as = {home: name for name, home in self.homes.items()}
        if renaming:
            self._check()

    def _home(self, name: str, modules: Collection[str]) -> str:
        new = self._renaming(name)
        if new == name or self._view.objects[name].kind != "module":
            return new
        return max((each for each in prefixes_of(new) if each in modules), key=len, default=new)

    def _keys(self, name: str) -> list[str]:
        item = self._view.objects[name]
        if item.kind == "module":
            return stored_keys(self._view, name)
        return list(children(item.state)) if item.kind in ("container", "stateful") else []

    def tensor_names(self) -> list[str]:
        """Those that all the modules' tensors have now."""
        modules = (name for name, item in self._view.objects.items() if item.kind == "module")
        return [self._renaming(f"{name}.{key}") for name in modules for key in self._keys(name)]

    def _check(self) -> None:
        view, renaming = self._view, self._renaming
        inside = {f"{name}.{key}": name for name in view.objects for key in self._keys(name)}
        if unknown := renaming.unmatched([*view.objects, *inside]):
            raise MismatchError(
                f"rename has {unknown[0]!r}, which {self._where} does not have. Give the start of "
                f"a stored name, with no globs: one of {', '.join(view.objects)}, and then of the "
                "keys of its state dict. If this run has saved under the new names since, rename "
                "only once:\n  ckpt.restore() or ckpt.restore(other_root, rename=...)\n"
                "Nothing was changed."
            )
        renaming.require_distinct({**view.objects, **inside}, self._where)
        strays = [name for name, home in self.homes.items() if self.stored_as[home] != name]
        strays += [
            name
            for name, owner in inside.items()
            if not renaming(name).startswith(f"{self.homes[owner]}.")
        ]
        for name in view.objects:  # a container takes its members with it, and no others
            around = self._containers(name, view.objects)
            homes, rule = {self.homes[each] for each in around}, renaming.rule(name)
            is_deep = rule not in inside and any(rule != renaming.rule(each) for each in around)
            if is_deep or homes != self._containers(self.homes[name], self.objects):
                strays.append(name)
        if strays:
            raise MismatchError(
                f"rename moves {strays[0]} of {self._where} to {renaming(strays[0])}. It can "
                "rename a whole object, or move tensors within one; it cannot split or join "
                "objects, or reorder a list. Take that part with "
                "safeckpt.load_weights(..., name=...). Nothing was changed."
            )

    @staticmethod
    def _containers(name: str, objects: Mapping[str, Any]) -> set[str]:
        around = (each for each in prefixes_of(name) if each != name and each in objects)
        return {each for each in around if objects[each].kind == "container"}

    def with_members(self, names: Collection[str]) -> list[str]:
        stored = (self.stored_as[name] for name in names if name in self.stored_as)
        return [self.homes[name] for name in self._view.with_members(stored)]

    def __call__(self, name: str, saved: Saved) -> Saved:
        """The state of the object that is now called ``name``, or its outline."""
        if not self._renaming:
            return saved
        kind, move = self.objects[name].kind, self._move(self.stored_as[name])
        if kind == "module":
            return Saved(moved(saved.state, move), moved_notes(saved.notes, move))
        if kind == "optimizer":
            return moved_optimizer(saved, self._renaming)
        if kind == "loader":
            self._move_marks(saved.state)
        elif kind in ("container", "stateful") and self._goes_into(self.stored_as[name]):
            state = self._with_new_members(saved.state) if kind == "container" else saved.state
            return saved._replace(state=moved(state, move) if isinstance(state, dict) else state)
        return saved

    def _goes_into(self, name: str) -> bool:
        """Whether a container, or an object of the user's, has keys or members that move."""
        members = self._view.with_members([name])[:-1]
        is_inside = any(old.startswith(f"{name}.") for old in self._renaming.rules)
        return is_inside or any(self.homes[each] != each for each in members)

    def _move(self, name: str) -> Move:
        home = self.homes[name]

        def move(key: str) -> str | None:
            new = self._renaming(dotted(name, key))
            return new[len(home) + 1 :] if f"{new}.".startswith(f"{home}.") else None

        return move

    def _with_new_members(self, value: Any) -> Any:
        if isinstance(value, Member):
            return Member(self.homes.get(value.name, value.name))
        if isinstance(value, dict):
            value.update({key: self._with_new_members(each) for key, each in value.items()})
        elif type(value) in (list, tuple):
            return type(value)(map(self._with_new_members, value))
        return value

    def _move_marks(self, state: Any) -> None:
        """A loader keeps the other objects' small state from the top of the epoch."""
        if type(state) is dict and state.keys() == {"rng", "objects"}:
            marks, state["objects"] = state["objects"], {}
            for name in marks.keys() & self.homes.keys():
                mark, home = marks[name], self.homes[name]
                if self.objects[home].kind == "module":
                    state["objects"][home] = moved_notes(mark, self._move(name))
                elif not self._goes_into(name):  # else it would bring the old keys back
                    state["objects"][home] = mark
        elif type(state) is dict:
            for value in state.values():
                self._move_marks(value)
