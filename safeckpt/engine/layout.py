"""How payloads are grouped into files."""

import re
from collections.abc import Collection, Iterable

from safeckpt.format.encode import TensorPayload
from safeckpt.format.writer import TensorFile, batches
from safeckpt.state.snapshot import Snapshot

FROZEN = "-frozen"

_FILE_BYTES = (16 << 20, 256 << 20)  # several files, so that they move in parallel
_FILE_TENSORS = 50_000


def lay_out(
    snapshot: Snapshot,
    payloads: Iterable[TensorPayload],
    suffix: str,
    incremental: bool,
    dispensable: Collection[str] | None,
) -> list[TensorFile]:
    """Each module and optimizer gets files of its own; the other objects share ``state``.

    What is ``dispensable`` shares no file with the rest, so that slimming only drops files.
    """
    labels = {
        name: re.sub(r"[^a-z0-9]", "_", name.lower())[:64]
        for name, item in snapshot.objects.items()
        if item.kind in ("module", "optimizer")
    }
    groups: dict[str, list[TensorPayload]] = {}
    for payload in payloads:
        owner = snapshot.owners[payload.name]
        label = labels.get(owner, "state")
        if dispensable is not None:
            is_dropped = payload.name in dispensable
            if is_dropped != (snapshot.objects[owner].kind == "optimizer"):
                label += "_gradients" if is_dropped else "_kept"
        if incremental and snapshot.parameters.get(payload.name) is False:
            label += FROZEN
        groups.setdefault(label, []).append(payload)
    files = []
    for label, group in groups.items():
        limit = min(max(sum(p.size for p in group) // 8, _FILE_BYTES[0]), _FILE_BYTES[1])
        runs = [
            run[at : at + _FILE_TENSORS]
            for run in batches(group, limit)
            for at in range(0, len(run), _FILE_TENSORS)
        ]
        for index, run in enumerate(runs):
            files.append(TensorFile(f"{label}{suffix}-{index:05d}.safetensors", run))
    return files
