"""Atomic, verified, NaN-guarded checkpoint files for Lightning's ``Trainer``."""

import os
import secrets
from typing import Any

import torch

from safeckpt import files
from safeckpt.errors import CheckpointNotFoundError, UnsupportedTypeError
from safeckpt.format import single
from safeckpt.format.encode import StateEncoder
from safeckpt.integrations.pl.retyping import restore_types, strip_types
from safeckpt.state.dtensor import Unsharder
from safeckpt.state.guard import Guard
from safeckpt.storage import Location, Options, resolve
from safeckpt.storage.base import Store, join
from safeckpt.storage.local import LocalStore

#: Where a file notes the types that its plain values stand for.
_TYPES = "safeckpt.types"


class SafeCheckpointIO:
    def __init__(self, *, allow_nonfinite: bool = False, storage_options: Options = None) -> None:
        self._allow_nonfinite, self._options = allow_nonfinite, storage_options

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: Options = None
    ) -> None:
        plain, types = strip_types(checkpoint)
        if types:
            plain[_TYPES] = types
        self._check(plain)
        options = self._options if storage_options is None else storage_options
        store, entry = _entry(path, options)
        if not (isinstance(store, LocalStore) and os.path.islink(entry)):
            files.save(plain, path, storage_options=options)
            return
        # Left by save_last="link": writing through it would replace another checkpoint.
        staged = f"{entry}.{secrets.token_hex(4)}.tmp"
        files.save(plain, staged)
        os.replace(staged, entry)
        store.sync_directory(os.path.dirname(entry))

    def load_checkpoint(
        self, path: Location, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        """``weights_only=False`` lets an old file unpickle anything. Ours hold no pickle."""
        store, resolved = resolve(path, self._options)
        where = store.describe(resolved)
        if not store.is_file(resolved):
            raise CheckpointNotFoundError(f"There is no checkpoint file at {where}.")
        try:
            checkpoint = files.load(
                path,
                map_location,
                weights_only=weights_only is not False,
                storage_options=self._options,
            )
        except UnsupportedTypeError as error:
            if single.is_ours(store, resolved):
                raise
            raise UnsupportedTypeError(
                f"{where} is damaged, or holds objects that only pickle can build, which runs "
                "code. If you trust the file, pass weights_only=False along with its path."
            ) from error
        if not isinstance(checkpoint, dict):
            kind = type(checkpoint).__name__
            raise UnsupportedTypeError(f"{where} holds a {kind}, not a Lightning checkpoint.")
        typed: dict[str, Any] = restore_types(checkpoint, checkpoint.pop(_TYPES, None), where)
        return typed

    def remove_checkpoint(self, path: Location) -> None:
        store, entry = _entry(path, self._options)
        store.remove(entry)

    def _check(self, checkpoint: dict[str, Any]) -> None:
        encoder = StateEncoder(Unsharder(None))
        try:
            encoder.encode(checkpoint, "checkpoint")
        except UnsupportedTypeError as error:
            if "hyper_parameters" not in str(encoder.path[:1]):
                raise
            raise UnsupportedTypeError(
                f"{error}\nOr leave it out with self.save_hyperparameters(ignore=[...]), and pass "
                "it again when you load."
            ) from None
        if not self._allow_nonfinite:
            # Not the callbacks' state, where a best score starts out infinite.
            Guard().check(
                (name, payload.tensor, _must_be_finite(name, payload.tensor))
                for name, payload in encoder.payloads.items()
                if name.startswith(("state_dict/", "optimizer_states/"))
            )


def _must_be_finite(name: str, tensor: torch.Tensor) -> bool:
    """A buffer may be a mask of infinities, and only its name tells it from a parameter here."""
    leaf = name.rpartition("/")[2].rpartition(".")[2]
    is_parameter = leaf.startswith("weight") or (leaf.startswith("bias") and tensor.ndim == 1)
    return is_parameter or name.startswith("optimizer_states/")


def _entry(path: Location, options: Options) -> tuple[Store, str]:
    """Like ``resolve``, but a symbolic link stands for itself."""
    store, resolved = resolve(path, options, "write")
    if isinstance(store, LocalStore):
        directory, name = os.path.split(os.fspath(path))
        return store, join(resolve(directory or ".", use="write")[1], name)
    return store, resolved
