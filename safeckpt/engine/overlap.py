"""Saves whose parameters and moments are copied to the host while the next step begins.

Each optimizer waits for those copies before it steps. Nothing can hold back another kind of write,
and a tensor's version does not show it, so each late copy has to match a fingerprint of its source.
"""

import logging
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch

from safeckpt import devices
from safeckpt.distributed.group import Group
from safeckpt.engine.buffers import LateCopy
from safeckpt.errors import bullets, warn
from safeckpt.format.encode import TensorPayload
from safeckpt.state.checksum import fingerprints
from safeckpt.state.identity import identify
from safeckpt.state.snapshot import Snapshot

_LEAST_BYTES = 4096  # a smaller tensor is copied sooner than it is fingerprinted

_log = logging.getLogger("safeckpt")


class Overlap:
    def __init__(self) -> None:
        #: Whether the last overlapped save was given up, and no state has been captured since.
        self.is_owed = False
        self._restless: set[str] = set()
        self._fence = _Fence()
        weakref.finalize(self, self._fence.remove)

    def choose(self, snapshot: Snapshot, payloads: Iterable[TensorPayload]) -> list[TensorPayload]:
        """Those that can be copied late, with their fingerprints taken."""
        objects = snapshot.objects.items()
        moments = tuple(f"{name}/state/" for name, item in objects if item.kind == "optimizer")
        late = [
            payload
            for payload in payloads
            if payload.size >= _LEAST_BYTES
            and devices.has_streams(payload.tensor.device)
            and (payload.name in snapshot.parameters or payload.name.startswith(moments))
            and payload.name not in self._restless
        ]
        identify(late, {payload.name for payload in late})
        return late

    def hold_back(
        self, optimizers: Iterable[torch.optim.Optimizer], copies: list[LateCopy]
    ) -> None:
        self._fence.raise_before(optimizers, copies)

    def confirm(
        self, group: Group, late: Collection[TensorPayload], copies: list[LateCopy]
    ) -> bool:
        """On every rank, in the background: whether all copies hold the state of the capture."""

        def changed() -> list[str]:
            while copies:
                copies[-1].wait()
                copies.pop()  # which lowers its fence, and frees its sources
            found = zip(late, fingerprints([payload.tensor for payload in late]), strict=True)
            return [payload.name for payload, now in found if now != payload.fingerprint]

        names: set[str] = group.agree(
            "an overlapped save", changed, lambda ranks: set().union(*ranks)
        )
        self._restless |= names
        self.is_owed = bool(names)
        if names and group.rank == 0:
            _log.warning(
                "A save is made again at the next step, since something other than an optimizer "
                "changed these tensors while they were copied. From now on they are copied "
                "before step() returns:\n%s",
                bullets(sorted(names)),
            )
        return not names

    def warn_if_owed(self) -> None:
        if self.is_owed:
            self.is_owed = False
            warn(
                "The last background save was given up, since tensors changed while they were "
                "copied, and no step came after it. Call save() before close(), or use the "
                "manager in a with block, which saves at its end."
            )

    def release(self) -> None:
        self._fence.remove()


class _Fence:
    """The hooks stay from one save to the next, so that a compiled step is compiled once."""

    def __init__(self) -> None:
        self._copies: list[LateCopy] = []
        self._hooks: list[Any] = []

    def raise_before(
        self, optimizers: Iterable[torch.optim.Optimizer], copies: list[LateCopy]
    ) -> None:
        self._copies = copies
        if copies and not self._hooks:
            hook = torch.compiler.disable(self._before_step)
            self._hooks = [each.register_step_pre_hook(hook) for each in optimizers]

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for copy in list(self._copies):
            copy.hold_back_stream()

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
