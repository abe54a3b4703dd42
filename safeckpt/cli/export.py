"""Write a model's weights as plain safetensors, or the whole state as a torch.save file.

The ending of OUT chooses: .safetensors for the weights, with no wrapper prefixes and with a tied
tensor under its first name; .pt, .pth, .bin or .ckpt for everything. Neither needs safeckpt to
be read. OUT is replaced atomically.
"""

import argparse

from safeckpt.cli.output import GOOD, printable, say, say_json
from safeckpt.cli.sources import SOURCE_HELP, add_common, destination, locate
from safeckpt.progress import human_size

_PICKLES = (".pt", ".pth", ".bin", ".ckpt")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("out", metavar="OUT", help="the file to write; path or URL")
    parser.add_argument("--name", help="export this object alone, such as ema or generator")
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    source = locate(args.source, args.storage_options)
    out = destination(args.out, source, args.storage_options)
    is_pickle = out.path.lower().endswith(_PICKLES)
    if not is_pickle and not out.path.lower().endswith(".safetensors"):
        raise ValueError(
            f"{out} does not say what to write. End it in .safetensors for a model's weights, or "
            f"in one of {', '.join(_PICKLES)} for the whole state."
        )
    from safeckpt.cli import plain
    from safeckpt.cli.contents import Contents, with_contents

    def export(contents: Contents) -> str:
        (plain.write_state if is_pickle else plain.write_weights)(contents, args.name, out)
        return contents.location

    location, size = with_contents(source, export), out.store.size(out.path)
    if args.json:
        say_json({"source": location, "path": str(out), "size": size})
    else:
        say(printable(f"Wrote {out} ({human_size(size)}) from {location}."))
    return GOOD
