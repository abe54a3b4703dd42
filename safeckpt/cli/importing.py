"""Turn a torch.save or safetensors file into a verified one, which safeckpt.load reads.

Only tensors and plain values are unpickled, unless --trust-pickle is given. A pickled module,
optimizer or scheduler is stored as its state_dict(). Tensors are stored as on the CPU.
"""

import argparse
import copy
from typing import Any

from safeckpt.cli.outline import Path, label
from safeckpt.cli.output import GOOD, printable, say, say_json
from safeckpt.cli.sources import add_common, destination, locate
from safeckpt.errors import warn
from safeckpt.format.single import StoredFile
from safeckpt.progress import human_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the file to read; path or URL")
    parser.add_argument("out", metavar="OUT", help="the file to write; path or URL")
    parser.add_argument(
        "--trust-pickle",
        action="store_true",
        help="unpickle any object, which runs whatever code the file names",
    )
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    source = locate(args.source, args.storage_options, pick=False)
    if not source.store.is_file(source.path):
        raise ValueError(f"{source} is a directory. Name a torch.save or safetensors file.")
    if not source.is_foreign():
        raise ValueError(f"{source} is safeckpt's own already: `safeckpt verify` checks it.")
    out = destination(args.out, source, args.storage_options)
    from safeckpt.cli.contents import load_foreign
    from safeckpt.files import save

    try:
        value = load_foreign(source, trusted=args.trust_pickle)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{source} holds an object whose class is not found: {error}. Put its module on "
            "PYTHONPATH, or call safeckpt.save from the script that defines it."
        ) from None
    save(_state_dicts(value, ()), args.out, storage_options=args.storage_options)
    StoredFile(out.store, out.path).verify()  # the user may be about to delete the source
    size = out.store.size(out.path)
    if args.json:
        say_json({"source": str(source), "path": str(out), "size": size})
    else:
        say(printable(f"Wrote and verified {out} ({human_size(size)}) from {source}."))
    return GOOD


def _state_dicts(value: Any, path: Path) -> Any:
    if callable(getattr(value, "state_dict", None)) and not isinstance(value, type):
        warn(f"{label(path)} is a {type(value).__name__}: only its state_dict() is stored.")
        return value.state_dict()
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, item in value.items():
            value[key] = _state_dicts(item, (*path, key))
    elif type(value) in (list, tuple):
        return type(value)(_state_dicts(item, (*path, at)) for at, item in enumerate(value))
    return value
