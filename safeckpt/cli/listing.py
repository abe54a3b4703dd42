"""List the checkpoints of a root, oldest first.

Only the summary of each manifest is read: `safeckpt verify` checks the rest.
"""

import argparse

from safeckpt.catalog import Catalog, open_at
from safeckpt.cli import inventory, remains
from safeckpt.cli.output import complain, say, say_json, status_of
from safeckpt.cli.sources import add_common, locate
from safeckpt.storage.root import Root


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="a run's directory; path or URL")
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    place = locate(args.root, args.storage_options, pick=False)
    place.refuse_foreign()
    if stored := open_at(place.store, place.path):
        items = [inventory.Item.of(stored)]
    else:
        catalog = Catalog(Root(place.store, place.path))
        items = list(inventory.survey(catalog).values())
        for each in remains.survey(catalog):
            complain(str(each))
        inventory.mark(items, inventory.saved_ranking(items))
    if args.json:
        say_json([item.facts() for item in items])
    else:
        say(inventory.overview(items) if items else place.no_checkpoints())
    errors = [item.error for item in items if item.error]
    for error in errors:
        complain(str(error))
    return status_of(errors)
