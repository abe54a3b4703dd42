"""Show which tensors and values differ between two checkpoints or files, and which do not.

Reads torch.save and safetensors files too, and sees through the prefixes of DataParallel, DDP
and torch.compile. A checkpoint and a file are compared by their model's weights.
Exit status: 0 if they are the same, 1 if not.
"""

import argparse
from typing import Any

from safeckpt.cli.output import FINDING, GOOD, brief, counted, say, say_json, table
from safeckpt.cli.sources import SOURCE_HELP, add_common, locate


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=SOURCE_HELP)
    parser.add_argument("b", metavar="B", help="likewise")
    parser.add_argument("--name", help="compare this object alone, such as model")
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    places = [locate(text, args.storage_options) for text in (args.a, args.b)]
    from safeckpt.cli.compare import compare
    from safeckpt.cli.contents import to_compare

    a, b = map(to_compare, places)
    found = compare(a, b, args.name)
    differs = bool(found.tensors or found.values or found.only_in_a or found.only_in_b)
    if args.json:
        say_json({"same": not differs, **vars(found)})
        return FINDING if differs else GOOD

    say(table([("A", found.a), ("B", found.b)]))
    if found.weights_only:
        say("They are laid out differently, so only the model's weights are compared.")
    sections = {
        "Tensors that differ": list(map(_tensor_row, found.tensors)),
        "Values that differ": list(map(_value_row, found.values)),
        "Only in A": [[name] for name in found.only_in_a],
        "Only in B": [[name] for name in found.only_in_b],
        "Tensors that did not move": [[name] for name in found.unchanged if differs],
    }
    for title, rows in sections.items():
        if rows:
            say(f"\n{title}:\n{table(rows, indent='  ')}")
    tensors = counted(len(found.tensors) + len(found.unchanged), "tensor")
    if not differs:
        say(f"\nThe same: {tensors} and all other values.")
        return GOOD
    say(
        f"\nDifferent: {len(found.tensors):,} of {tensors}, {counted(len(found.values), 'value')}; "
        f"{len(found.only_in_a):,} only in A, {len(found.only_in_b):,} only in B."
    )
    return FINDING


def _tensor_row(found: dict[str, Any]) -> list[str]:
    notes = [f"{a} -> {b}" for a, b in (found["dtype"], found["shape"]) if a != b]
    if found["elements"] is None:
        return [found["name"], "", "", "", ", ".join(notes)]
    counts = zip("AB", found["nonfinite"], strict=True)
    notes += [f"{count:,} NaN or infinite in {side}" for side, count in counts if count]
    return [
        found["name"],
        f"{found['differing']:,} of {found['elements']:,}",
        f"max {found['max_abs']:.3g}",
        "" if found["relative"] is None else f"relative {found['relative']:.3g}",
        ", ".join(notes),
    ]


def _value_row(found: dict[str, Any]) -> list[str]:
    name, a, b = found["name"], found["a"], found["b"]
    if brief(a, 40) == brief(b, 40):  # show where they part, or the row says nothing
        left, right = repr(a), repr(b)
        at = next(
            (i for i, pair in enumerate(zip(left, right, strict=False)) if len(set(pair)) > 1), 0
        )
        if at:
            return [
                name,
                " -> ".join(f"...{text[max(at - 12, 0) : at + 24]}" for text in (left, right)),
            ]
    return [name, f"{brief(a, 40)} -> {brief(b, 40)}"]
