"""Keep a checkpoint from retention and prune, which then neither delete nor slim it."""

import argparse

from safeckpt.catalog import Catalog
from safeckpt.checkpoint import Checkpoint
from safeckpt.cli.output import GOOD, printable, say, say_json
from safeckpt.cli.sources import add_common, locate
from safeckpt.storage.root import Root


def configure(parser: argparse.ArgumentParser) -> None:
    meaning = "a checkpoint, a root (its latest), ROOT@best or ROOT@STEP; path or URL"
    parser.add_argument("source", metavar="SOURCE", help=meaning)
    add_common(parser)


def run(args: argparse.Namespace, *, pinned: bool = True) -> int:
    place = locate(args.source, args.storage_options)
    checkpoint = place.read(lambda stored: Checkpoint(place.store, stored))
    if not (pinned or checkpoint.pinned) and isinstance(place.which, int):  # a step saved twice
        found = Catalog(Root(place.store, place.path)).open_committed().values()
        twins = (Checkpoint(place.store, s) for s in found if s.summary.step == place.which)
        checkpoint = next((each for each in twins if each.pinned), checkpoint)
    (checkpoint.pin if pinned else checkpoint.unpin)()
    if args.json:
        say_json({"step": checkpoint.step, "path": checkpoint.path, "pinned": pinned})
    else:
        say(printable(f"{'Pinned' if pinned else 'Unpinned'} {checkpoint.path}."))
    return GOOD
