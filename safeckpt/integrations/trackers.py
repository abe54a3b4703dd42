"""Which process of a job writes to an experiment tracker."""

import os

import torch.distributed as dist


def is_first_rank() -> bool:
    """Before there is a process group, the launcher's variables say."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    names = ["RANK"] if os.environ.get("RANK") else ["LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"]
    return all(os.environ.get(name, "") in ("", "0", "-1") for name in names)
