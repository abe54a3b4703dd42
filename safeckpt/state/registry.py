"""The objects of one manager: the order in which they are handled, and an epoch's replay."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from safeckpt import rng
from safeckpt.data.loader import attach
from safeckpt.format.encode import StateEncoder
from safeckpt.interrupts import uninterrupted
from safeckpt.state.accelerate.adapter import AcceleratorAdapter, implied
from safeckpt.state.base import Action, Adapter, Shared
from safeckpt.state.checksum import Agree, Parts, combine
from safeckpt.state.copies import leaves, same
from safeckpt.state.dtensor import Unsharder
from safeckpt.state.gradients import Gradients
from safeckpt.state.kinds import classify, classify_parts, members
from safeckpt.state.modules.adapter import ModuleAdapter
from safeckpt.state.objects.container import ContainerAdapter, ExtraAdapter
from safeckpt.state.objects.generators import GlobalRandomAdapter
from safeckpt.state.objects.loader import LoaderAdapter
from safeckpt.state.optim.optimizer import OptimizerAdapter
from safeckpt.state.selection import Selection

A = TypeVar("A", bound=Adapter[Any])

RESERVED = ("rng", "extra", "global_step", "config")

# Modules come first, so that tied tensors go under their names, and optimizers before the
# schedulers that follow their groups. Random state is last: restoring the rest may draw from it.
_ORDER = (
    *("module", "tensor", "stateful", "optimizer", "scheduler", "scaler"),
    *("container", "loader", "generator", "rng"),
)


def _turn(kind: str) -> int:
    """A kind that depends on no other needs no place of its own."""
    return _ORDER.index(kind if kind in _ORDER else "stateful")


class Registry:
    def __init__(
        self,
        objects: Mapping[str, Any],
        ranks: list[int] | None,
        *,
        save_frozen: bool = True,
        per_rank: Collection[str] = (),
    ) -> None:
        """``ranks`` are the global ranks that save together, or None for this process alone."""
        self.ranks, self.per_rank = ranks, per_rank
        self.gradients = Gradients()
        me = weakref.proxy(self)  # no cycle, so that a dropped manager frees its objects at once
        shared = Shared(self.gradients, lambda: me.parameters(), lambda: me.tensors(), ranks)
        shared.save_frozen, shared.optimized = save_frozen, lambda: me._optimized()
        shared.moments = lambda: me._moments()
        self.guard, self._save_frozen = shared.guard, save_frozen
        self.extra = ExtraAdapter("extra", {}, shared)
        self.adapters: dict[str, Adapter[Any]] = {}
        found: dict[str, tuple[type[Adapter[Any]], Any]] = {}
        for name, value in objects.items():
            if not isinstance(name, str) or not name or not name.isprintable() or name in RESERVED:
                raise ValueError(
                    f"{name!r} cannot name an object. Use a string other than "
                    f"{', '.join(RESERVED)}."
                )
            classify(name, value, found)
        if accelerator := implied([*objects.values(), *(each for _, each in found.values())]):
            classify("accelerator", accelerator, found)
        accelerators = [name for name, (kind, _) in found.items() if kind is AcceleratorAdapter]
        parts = {name: classify_parts(name, found) for name in accelerators}
        # In order, since an optimizer asks for the parameters of those before it.
        for name in sorted(found, key=lambda name: _turn(found[name][0].kind)):
            kind, value = found[name]
            adapter = self.adapters[name] = kind(name, value, shared)
            if isinstance(adapter, AcceleratorAdapter):
                adapter.members = parts[name]
            if isinstance(adapter, ContainerAdapter):
                adapter.members = dict(members(value, name))
                StateEncoder(Unsharder(ranks)).encode(adapter.capture().state, name)
        shared.just_found.clear()
        adapters = [*self.adapters.values(), self.extra, GlobalRandomAdapter("rng", None, shared)]
        self.adapters = {a.name: a for a in sorted(adapters, key=lambda a: _turn(a.kind))}
        self._undo: list[Action] = []
        self.watch()
        weakref.finalize(self, self.gradients.unwatch)

    def of(self, kind: type[A]) -> list[A]:
        return [adapter for adapter in self.adapters.values() if isinstance(adapter, kind)]

    def watch(self) -> None:
        self.gradients.watch(adapter.target for adapter in self.of(OptimizerAdapter))

    def parameters(self) -> dict[str, torch.Tensor]:
        return {k: v for adapter in self.adapters.values() for k, v in adapter.parameters()}

    def local_parameters(self) -> frozenset[str]:
        """Those that ``per_rank`` names."""
        return self._select(self.per_rank).skipped if self.per_rank else frozenset()

    def _select(self, patterns: Collection[str]) -> Selection:
        return Selection(patterns, {name: id(each) for name, each in self.parameters().items()})

    def check_per_rank(self, agree: Agree) -> None:
        def judge(ranks: list[list[str]]) -> None:
            if unknown := set(ranks[0]).intersection(*ranks):
                raise ValueError(
                    f"per_rank has {min(unknown)!r}, which matches no parameter on any rank. Give "
                    f"dotted names or globs, as for {next(iter(self.parameters()), 'model.head')}."
                )

        if self.per_rank:
            agree(
                lambda: [k for k, v in self._select(self.per_rank).matches.items() if not v], judge
            )

    def settle_dealt(self, agree: Agree) -> None:
        """On every rank: forget the optimizer state that some rank has taken since a restore."""
        for adapter in self.of(OptimizerAdapter):
            if adapter.is_dealing:
                adapter.forget(agree(adapter.taken, lambda ranks: set().union(*ranks)))

    def _optimized(self) -> set[int]:
        groups = [g for each in self.of(OptimizerAdapter) for g in each.target.param_groups]
        return {id(tensor) for group in groups for tensor in group["params"]}

    def _moments(self) -> Iterator[torch.Tensor]:
        gradients = [each.grad for each in self.parameters().values() if each.is_leaf]
        states = [list(each.local.state.values()) for each in self.of(OptimizerAdapter)]
        return filter(torch.is_tensor, leaves([gradients, states]))

    def before_restore(self) -> None:
        for adapter in self.adapters.values():
            adapter.before_restore()

    def review_frozen(
        self, agree: Agree, *, just_built: bool = False, on_host: bool = False
    ) -> bool:
        """On every rank: settle what captures leave out. Returns whether that has changed."""
        if self._save_frozen:
            return False
        modules = self.of(ModuleAdapter)

        def work() -> dict[str, Parts]:
            with uninterrupted():
                return {
                    each.name: each.unchanged(just_built=just_built, on_host=on_host)
                    for each in modules
                }

        agreed = agree(
            work, lambda ranks: {k: combine([r.get(k, {}) for r in ranks]) for k in ranks[0]}
        )
        has_changed = False
        for each in modules:
            assert each.base
            has_changed |= each.base.agreed != agreed.get(each.name, {})
            each.base.agreed = agreed.get(each.name, {})
        return has_changed

    def tensors(self) -> Iterator[torch.Tensor]:
        yield from self.parameters().values()
        for adapter in self.of(ModuleAdapter):
            yield from adapter.target.buffers()

    # The loaders' host.

    def attach_loaders(self, world: tuple[int, int], steps: Callable[[], int]) -> None:
        self._world, self._steps = world, steps
        adapters = self.of(LoaderAdapter)
        attached = attach([adapter.target for adapter in adapters], self)
        for adapter, each in zip(adapters, attached, strict=True):
            adapter.attached = each

    def world(self) -> tuple[int, int]:
        return self._world

    def steps(self) -> int:
        return self._steps()

    def objects(self) -> list[object]:
        return [adapter.target for adapter in self.adapters.values()]

    def mark(self, skip: Iterable[str] = ()) -> Any:
        left_out = {"rng", *skip}
        with rng.preserved() as random:  # someone's state_dict() may draw from it
            marks = {name: a.mark() for name, a in self.adapters.items() if name not in left_out}
        return {"rng": random, "objects": {k: v for k, v in marks.items() if v is not None}}

    def changed_since(self, mark: Any) -> list[str]:
        then, now = ({**each["objects"], "rng": each["rng"]} for each in (mark, self.mark()))
        modules = {adapter.name for adapter in self.of(ModuleAdapter)}
        return [k for k in now if k not in modules and not same(then.get(k), now[k])]

    def replay(self, mark: Any, skip: Iterable[str] = ()) -> Action:
        left_out = {"rng", *skip}
        with rng.preserved() as random:
            undo = [each.hold() for name, each in self.adapters.items() if name not in left_out]
        undo.append(lambda: rng.set_global_state(random))
        self._undo = undo
        marks = {**mark.get("objects", {}), "rng": mark["rng"]}
        for name, adapter in self.adapters.items():
            if name in marks:
                adapter.rewind(marks[name])

        def finish() -> None:
            if self._undo is undo:
                self.settle()
                self.forget_replay()

        return finish

    def settle(self) -> None:
        """Leave the rewound state, if a replay is on. A save must see the real one."""
        for action in self._undo:
            action()

    def forget_replay(self) -> None:
        self._undo = []
