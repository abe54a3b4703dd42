"""Cutting a checkpoint's modules and optimizers down to the part that this rank holds."""

from collections.abc import Callable
from functools import partial

from safeckpt.errors import MismatchError, bullets
from safeckpt.format import unions
from safeckpt.format.manifest import StoredObject, checksum
from safeckpt.format.stored import View
from safeckpt.format.tree import children
from safeckpt.state.checksum import Agree
from safeckpt.state.modules.adapter import ModuleAdapter
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.registry import Registry
from safeckpt.state.selection import Renaming, Selection


def held_elsewhere(registry: Registry, agree: Agree) -> set[str]:
    """On every rank: the dotted names in the live modules that only other ranks have."""
    if not registry.ranks:
        return set()
    mine: list[str] = []

    def digest() -> str:
        mine.extend(sorted(_names(registry)))
        return checksum(repr(mine).encode())

    def firsts(digests: list[str]) -> list[int]:
        return list({each: rank for rank, each in reversed(list(enumerate(digests)))}.values())

    if len(ranks := agree(digest, firsts)) == 1:
        return set()
    told = mine if registry.world()[0] in ranks else []
    everywhere: set[str] = agree(lambda: told, lambda found: set().union(*found))
    return everywhere.difference(mine)


def _names(registry: Registry) -> set[str]:
    return {f"{each.name}.{key}" for each in registry.of(ModuleAdapter) for key in each.names()}


def cut(
    view: View, registry: Registry, renaming: Renaming, elsewhere: set[str]
) -> tuple[set[str], set[int], bool]:
    """Changes the view.

    Returns the optimizers whose state has yet to be dealt to the ranks; by the id of their
    groups, those that hold another stage of the model than any that was saved; and whether this
    rank has another stage than it had.
    """
    is_resized, dealt = view.stored.summary.world_size != len(registry.ranks or [0]), set()
    has_stages = elsewhere or any(each.kind == "module" for each in view.parts.values())
    regrouped, is_resplit = set(), False

    def is_here(stored: str) -> bool:
        """What no rank has stays, to be made or reported."""
        name = renaming(stored)
        return name not in elsewhere and f"{name.rpartition('.')[0]}." not in elsewhere

    def is_updated(theirs: set[str], stored: str) -> bool:
        return is_here(stored) and renaming(stored) not in theirs

    for name, item in view.objects.items():
        adapter = registry.adapters.get(renaming(name))
        if item.kind == "module" and elsewhere:
            stage, own = unions.cut_module(item, _below(name, is_here)), view.parts.get(name)
            is_same = own is not None and set(unions.keys_of(own)) == set(unions.keys_of(stage))
            view.objects[name] = unions.with_modes(stage, own) if own and is_same else stage
            is_resplit = is_resplit or bool(own and not is_same)
        elif item.kind == "optimizer" and isinstance(adapter, OptimizerAdapter):
            own = view.parts.get(name)
            if not (own or elsewhere or adapter.deals_by_itself):
                continue
            held, updated = adapter.names()
            count = sum(len(group["params"]) for group in adapter.target.param_groups)
            is_same = bool(own and not is_resized and _is_same_part(own, held, count, renaming))
            was_zero = "zero" in children(item.notes)  # its inner class needs every rank's state
            if own and is_same and not (adapter.deals_by_itself or was_zero):
                view.objects[name] = unions.cut_optimizer(own, is_here, is_here, count)
                continue
            theirs, groups = held - updated, adapter.target.param_groups
            if has_stages and not is_same:
                regrouped.add(id(groups))
            view.objects[name] = unions.cut_optimizer(
                item,
                is_here,
                partial(is_updated, theirs),
                len(groups),
                has_empty=not all(group["params"] for group in groups),
            )
            if name in view.stored.body.dealt and (adapter.deals_by_itself or not was_zero):
                dealt.add(adapter.name)
    return dealt, regrouped, is_resplit


def _below(name: str, is_here: Callable[[str], bool]) -> Callable[[str], bool]:
    return lambda key: is_here(f"{name}.{key}")


def _is_same_part(own: StoredObject, held: set[str], count: int, renaming: Renaming) -> bool:
    """The saved run may have added groups since it was built."""
    return len(held.intersection(map(renaming, unions.parameters_of(own)))) == count


def check_local(view: View, names: list[str], selection: Selection, reason: str) -> None:
    """Refuse to take one rank's values of ``per_rank`` parameters for another's."""
    if lost := [name for name in names if not selection.skips(name)]:
        raise MismatchError(
            f"{view.stored.location} has a value of these parameters for each of "
            f"{view.stored.summary.world_size} ranks, {reason}:\n{bullets(lost, 4)}\n"
            "Restore it on as many ranks, or name them in skip=[...]. Nothing was changed."
        )
