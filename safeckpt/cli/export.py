"""Write a model's weights as plain safetensors, or the whole state as a torch.save file.

The ending of OUT chooses: .safetensors for the weights, with no wrapper prefixes and with a tied
tensor under its first name; a slash for the same in Hugging Face's sharded layout; .pt, .pth,
.bin or .ckpt for everything. None needs safeckpt to be read. A file is replaced atomically.
"""

import argparse
from typing import cast

from safeckpt.catalog import lineage
from safeckpt.cli.output import GOOD, printable, say, say_json
from safeckpt.cli.sources import (
    SOURCE_HELP,
    Place,
    add_common,
    destination,
    folder_destination,
    locate,
    positive,
)
from safeckpt.errors import CheckpointNotFoundError
from safeckpt.format.stored import Stored
from safeckpt.progress import human_size
from safeckpt.storage.base import Store

_PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_DTYPES = {
    **{name: name for name in ("bfloat16", "float16", "float32", "float64")},
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("out", metavar="OUT", help="the file or folder/ to write; path or URL")
    parser.add_argument("--name", help="export this object alone, such as ema or model.encoder")
    parser.add_argument(
        "--average",
        type=positive,
        metavar="N",
        help="the mean of the weights at the last N steps that led to SOURCE",
    )
    parser.add_argument(
        "--dtype",
        type=lambda text: text.lower().removeprefix("torch."),
        choices=_DTYPES,
        metavar="DTYPE",
        help="cast the weights' floats to bfloat16, float16, float32 or float64",
    )
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    source = locate(args.source, args.storage_options)
    is_file = args.out.lower().endswith((*_PICKLES, ".safetensors"))
    folder = None if is_file else folder_destination(args.out, args.storage_options)
    out = folder or destination(args.out, source, args.storage_options)
    is_pickle = not folder and out.path.lower().endswith(_PICKLES)
    if not (folder or is_pickle or out.path.lower().endswith(".safetensors")):
        raise ValueError(
            f"{out} does not say what to write. End it in .safetensors for a model's weights, in a "
            f"slash for a folder of them, or in one of {', '.join(_PICKLES)} for the whole state."
        )
    location, size = _export(source, out, args, is_folder=bool(folder), is_pickle=is_pickle)
    if args.json:
        say_json({"source": location, "path": str(out), "size": size})
    else:
        say(printable(f"Wrote {out} ({human_size(size)}) from {location}."))
    return GOOD


def _export(
    source: Place, out: Place, args: argparse.Namespace, *, is_folder: bool, is_pickle: bool
) -> tuple[str, int]:
    import torch

    from safeckpt.cli import plain, weights
    from safeckpt.cli.contents import Contents, with_contents
    from safeckpt.weights.averaging import mean_of
    from safeckpt.weights.sources import in_checkpoint

    dtype = getattr(torch, _DTYPES[args.dtype]) if args.dtype else None

    def export(contents: Contents) -> tuple[str, int]:
        location = contents.location
        if args.average:
            found, name = (
                _last(contents.checkpoint, location, args.average),
                contents.model(args.name),
            )
            state = mean_of([in_checkpoint(stored, name) for stored in found], name)
            state = weights.cast(state, dtype) if dtype else state
            steps = ", ".join(str(stored.summary.step) for stored in found)
            location = f"the mean of steps {steps}, up to {location}"
        elif is_pickle and not dtype:
            state = plain.whole_state(contents, args.name)
        else:
            state = weights.weights_of(contents, args.name, dtype)
        if is_folder:
            return location, weights.write_folder(state, location, out)
        if is_pickle:
            plain.write_pickle(state, out)
        else:
            weights.write_file(state, location, out)
        return location, out.store.size(out.path)

    return with_contents(source, export)


def _last(stored: Stored | None, location: str, count: int) -> list[Stored]:
    found = lineage(cast(Store, stored.source), stored, count) if stored else []
    if len(found) < count:
        raise CheckpointNotFoundError(
            f"--average {count} needs as many checkpoints of one root, and {len(found)} led to "
            f"{location}. Lower the number, or keep more with keep_last."
        )
    return found
