"""Check every byte of a file, a checkpoint, or each checkpoint of a root.

Exit status: 0 if all is sound, 1 if something is corrupt, 2 if something could not be checked
(nothing there, no checksums, a newer format, an I/O error).
"""

import argparse
import textwrap
from collections.abc import Iterator

from safeckpt.catalog import Catalog, Search, open_at
from safeckpt.checkpoint import Checkpoint
from safeckpt.cli import inventory
from safeckpt.cli.inventory import Item
from safeckpt.cli.output import counted, printable, say, say_json, status_of
from safeckpt.cli.sources import Place, add_common, locate
from safeckpt.errors import CheckpointError, CheckpointNotFoundError
from safeckpt.storage.base import Store
from safeckpt.storage.root import Name, Root

_FACTS = ("step", "path", "status", "error")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help="a file, a checkpoint, a root, ROOT@latest, ROOT@best or ROOT@STEP; path or URL",
    )
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    places = [locate(source, args.storage_options) for source in args.sources]
    items = []
    for place in places:
        for item in _verified(place):
            items.append(item)
            if not args.json:
                say(_report(item))
    errors = [item.error for item in items if item.error]
    if args.json:
        say_json([{key: item.facts()[key] for key in _FACTS} for item in items])
    else:
        say(f"{len(items) - len(errors):,} of {counted(len(items), 'checkpoint')} verified.")
    return status_of(errors)


def _report(item: Item) -> str:
    if item.error is None:
        return f"ok       {printable(item.path)}"
    details = textwrap.indent(str(item.error), "    ")
    return f"{item.status.upper():7}  {printable(item.path)}\n{details}"


def _verified(place: Place) -> Iterator[Item]:
    try:
        place.refuse_foreign()
        if stored := open_at(place.store, place.path):
            yield check(place.store, Item.of(stored))
        else:
            yield from _in_root(place)
    except (CheckpointError, OSError) as error:
        yield Item(str(place), None, None, error)


def _in_root(place: Place) -> Iterator[Item]:
    catalog = Catalog(Root(place.store, place.path))
    while items := inventory.survey(catalog):
        found = False
        for name in _picked(catalog, items, place.which):
            item = check(place.store, items[name])
            if not isinstance(item.error, CheckpointNotFoundError):
                found = True
                yield item
        if found:  # or retention has deleted them under us, and there are newer ones
            return
    raise CheckpointNotFoundError(place.no_checkpoints())


def _picked(catalog: Catalog, items: dict[Name, Item], which: str | int | None) -> list[Name]:
    """With no fall back: whoever asks about the latest wants to hear that it is corrupt."""
    if which is None:
        return list(items)
    if which == "latest":
        return list(items)[-1:]
    found = Search(catalog, which).next()
    return [name for name in items if found and name == found[0]]


def check(store: Store, item: Item) -> Item:
    """Verify a checkpoint, and note on it what went wrong."""
    try:
        if item.stored:
            Checkpoint(store, item.stored).verify()
    except (CheckpointError, OSError) as error:
        item.error = error
    return item
