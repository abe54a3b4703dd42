"""Describe a checkpoint: its objects, tensors, config, versions and data position.

Only the manifest is read. Long lists are cut short: --name shows all of one object, and --json
all of every object.
"""

import argparse
import re
import struct
from typing import Any

from safeckpt.cli import inventory
from safeckpt.cli.outline import Outliner, Unread, label, leaves
from safeckpt.cli.output import GOOD, brief, counted, printable, say, say_json, table
from safeckpt.cli.sources import SOURCE_HELP, add_common, locate
from safeckpt.errors import CheckpointNotFoundError
from safeckpt.format.single import VALUE, StoredFile
from safeckpt.format.stored import Stored, View
from safeckpt.format.tree import from_base64, references
from safeckpt.progress import human_size

_MOST = 20
#: Their state means nothing to a reader.
_OPAQUE = ("rng", "generator", "loader")
#: An optimizer's settings other than the learning rates, which they would crowd out.
_MINOR = re.compile(r"(.*/)?param_groups/\d+/(?!lr$)")
_DTYPES = {"BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_FAMILIES = {"U": "uint", "I": "int", "F": "float", "BF": "bfloat", "C": "complex"}
_SCALARS = {"<f8": "<d", "<f4": "<f", "<f2": "<e", "<i8": "<q", "<i4": "<i", "|b1": "?"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--name", help="show this object alone, and all of it")
    add_common(parser)


def run(args: argparse.Namespace) -> int:
    place = locate(args.source, args.storage_options)
    stored, objects = place.read(lambda stored: (stored, _objects(stored)))
    if args.name is not None:
        if args.name not in objects:
            raise CheckpointNotFoundError(
                f"{stored.location} has no object {args.name!r}. It has: {', '.join(objects)}."
            )
        objects = {args.name: objects[args.name]}
    item = inventory.Item.with_notes(place.store, stored)
    item.complain_of_notes()
    if args.json:
        summary = stored.summary.model_dump(exclude={"body", "metrics", "config", "abandoned"})
        values = {
            "metrics": item.metrics,
            **item.traits,
            "config": stored.config,
            "objects": objects,
        }
        say_json({"path": stored.location, **summary, **values})
        return GOOD
    say(_head(stored, item))
    for name, facts in objects.items():
        say(f"\n{_object(name, facts, whole=args.name is not None)}")
    return GOOD


def _objects(stored: Stored) -> dict[str, dict[str, Any]]:
    view = View(stored)
    outliner = Outliner(view, _small)
    if isinstance(stored, StoredFile):  # its parts are what a reader takes for objects
        value = outliner.decode(view.objects[VALUE].state)
        nested = isinstance(value, dict) and any(isinstance(v, dict) for v in value.values())
        parts = (
            {str(k): v for k, v in value.items() if isinstance(v, dict | list)} if nested else {}
        )
        rest = {k: v for k, v in value.items() if str(k) not in parts} if nested else value
        if VALUE in parts or not nested:
            return {VALUE: _facts("value", value)}
        parts = {VALUE: rest, **parts} if rest else parts
        return {name: _facts("value", part) for name, part in parts.items()}
    objects = {}
    for name, item in view.objects.items():
        objects[name] = _facts(item.kind, outliner.decode(item.state))
        objects[name]["per_rank"] = name in stored.body.per_rank
    return objects


def _facts(kind: str, state: Any) -> dict[str, Any]:
    tensors: list[dict[str, Any]] = []
    values, first = {}, dict[tuple[str, ...], str]()
    for path, leaf in leaves(state):
        if not isinstance(leaf, Unread):
            if path or leaf != {}:
                values[label(path)] = leaf
            continue
        name, arrays = label(path), tuple(array.name for array in leaf.arrays)
        twin = first.setdefault(arrays, name)
        dtype, shape = _form(leaf)
        facts = {"name": name, "dtype": dtype, "shape": shape, "size": leaf.size}
        sharded = arrays[0] in leaf.view.stored.body.sharded
        tensors.append({**facts, "sharded": sharded, "tied_to": None if twin == name else twin})
    size = sum(tensor["size"] for tensor in tensors if tensor["tied_to"] is None)
    place = {k: values.get(k) for k in ("epoch", "position")} if kind == "loader" else {}
    return {"kind": kind, "size": size, **place, "tensors": tensors, "values": values}


def _form(leaf: Unread) -> tuple[str, list[int]]:
    """The dtype and the shape that it is loaded with, which may not be those it is stored with."""
    ((tag, content),) = leaf.node.items()
    if tag == "packed":
        into = content["into"]
        return f"packed {'list' if into == [] else next(iter(into))}", [content["length"]]
    facts = content if isinstance(content, dict) else {}
    values = facts.get("data") or facts.get("parts", {}).get("values", leaf.node)
    _, code, shape = leaf.view.array(references(values)[0])
    family = code.rstrip("0123456789")
    dtype = _DTYPES.get(code) or _FAMILIES[family] + code[len(family) :]
    if tag == "ndarray":
        return f"numpy {content['dtype']}", content["shape"]
    if tag != "torch.Tensor":
        return dtype if tag == "tensor" else tag, list(shape)
    if "layout" in content:
        return f"{content.get('dtype', dtype)} {content['layout']}", content.get("shape", [*shape])
    return (content["dtype"], list(shape[:-1])) if "dtype" in content else (dtype, list(shape))


def _small(node: dict[str, Any]) -> Any:
    """Torch's and numpy's small values, as well as can be without those libraries."""
    ((tag, content),) = node.items()
    if tag == "numpy.scalar" and (form := _SCALARS.get(str(content[0]))):
        return struct.unpack(form, from_base64(content[1]))[0]
    if tag in ("bytes", "bytearray"):
        return from_base64(content)
    return f"torch.{content}" if tag == "torch.constant" else f"{tag}({content})"


def _head(stored: Stored, item: inventory.Item) -> str:
    summary = stored.summary
    created = f"{summary.created.astimezone():%Y-%m-%d %H:%M:%S %z}"
    versions = ", ".join(f"{name} {version}" for name, version in summary.versions.items())
    config = leaves(stored.config) if stored.config else ()
    rows = [
        ("path", stored.location),
        ("step", summary.step),
        ("created", f"{created} ({inventory.age(summary.created)} ago)"),
        ("size", human_size(summary.size)),
        ("ranks", summary.world_size if summary.world_size > 1 else None),
        ("metrics", inventory.metrics(item) or None),
        ("rescue", "saved after an error" if summary.rescue else None),
        ("pinned", "yes" if item.notes.pinned else None),
        ("slim", f"without the state of {', '.join(summary.slimmed)}" if summary.slimmed else None),
        ("monitor", summary.monitor and f"{summary.monitor} ({summary.mode})"),
        ("versions", f"{versions}, format {summary.format_version}"),
        *(("config", f"{'.'.join(map(str, path))} = {value!r}") for path, value in config),
    ]
    return table(row for row in rows if row[1] is not None)


def _object(name: str, facts: dict[str, Any], whole: bool) -> str:
    tensors = facts["tensors"]
    notes = [facts["kind"]] if facts["kind"] != "value" else []
    notes += [counted(len(tensors), "tensor"), human_size(facts["size"])] if tensors else []
    if "position" in facts:
        notes.append(f"at epoch {facts['epoch']}, after batch {facts['position']}")
    if facts.get("per_rank"):
        notes.append("differs between ranks (rank 0's is shown)")
    lines = [printable(f"{name}: {', '.join(notes)}").rstrip()]
    if facts["kind"] in _OPAQUE and not whole:
        return lines[0]
    values = [(key, repr(v) if whole else brief(v)) for key, v in facts["values"].items()]
    for rows in (values, list(map(_tensor_row, tensors))):
        shown = rows if whole else [row for row in rows if not _MINOR.match(row[0])][:_MOST]
        lines += [table(shown, right=(3,), indent="  ")] if shown else []
        if more := len(rows) - len(shown):
            lines.append(printable(f"  ... and {more:,} more: see --name {name}"))
    return "\n".join(lines)


def _tensor_row(tensor: dict[str, Any]) -> tuple[str, ...]:
    note = f"tied to {tensor['tied_to']}" if tensor["tied_to"] else "sharded" * tensor["sharded"]
    return tensor["name"], tensor["dtype"], str(tensor["shape"]), human_size(tensor["size"]), note
