"""Keep a checkpoint from retention and prune, which then neither delete nor slim it."""

import argparse

from safeckpt.checkpoint import Checkpoint
from safeckpt.cli.output import GOOD, printable, say, say_json
from safeckpt.cli.sources import add_common, locate


def configure(parser: argparse.ArgumentParser) -> None:
    meaning = "a checkpoint, a root (its latest), ROOT@best or ROOT@STEP; path or URL"
    parser.add_argument("source", metavar="SOURCE", help=meaning)
    add_common(parser)


def run(args: argparse.Namespace, *, pinned: bool = True) -> int:
    place = locate(args.source, args.storage_options)
    checkpoint = place.read(lambda stored: Checkpoint(place.store, stored))
    (checkpoint.pin if pinned else checkpoint.unpin)()
    if args.json:
        say_json({"step": checkpoint.step, "path": checkpoint.path, "pinned": pinned})
    else:
        say(printable(f"{'Pinned' if pinned else 'Unpinned'} {checkpoint.path}."))
    return GOOD
