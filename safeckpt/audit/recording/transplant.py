"""Takes the values of the script's variables from the first run, and puts some into a resume."""

import contextlib
import pickle
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from safeckpt import rng
from safeckpt.audit.recording.live import Variable
from safeckpt.imported import imported_types
from safeckpt.state.digests import ARRAYS

_MOST_BYTES = 256 << 20  # in all
_FSDP1 = "torch.distributed.fsdp", "FullyShardedDataParallel"
_STATEFUL = ("scheduler", "optimizer", "scaler", "module")


class _Limited(pickle.Pickler):
    """Gives up before it copies too much."""

    def __init__(self, file: Any, room: int) -> None:
        super().__init__(file)
        self.room = room

    def persistent_id(self, value: Any) -> None:
        is_text = isinstance(value, str)
        self.room -= value.nbytes if isinstance(value, ARRAYS) else len(value) if is_text else 64
        if self.room < 0:
            raise MemoryError

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _path(folder: Path, name: str) -> Path:
    return folder / xxhash.xxh3_64_hexdigest(ascii(name).encode())


def take(variables: Mapping[str, Variable], folder: Path) -> None:
    """One that is too large, or cannot be pickled, just cannot be put back."""
    folder.mkdir(parents=True, exist_ok=True)
    room = _MOST_BYTES
    for name, (kind, _, value, _) in sorted(variables.items(), key=lambda v: v[1].kind == "data"):
        try:
            if kind == "module" and isinstance(value, imported_types(*_FSDP1)):
                continue  # its state_dict() would wait for other ranks
            state = value.state_dict() if kind in _STATEFUL else value
            with _path(folder, name).open("wb") as file:
                pickler = _Limited(file, room // 2)
                pickler.dump(rng.get_state(value) if kind == "generator" else state)
            room -= room // 2 - pickler.room
        except Exception:
            _path(folder, name).unlink(missing_ok=True)


def put_back(variables: Mapping[str, Variable], names: Iterable[str], folder: Path) -> None:
    for name in names:
        with contextlib.suppress(Exception):  # then the resume goes on to differ
            # The audit's own file, which the same script has written.
            _put(variables[name], pickle.loads(_path(folder, name).read_bytes()))


def _put(variable: Variable, saved: Any) -> None:
    kind, _, live, assign = variable
    if kind in _STATEFUL:
        live.load_state_dict(saved)
    elif kind == "generator":
        rng.set_state(live, saved)
    elif isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf:
        live.data.copy_(saved)  # an optimizer holds it
    elif isinstance(live, dict | list | deque):  # under whatever other names it has
        live.clear()
        live.update(saved) if isinstance(live, dict) else live.extend(saved)
    else:
        assign(saved)
