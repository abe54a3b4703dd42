"""What a process group was made with."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safeckpt.errors import warn
from safeckpt.torch_private.probe import explain, missing, require

_MINUTES = 10


def store_of(group: Any) -> Any:
    # The private way comes first: older versions and groups written in Python have no other.
    if not missing(dist, "distributed_c10d._get_process_group_store"):
        return dist.distributed_c10d._get_process_group_store(group)
    require("The process group", "connect the ranks", group, "get_group_store")
    return group.get_group_store()


def timeout_of(group: Any) -> timedelta:
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError, IndexError):
        absent = f"readable timeout on this {group.name()} group"
        warn(
            f"The ranks wait up to {_MINUTES} minutes for each other, whatever the process "
            f"group's timeout: {explain(absent, 'wait as long as torch does')}"
        )
        return timedelta(minutes=_MINUTES)
    return timeout
