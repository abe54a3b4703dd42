"""What a DDP wrapper remembers between steps, and a fresh one would do otherwise.

After its first backward pass DDP sorts the gradients into new buckets. A value's place in its
bucket sets the order in which three or more ranks sum it, and so the last bits of the sum.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safeckpt.format.manifest import checksum
from safeckpt.state.base import Action, Restoring
from safeckpt.torch_private import ddp as private
from safeckpt.torch_private.probe import explain

_INEXACT = "so the resumed run may differ in its last bits"


def wrappers_in(name: str, module: nn.Module, ranks: Sequence[int] | None) -> list[Any]:
    """Those whose ranks all save together. No other may change: its ranks would fall apart."""
    if not ranks or not dist.is_initialized():
        return []
    wrappers = [
        each
        for each in module.modules()
        if isinstance(each, DistributedDataParallel)
        and private.reduces(each)
        and set(dist.get_process_group_ranks(each.process_group)) <= set(ranks)
    ]
    for ddp in wrappers:
        private.require_state(name, ddp)
    return wrappers


def peers(module: nn.Module) -> list[int] | None:
    if isinstance(module, DistributedDataParallel):
        return sorted(dist.get_process_group_ranks(module.process_group))
    first: Any = next(module.parameters(), None)
    is_sharded = hasattr(module, "reshard") and hasattr(first, "device_mesh")
    return sorted(first.device_mesh.mesh.flatten().tolist()) if is_sharded else None


def without_buckets(name: str, wrappers: list[Any], done: str) -> str | None:
    """A warning, if this torch does not show the order of the buckets."""
    absent = next(filter(None, map(private.missing_for_buckets, wrappers)), None)
    return absent and (
        f"{name} is {done} without the order of DDP's gradient buckets, {_INEXACT}: "
        + explain(absent, "keep that order")
    )


def capture(ddp: Any) -> dict[str, Any]:
    shown = not private.missing_for_buckets(ddp)
    return {
        "setup": _setup(ddp) if shown else None,
        "buckets": private.buckets(ddp) if shown else None,
        "has_run": shown and private.has_run_static(ddp),
        "synced": private.synced(ddp),
        "views": shown and bool(private.in_buckets(ddp)),
    }


def check(name: str, wrappers: list[Any], saved: Any, restoring: Restoring) -> Action:
    """The result runs once the gradients are back. Wrappers that are built otherwise stay fresh."""
    pairs = zip([] if restoring.resized else wrappers, saved.get("ddp", ()), strict=False)
    fitting, blind = [], []
    for ddp, notes in pairs:
        if notes["setup"] is None or private.missing_for_buckets(ddp):
            blind.append(ddp)
            fitting.append((ddp, {**notes, "buckets": None}))
        elif notes["setup"] == _setup(ddp):
            _check_buckets(name, ddp, notes, restoring)
            fitting.append((ddp, notes))
    if blind:
        restoring.notices.append(
            without_buckets(name, blind, "restored")
            or f"{name} was saved under a torch that did not show the order of DDP's gradient "
            f"buckets, {_INEXACT}."
        )

    def apply() -> None:
        for ddp, notes in fitting:
            _apply(ddp, notes)

    return apply


def _check_buckets(name: str, ddp: Any, notes: dict[str, Any], restoring: Restoring) -> None:
    if buckets := notes["buckets"]:
        indices = sorted(index for bucket in buckets for index in bucket)
        if not all(buckets) or indices != list(range(private.count(ddp))):
            raise ValueError("DDP's buckets do not hold each parameter once")
    elif notes["has_run"] and ddp.process_group.size() > 2:
        restoring.notices.append(
            f"{name} was saved after one backward pass under static_graph, before DDP had "
            f"settled its buckets, {_INEXACT}."
        )


def hold(wrappers: list[Any]) -> Action:
    """The result undoes what happens to the wrappers from now on, once the gradients are back."""
    flags = list(map(private.synced, wrappers))
    shown = [ddp for ddp in wrappers if not private.missing_for_buckets(ddp)]
    views = [(parameter, parameter.grad) for ddp in shown for parameter in private.in_buckets(ddp)]

    def undo() -> None:
        for ddp, flag in zip(wrappers, flags, strict=True):
            private.set_synced(ddp, flag)
        for parameter, view in views:
            if parameter.grad is not None:
                parameter.grad = view.copy_(parameter.grad)

    return undo


def _setup(ddp: Any) -> str:
    parameters = [(tuple(p.shape), p.dtype) for p in ddp.parameters()]
    options = (private.bucket_limit(ddp), ddp.find_unused_parameters, ddp.static_graph)
    facts = (parameters, options, private.count(ddp), private.first_buckets(ddp))
    return checksum(repr(facts).encode())


def _apply(ddp: Any, notes: dict[str, Any]) -> None:
    private.set_synced(ddp, bool(notes["synced"]))
    if notes["buckets"] and not private.has_rebuilt(ddp):
        private.dictate(ddp, notes["buckets"])
        for parameter in () if notes["views"] else private.in_buckets(ddp):
            parameter.grad = parameter.grad.clone()  # the rebuild put it there
    if not notes["synced"]:
        private.mark_used(ddp)
