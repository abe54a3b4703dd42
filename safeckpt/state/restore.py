"""A checkpoint into the live objects: read and verify it all, check it all, and only then apply."""

import contextlib
import functools
import logging
import operator
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch

from safeckpt import rng
from safeckpt.errors import CheckpointError, MismatchError, bullets, warn
from safeckpt.format.decode import on_cpu
from safeckpt.format.left_out import left_out
from safeckpt.format.single import StoredFile
from safeckpt.format.stored import Stored, View
from safeckpt.format.tree import children
from safeckpt.format.values import Target, decoder_for, exists
from safeckpt.interrupts import uninterrupted
from safeckpt.state import dtensor, overlaps, parts
from safeckpt.state.base import Action, Adapter, Restoring, Saved
from safeckpt.state.checksum import Agree
from safeckpt.state.config import Config
from safeckpt.state.filling import Filling, limit_for
from safeckpt.state.modules import frozen
from safeckpt.state.modules.adapter import ModuleAdapter
from safeckpt.state.modules.pipelines import undo_shape_inference
from safeckpt.state.registry import RESERVED, Registry
from safeckpt.state.remedy import Remedy, for_objects
from safeckpt.state.renamed import Renamed
from safeckpt.state.selection import Renaming, Selection, prefixes_of

_UNCHANGED = "Nothing was changed."
_USERS = ("stateful", "container", "tensor")

_log = logging.getLogger("safeckpt")


@contextlib.contextmanager
def _trainable() -> Iterator[None]:
    """Moments and gradients that were made in inference mode could never be updated."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield


class Restore:
    """Making one changes nothing, and raises if the checkpoint is corrupt or does not fit."""

    @_trainable()
    def __init__(
        self,
        registry: Registry,
        stored: Stored,
        config: Config,
        *,
        rank: int,
        skip: Collection[str],
        renaming: Renaming,
        new_hyperparameters: bool,
        progress: bool | None,
        elsewhere: set[str],
        memory_limit: int | None,
        is_near: bool,
    ) -> None:
        """``is_near`` says that it is on a local disk, and that no other run may delete it."""
        self._registry, self._where = registry, stored.location
        #: Whether reading into the live tensors has begun, and not ended.
        self.is_torn = False
        if isinstance(stored, StoredFile):
            raise MismatchError(
                f"{self._where} is a file of safeckpt.save, not a manager's checkpoint. Read it "
                f"with safeckpt.load or safeckpt.load_weights. {_UNCHANGED}"
            )
        if "config" not in skip and (changes := config.differences(stored.config)):
            raise MismatchError(
                f"{self._where} was saved with another config:\n{bullets(changes)}\n"
                'Give this run a root of its own, or pass skip=["config"] to resume all the same.\n'
                + _UNCHANGED
            )
        saved_size, self._size = stored.summary.world_size, len(registry.ranks or [0])
        view = View(stored, rank % saved_size)
        dealt, regrouped, is_resplit = parts.cut(view, registry, renaming, elsewhere)
        modules = [adapter.name for adapter in registry.of(ModuleAdapter)]
        renamed = self._renamed = Renamed(view, renaming, modules)
        self._given = Remedy(renaming.rules, list(map(str, skip)))
        self._skipped, selection = _skipped(registry, renamed, skip, elsewhere)
        slimmed = [renamed.homes.get(name, name) for name in stored.summary.slimmed]
        if lost := [name for name in slimmed if name not in self._skipped]:
            raise MismatchError(
                f"{self._where} was slimmed by keep_full, so the state of {', '.join(lost)} is "
                "gone and training cannot go on from it exactly. Restore a later checkpoint, or "
                "take the weights alone with safeckpt.load_weights.\n"
                f"{self._given.advice(Remedy({}, lost))}{_UNCHANGED}"
            )
        adapters = self._chosen()
        if saved_size != self._size:
            local = (renaming(name) for name in stored.body.local)
            kept = [k for k in local if self._skipped.isdisjoint(prefixes_of(k))]
            parts.check_local(view, kept, selection, f"and there are {self._size} now")
        self.has_weights = any(adapter.kind == "module" for adapter in adapters)
        self._restoring = Restoring(
            new_hyperparameters,
            rng.derive_seed(stored.summary.body.xxh3, rank) if rank >= saved_size else None,
            frozenset(renamed.homes.get(name, name) for name in stored.body.per_rank),
            resized=saved_size != self._size,
            dealt=dealt,
            regrouped=regrouped,
            to_saved_devices=self._to_saved_devices,
            skipped=frozenset(self._skipped),
            selection=selection,
            is_renaming=bool(renaming),
            runs_own_code=any(adapter.kind == "stateful" for adapter in adapters),
        )
        self._has_stepped_stages = bool(elsewhere and stored.summary.step)
        items = renamed.objects
        nodes = {a.name: (items[a.name].state, items[a.name].notes) for a in adapters}
        self._note_losses(stored, adapters, is_resplit=is_resplit)
        limit = limit_for(view, memory_limit, prefers_none=is_near)
        outlines = self._outlines(view, adapters, nodes) if dtensor.in_use() or limit else {}
        trees, self._filling = list(map(list, nodes.values())), None
        if outlines:
            homes = (
                h for a, o in outlines.items() if a.name not in dealt for h in a.homes(o, selection)
            )
            with uninterrupted():
                found = list(homes)
            self._filling = Filling(view, found, trees, limit, progress, registry.tensors())
        stand_ins = self._filling.stand_ins if self._filling else {}
        decoder = decoder_for(view, trees, self._targets(outlines), progress, stand_ins=stand_ins)
        self._saved_on: dict[int, tuple[weakref.ref[torch.Tensor], torch.device]] = {}
        decoder.place_inside = self._place
        self._actions: list[tuple[Adapter[Any], Action]] = []
        with self._restoring.after_checks:
            for adapter in adapters:
                place = self._place if adapter.keeps_device else on_cpu
                place = self._note_device if adapter.kind == "optimizer" else place
                saved = Saved(*(decoder.decode(node, place) for node in nodes[adapter.name]))
                for key, node in children(nodes[adapter.name][0]).items():
                    if key.endswith(adapter.device_keys):
                        saved.state[key] = decoder.decode(node, self._place)
                if records := left_out(view, renamed.stored_as[adapter.name]):
                    saved.state.update(records)
                with uninterrupted(), self._blaming(adapter, _UNCHANGED):
                    saved = renamed(adapter.name, saved)
                    self._actions.append((adapter, adapter.check(saved, self._restoring)))
        self._restoring.problems += overlaps.conflicts(self._restoring.writes)
        self._restoring.writes.clear()  # so that each action frees its tensors
        remedies = self._restoring.remedies
        is_curable = remedies and None not in remedies
        self._refuse(
            self._restoring.problems,
            functools.reduce(operator.or_, remedies) if is_curable else None,
        )

    def _chosen(self) -> list[Adapter[Any]]:
        live, stored = (
            {name: each.kind for name, each in side.items() if name not in self._skipped}
            for side in (self._registry.adapters, self._renamed.objects)
        )
        problems = []
        for name in stored | live:
            if name not in live or name not in stored:
                problems.append(
                    f"{name}: only in the {'manager' if name in live else 'checkpoint'}"
                )
            elif stored[name] != live[name]:
                problems.append(f"{name}: a {stored[name]} in the checkpoint, a {live[name]} now")
        odd = (
            {name: kind for name, kind in side.items() if stored.get(name) != live.get(name)}
            for side in (stored, live)
        )
        self._refuse(problems, for_objects(*odd, may_rename=not self._given.rename))
        return [self._registry.adapters[name] for name in live]

    def _note_losses(
        self, stored: Stored, adapters: list[Adapter[Any]], *, is_resplit: bool
    ) -> None:
        """Of state that differed between the ranks, and cannot be dealt to them anew."""
        then, restoring = stored.summary.world_size, self._restoring
        joined = {self._renamed.homes.get(name) for name in stored.body.unions}
        apart = [a for a in adapters if a.name in restoring.per_rank - joined]
        lost = apart if restoring.resized else []
        text = (
            f"{{}} differed between the {then} ranks that saved {self._where}, and there are "
            f"{self._size} now. Each rank gets the state of one of those, and that of any rank "
            "that is gone is lost."
        )
        own = [a.name for a in lost if a.kind in ("optimizer", *_USERS)]
        if own and (then > self._size or any(a.kind == "optimizer" for a in lost)):
            restoring.notices.append(
                f"{text.replace('{}', ', '.join(own), 1)} All-reduce totals before saving."
            )
        elif is_resplit and (own := [a.name for a in apart if a.kind in _USERS]):
            restoring.notices.append(
                f"{', '.join(own)} differed between the stages that saved {self._where}, and the "
                "model is split otherwise now. It stays with the rank, and does not follow the "
                "layers. Keep what belongs to a layer in a module, such as a copy of the stage."
            )
        elif lost and then > self._size:
            _log.info("%s", text.replace("{}", ", ".join(a.name for a in lost), 1))

    def _outlines(
        self, view: View, adapters: list[Adapter[Any]], nodes: dict[str, tuple[Any, Any]]
    ) -> dict[Adapter[Any], Saved]:
        outlines = {}
        for adapter in adapters:
            if dtensor.in_use() or adapter.kind in ("module", "optimizer"):
                outline = Saved(*map(view.outline, nodes[adapter.name]))
                with uninterrupted(), self._blaming(adapter, _UNCHANGED):
                    outlines[adapter] = self._renamed(adapter.name, outline)
        return outlines

    def _targets(self, outlines: dict[Adapter[Any], Saved]) -> dict[str, Target]:
        targets: dict[str, Target] = {}
        for adapter, outline in outlines.items() if dtensor.in_use() else ():
            with uninterrupted(), self._blaming(adapter, _UNCHANGED):
                targets = dtensor.targets(adapter.counterparts(outline)) | targets
        return targets

    def _note_device(self, tensor: torch.Tensor, saved: torch.device) -> torch.Tensor:
        if saved.type != "cpu":
            self._saved_on[id(tensor)] = weakref.ref(tensor), saved
        return tensor

    def _to_saved_devices(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._to_saved_devices(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._to_saved_devices, value))
        noted = self._saved_on.get(id(value))
        return self._place(value, noted[1]) if noted and id(noted[0]()) == id(value) else value

    def _place(self, tensor: torch.Tensor, saved: torch.device) -> torch.Tensor:
        """On the saved device. For a rank, or if that is gone, on one of its kind that is in use.

        A rank need not have called ``set_device``, so its tensors tell which GPU is its own.
        """
        if (self._size == 1 and exists(saved)) or saved in self._devices:
            return tensor.to(saved)
        own = [each for each in self._devices if each.type == saved.type]
        anywhere = torch.device(saved.type)
        return tensor.to(own[0] if own else anywhere) if exists(anywhere) else tensor

    @functools.cached_property
    def _devices(self) -> list[torch.device]:
        return list(dict.fromkeys(each.device for each in self._registry.tensors()))

    def _refuse(self, problems: list[str], remedy: Remedy | None) -> None:
        if problems:
            raise MismatchError(
                f"{self._where} does not fit the live objects:\n{bullets(problems)}\n"
                "Build them as that run did, name those to leave as they are in skip=[...], or "
                "take the weights alone with safeckpt.load_weights.\n"
                f"{self._given.advice(remedy)}{_UNCHANGED}"
            )

    @contextlib.contextmanager
    def _blaming(self, adapter: Adapter[Any], outcome: str) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, Warning, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            remedy = "The checkpoint is whole: make that object load what its state_dict() gives."
            if adapter.kind not in ("module", "tensor"):
                remedy += f' If the run can do without its state, pass skip=["{adapter.name}"].'
            raise MismatchError(
                f"{adapter.name} does not take its state from {self._where}: "
                f"{type(error).__name__}: {error}\n{remedy} {outcome}"
            ) from error

    def verify_frozen(self, agree: Agree) -> None:
        """On every rank. Raises unless the modules hold what the checkpoint left out."""
        frozen.verify(self._restoring.expected, agree, self._where)

    def warn(self, *, is_own: bool) -> None:
        """``is_own`` says that the checkpoint is from the manager's own root."""
        fits = self._restoring.skipped_fits
        for pattern, names in self._restoring.selection.matches.items() if is_own else ():
            if (found := [fits[name] for name in names if name in fits]) and all(found):
                warn(
                    f"skip has {pattern!r}, whose tensors in this run's own checkpoint fit. Left "
                    "in the script, it resets them at every resume. To skip them only once:\n"
                    f"  ckpt.restore() or ckpt.restore(other_root, skip=[{pattern!r}])"
                )
        for notice in self._restoring.notices:
            warn(notice)
        if overruled := self._restoring.overruled:
            warn(
                f"The script's settings differ from those that {self._where} was built with, and "
                f"the checkpoint's hold:\n{bullets(overruled)}\n"
                "Pass new_hyperparameters=True to restore() to go on with the script's."
            )

    @_trainable()
    def apply(self) -> None:
        self._registry.forget_replay()
        self._registry.guard.restored()
        # Users' own objects first: theirs is the only state that could not be checked.
        self._actions.sort(key=lambda pair: pair[0].kind != "stateful")
        done: list[str] = []
        with rng.preserved() if "rng" in self._skipped else contextlib.nullcontext():
            while self._actions:
                adapter, action = self._actions.pop(0)  # which frees its tensors
                if self._filling and adapter.kind != "stateful":
                    filling, self._filling, self.is_torn = self._filling, None, True
                    filling.fill()
                    self.is_torn = False
                outcome = f"Restored before it: {', '.join(done)}."
                with self._blaming(adapter, outcome if done else "Nothing else was changed."):
                    action()
                done.append(adapter.name)
        for adapter in self._registry.adapters.values():
            adapter.after_restore()
        if self._has_stepped_stages:
            undo_shape_inference(self._registry.of(ModuleAdapter))
        for notice in self._restoring.afterwards:
            warn(notice)


def _skipped(
    registry: Registry, stored: Renamed, skip: Collection[str], elsewhere: set[str]
) -> tuple[set[str], Selection]:
    """The objects that ``skip`` names, with those inside them; and the tensors that it names."""
    known = [*registry.adapters, *stored.objects, *RESERVED]
    whole, selection = [name for name in skip if name in known], Selection()
    if inside := [str(name) for name in skip if name not in known]:
        with uninterrupted():
            live = {k: v for a in registry.of(ModuleAdapter) for k, v in a.identities().items()}
        selection = Selection(inside, live, [*stored.tensor_names(), *elsewhere])
    if unknown := [name for name, found in selection.matches.items() if not found]:
        raise MismatchError(
            f"skip names {unknown[0]!r}, which neither the manager nor the checkpoint has. "
            f"They have: {', '.join(dict.fromkeys(known))}. A name may go on into a module, with "
            f"the keys of its state dict. {_UNCHANGED}"
        )
    skipped = {*whole, *stored.with_members(whole)}
    for name in whole:
        skipped.update(getattr(registry.adapters.get(name), "members", ()))
    return skipped, selection
