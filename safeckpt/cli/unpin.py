"""Let retention and prune delete or slim a pinned checkpoint again."""

import argparse

from safeckpt.cli import pin

configure = pin.configure


def run(args: argparse.Namespace) -> int:
    return pin.run(args, pinned=False)
