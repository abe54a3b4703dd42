"""DDP's reducer: its buckets, and its note of which parameters got a gradient."""

from typing import Any

import torch

from safeckpt.torch_private.probe import missing, require

Buckets = list[list[int]]  # of indices into the parameters that DDP reduces

_FOR_BUCKETS = (
    *("_get_ddp_logging_data", "_has_rebuilt_buckets", "bucket_bytes_cap"),
    *("reducer.get_backward_stats", "reducer._rebuild_buckets", "reducer._update_process_group"),
    *("reducer._get_zeros_like_grad_buckets", "reducer._push_all_rebuilt_params"),
)
_FOR_UNUSED = ("_build_params_for_reducer", "reducer._autograd_hook", "reducer.get_backward_stats")


def reduces(ddp: Any) -> bool:
    """It has no reducer if it was told to delay the all-reduce of every parameter."""
    return hasattr(ddp, "reducer") or not getattr(ddp, "_delay_all_reduce_all_params", False)


def require_state(subject: str, ddp: Any) -> None:
    require(subject, "tell when DDP broadcasts its buffers", ddp, "require_forward_param_sync")
    if _tracks_use(ddp):
        require(subject, "resume under no_sync with find_unused_parameters", ddp, *_FOR_UNUSED)


def synced(ddp: Any) -> bool:
    """Whether the last forward pass was one whose gradients are reduced."""
    return bool(ddp.require_forward_param_sync)


def set_synced(ddp: Any, value: bool) -> None:
    ddp.require_forward_param_sync = value


def _tracks_use(ddp: Any) -> bool:
    return bool(ddp.find_unused_parameters and not ddp.static_graph)


def mark_used(ddp: Any) -> None:
    """Under no_sync DDP notes which parameters got a gradient. It would not reduce the others."""
    if not _tracks_use(ddp):
        return
    parameters = ddp._build_params_for_reducer()[0]
    for index, parameter in enumerate(parameters if len(parameters) == count(ddp) else ()):
        if parameter.grad is not None:
            ddp.reducer._autograd_hook(index)


def missing_for_buckets(ddp: Any) -> str | None:
    """A name that this torch lacks. The functions below may be called only if there is none."""
    static = ["_static_graph_delay_allreduce_enqueued"] if ddp.static_graph else []
    return (
        missing(ddp, *_FOR_BUCKETS, *static)
        or missing(torch, "Tensor._is_view", "_C._distributed_c10d._create_work_from_future")
        or (None if "bucket_sizes" in ddp._get_ddp_logging_data() else "bucket_sizes in DDP's log")
    )


def count(ddp: Any) -> int:
    return len(ddp.reducer.get_backward_stats())


def bucket_limit(ddp: Any) -> Any:
    return ddp.bucket_bytes_cap


def first_buckets(ddp: Any) -> Any:
    return ddp._get_ddp_logging_data()["bucket_sizes"]


def has_run_static(ddp: Any) -> bool:
    return bool(ddp.static_graph and ddp._static_graph_delay_allreduce_enqueued)


def has_rebuilt(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def in_buckets(ddp: Any) -> list[Any]:
    """The parameters whose gradients lie in a bucket. DDP averages those by another formula."""
    held = ddp.parameters() if ddp.gradient_as_bucket_view else ()
    return [each for each in held if each.grad is not None and each.grad._is_view()]


def buckets(ddp: Any) -> Buckets | None:
    # If a rebuild is due, the next forward pass would do just this, with the same result.
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    if not ddp._has_rebuilt_buckets:
        return None
    if logged := ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        return [list(map(int, bucket.split())) for bucket in logged.split(",")]
    # The log is a step or two behind. This way needs memory for a second set of gradients.
    found = [list(map(id, b.parameters())) for b in ddp.reducer._get_zeros_like_grad_buckets()]
    held = {each for bucket in found for each in bucket}
    reduced = [id(each) for each in ddp.module.parameters() if id(each) in held]
    index = {each: at for at, each in enumerate(reduced)}
    return [[index[each] for each in bucket] for bucket in found]


def dictate(ddp: Any, buckets: Buckets) -> None:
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
