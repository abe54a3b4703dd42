"""Make one verified file, which safeckpt.load reads, of another's file or folder.

SOURCE is a torch.save or safetensors file, a Hugging Face or DCP folder, or a checkpoint.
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
    parser.add_argument("source", metavar="SOURCE", help="what to read; path or URL")
    parser.add_argument("out", metavar="OUT", help="the file to write; path or URL")
    parser.add_argument("--name", help="take this object alone, such as ema or model.encoder")
    parser.add_argument(
        "--trust-pickle",
        action="store_true",
        help="unpickle any object, which runs whatever code the file names",
    )
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    source = locate(args.source, args.storage_options)
    is_foreign = source.is_foreign() or source.foreign_entry()
    if not (is_foreign or args.name) and source.store.is_file(source.path):
        raise ValueError(f"{source} is safeckpt's own already: `safeckpt verify` checks it.")
    out = destination(args.out, source, args.storage_options)
    from safeckpt.cli.contents import Contents, load_foreign, with_contents
    from safeckpt.cli.plain import whole_state
    from safeckpt.files import save

    if is_foreign:
        try:
            tree = load_foreign(source, trusted=args.trust_pickle, checks_zips=True)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"{source} holds an object whose class is not found: {error}. Put its module on "
                "PYTHONPATH, or call safeckpt.save from the script that defines it."
            ) from None
        value = whole_state(Contents(str(source), _state_dicts(tree, ())), args.name)
    else:
        value = with_contents(source, lambda contents: whole_state(contents, args.name))
    save(value, args.out, storage_options=args.storage_options)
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
