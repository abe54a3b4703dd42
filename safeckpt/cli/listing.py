"""List the checkpoints of a root, oldest first; or several roots, one to a row.

Only the summary of each manifest and the notes are read: `safeckpt verify` checks the rest.
"""

import argparse

from safeckpt.catalog import Catalog, open_at
from safeckpt.cli import inventory, remains, sweep
from safeckpt.cli.inventory import Item
from safeckpt.cli.output import complain, say, say_json, status_of
from safeckpt.cli.sources import Place, add_common, locate
from safeckpt.errors import CheckpointError
from safeckpt.storage.root import Root


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("roots", metavar="ROOT", nargs="+", help="a run's directory; path or URL")
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    errors: list[Exception] = []
    if len(args.roots) == 1:
        items = _items(place := locate(args.roots[0], args.storage_options, pick=False))
        facts = [item.facts() for item in items]
        text = inventory.overview(items) if items else place.no_checkpoints()
    else:
        runs = {}
        for root in args.roots:
            try:
                place = locate(root, args.storage_options, pick=False)
                if place.is_foreign():  # such as a log, among `runs/*`
                    continue
                runs[str(place)] = _items(place)
            except (CheckpointError, OSError) as error:  # which stops no other
                errors.append(error)
        items, facts = [item for found in runs.values() for item in found], sweep.facts(runs)
        text = sweep.overview(facts)
    if args.json:
        say_json(facts)
    else:
        say(text)
    for item in items:
        item.complain_of_notes()
    errors += [item.error for item in items if item.error]
    for each in errors:
        complain(str(each))
    return status_of(errors)


def _items(place: Place) -> list[Item]:
    place.refuse_foreign()
    if stored := open_at(place.store, place.path):
        return [Item.with_notes(place.store, stored)]
    catalog = Catalog(Root(place.store, place.path))
    items = list(inventory.survey(catalog).values())
    for each in remains.survey(catalog):
        complain(str(each))
    inventory.mark(items, inventory.saved_ranking(items))
    return items
