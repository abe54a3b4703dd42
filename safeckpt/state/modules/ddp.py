"""What a DDP wrapper remembers between steps, and a fresh one would do otherwise.

After its first backward pass DDP sorts the gradients into new buckets. A value's place in its
bucket sets the order in which three or more ranks sum it, and so the last bits of the sum.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safeckpt.format.manifest import checksum
from safeckpt.state.base import Action, Restoring

Buckets = list[list[int]]  # of indices into the parameters that DDP reduces


def _wrappers(module: nn.Module, ranks: Sequence[int] | None) -> list[Any]:
    """Those whose ranks all save together. No other may change: its ranks would fall apart."""
    if not ranks or not dist.is_initialized():
        return []
    return [
        each
        for each in module.modules()
        if isinstance(each, DistributedDataParallel)
        and hasattr(each, "reducer")
        and set(dist.get_process_group_ranks(each.process_group)) <= set(ranks)
    ]


def capture(module: nn.Module, ranks: Sequence[int] | None) -> list[dict[str, Any]]:
    return [
        {
            "setup": _setup(ddp),
            "buckets": _buckets(ddp),
            "has_run": bool(getattr(ddp, "_static_graph_delay_allreduce_enqueued", False)),
            "synced": ddp.require_forward_param_sync,
            "views": bool(_in_buckets(ddp)),
        }
        for ddp in _wrappers(module, ranks)
    ]


def check(
    name: str, module: nn.Module, ranks: Sequence[int] | None, saved: Any, restoring: Restoring
) -> Action:
    """The result runs once the gradients are back. Wrappers that are built otherwise stay fresh."""
    wrappers = [] if restoring.resized else _wrappers(module, ranks)
    pairs = zip(wrappers, saved.get("ddp", ()), strict=False)
    fitting = [(ddp, notes) for ddp, notes in pairs if notes["setup"] == _setup(ddp)]
    for ddp, notes in fitting:
        if buckets := notes["buckets"]:
            indices = sorted(index for bucket in buckets for index in bucket)
            if not all(buckets) or indices != list(range(_count(ddp))):
                raise ValueError("DDP's buckets do not hold each parameter once")
        elif notes["has_run"] and ddp.process_group.size() > 2:
            restoring.notices.append(
                f"{name} was saved after one backward pass under static_graph, before DDP had "
                "settled its buckets, so the resumed run may differ in its last bits."
            )

    def apply() -> None:
        for ddp, notes in fitting:
            _apply(ddp, notes)

    return apply


def hold(module: nn.Module, ranks: Sequence[int] | None) -> Action:
    """The result undoes what happens to the wrappers from now on, once the gradients are back."""
    wrappers = _wrappers(module, ranks)
    flags = [ddp.require_forward_param_sync for ddp in wrappers]
    views = [(parameter, parameter.grad) for ddp in wrappers for parameter in _in_buckets(ddp)]

    def undo() -> None:
        for ddp, flag in zip(wrappers, flags, strict=True):
            ddp.require_forward_param_sync = flag
        for parameter, view in views:
            if parameter.grad is not None:
                parameter.grad = view.copy_(parameter.grad)

    return undo


def _in_buckets(ddp: Any) -> list[Any]:
    """The parameters whose gradients lie in a bucket. DDP averages those by another formula."""
    held = ddp.parameters() if ddp.gradient_as_bucket_view else ()
    return [each for each in held if each.grad is not None and each.grad._is_view()]


def _count(ddp: Any) -> int:
    return len(ddp.reducer.get_backward_stats())


def _setup(ddp: Any) -> str:
    parameters = [(tuple(p.shape), p.dtype) for p in ddp.parameters()]
    options = (ddp.bucket_bytes_cap, ddp.find_unused_parameters, ddp.static_graph)
    first_buckets = ddp._get_ddp_logging_data().get("bucket_sizes")
    return checksum(repr((parameters, options, _count(ddp), first_buckets)).encode())


def _buckets(ddp: Any) -> Buckets | None:
    # If a rebuild is due, the next forward pass would do just this, with the same result.
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    if not ddp._has_rebuilt_buckets:
        return None
    if logged := ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        return [list(map(int, bucket.split())) for bucket in logged.split(",")]
    # The log is a step or two behind. This way needs memory for a second set of gradients.
    buckets = [list(map(id, b.parameters())) for b in ddp.reducer._get_zeros_like_grad_buckets()]
    held = {each for bucket in buckets for each in bucket}
    reduced = [id(each) for each in ddp.module.parameters() if id(each) in held]
    index = {each: at for at, each in enumerate(reduced)}
    return [[index[each] for each in bucket] for bucket in buckets]


def _apply(ddp: Any, notes: dict[str, Any]) -> None:
    ddp.require_forward_param_sync = bool(notes["synced"])
    if notes["buckets"] and not ddp._has_rebuilt_buckets:
        _dictate(ddp, notes["buckets"])
        for parameter in () if notes["views"] else _in_buckets(ddp):  # the rebuild put them there
            parameter.grad = parameter.grad.clone()
    if ddp.find_unused_parameters and not ddp.static_graph and not notes["synced"]:
        # Under no_sync DDP notes which parameters got a gradient. It would not reduce the others.
        parameters = ddp._build_params_for_reducer()[0]
        for index, parameter in enumerate(parameters if len(parameters) == _count(ddp) else ()):
            if parameter.grad is not None:
                ddp.reducer._autograd_hook(index)


def _dictate(ddp: Any, buckets: Buckets) -> None:
    """Rebuild the buckets with no backward pass, which would run hooks and need data.

    In a rebuild each rank takes the layout that rank 0 broadcasts. Here that is the saved one.
    """
    indices = [index for bucket in buckets for index in bucket]
    messages = [[*indices, len(buckets)], list(map(len, buckets))]

    c10d: Any = torch._C._distributed_c10d

    class Playback(c10d.ProcessGroup):  # type: ignore[misc]
        def broadcast(self, tensors: Any, options: Any = None) -> Any:
            tensors[0].copy_(torch.tensor(messages.pop(0), device="cpu"))
            done: torch.futures.Future[Any] = torch.futures.Future()
            done.set_result([])
            return c10d._create_work_from_future(done)

    playback = Playback(ddp.process_group.rank(), ddp.process_group.size())
    ddp.reducer._update_process_group(playback)
    try:
        ddp.reducer._push_all_rebuilt_params()
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    finally:
        ddp.reducer._update_process_group(ddp.process_group)
