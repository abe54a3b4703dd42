"""Choosing a checkpoint before the live objects exist, as a framework must.

chosen = choose(root)  # on every rank; reads and verifies
step = chosen.step if chosen else 0
...  # build the optimizer and the manager
manager.restore(chosen or "latest")  # takes the tensors that were read
"""

import contextlib
from typing import Any, cast

from safeckpt.catalog import Catalog
from safeckpt.checkpoint import Checkpoint
from safeckpt.distributed.group import Group
from safeckpt.distributed.ranks import join
from safeckpt.engine import arguments
from safeckpt.engine.mirror.sides import BothSides
from safeckpt.engine.resume import read_first_sound
from safeckpt.format import shards
from safeckpt.format.fetch import read_ahead
from safeckpt.format.stored import Stored, View
from safeckpt.format.values import read_objects
from safeckpt.storage import Location, Options
from safeckpt.storage.base import Store


class Chosen(Checkpoint):
    """A verified checkpoint. It holds this rank's tensors until it is restored."""

    def __init__(self, catalog: Catalog, stored: Stored, rank: int) -> None:
        super().__init__(cast(Store, stored.source), stored)
        self.stored, self.catalog, self._rank = stored, catalog, rank

    def load(self, name: str | None = None) -> Any:
        """One object's state as this rank saved it. Its tensors alone are read again."""
        rank = self._rank % self._summary.world_size
        return self._read(lambda stored: read_objects(View(stored, rank), name))


def choose(
    root: Location,
    *,
    mirror: "Location | None" = None,
    storage_options: Options = None,
    process_group: Any = None,
    progress: bool | None = None,
) -> Chosen | None:
    """The checkpoint that ``restore()`` would take, or None on a first run. It is collective."""
    catalog = _catalog(root, mirror, storage_options)
    with contextlib.closing(join(process_group)) as group:

        def read(stored: Stored) -> None:
            view = View(stored, group.rank % stored.summary.world_size)
            read_ahead(view, _blocks(stored, group), progress if group.rank == 0 else False)

        found = read_first_sound(group, catalog, "latest", None, read)
    return found and Chosen(catalog, found[0], group.rank)


def latest_step(
    root: Location, *, mirror: "Location | None", storage_options: Options, process_group: Any
) -> int | None:
    """From the listing alone, so that checkpoint may yet prove damaged. It is collective."""
    catalog = _catalog(root, mirror, storage_options)
    with contextlib.closing(join(process_group)) as group:
        names = group.from_first("restore()", lambda: catalog.survey()[0][-1:])
    return names[0].step if names else None


def _catalog(root: Location, mirror: "Location | None", storage_options: Options) -> Catalog:
    near, far = arguments.roots(root, mirror, storage_options)
    return BothSides(Catalog(near), Catalog(far)) if far else Catalog(near)


def _blocks(stored: Stored, group: Group) -> dict[str, shards.Box]:
    """Of each sharded array, the block that this rank is likely to want. Together they cover it.

    That is the one which it saved, or on another number of ranks FSDP2's share of the rows.
    """
    blocks = {}
    for name, array in stored.body.sharded.items():
        mesh = stored.body.meshes[array.mesh]
        if group.size == stored.summary.world_size:
            # A rank outside rank 0's mesh holds a replica, which the ranks inside verify too.
            index = mesh.ranks.index(group.rank) if group.rank in mesh.ranks else 0
            at = shards.coordinate(index, mesh.shape)
            blocks[name] = shards.box_at(array.shape, mesh.shape, array.splits, at)
        else:
            blocks[name] = shards.box_at(array.shape, [group.size], [(0, 0)], [group.rank])
    return blocks
