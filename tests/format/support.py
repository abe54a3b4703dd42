"""Comparing values exactly, and rewriting manifests with their checksums made right again."""

import enum
import json
import struct
from argparse import Namespace
from collections import OrderedDict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import xxhash


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def attributes(value):
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return dict(sorted((found | getattr(value, "__dict__", {})).items()))


def assert_identical(a, b):
    """The same types and the same bits, all the way down."""
    assert type(a) is type(b)
    if hasattr(a, "__tensor_flatten__"):
        assert (a.dtype, a.shape, a.requires_grad) == (b.dtype, b.shape, b.requires_grad)
        assert_identical(*(dict(sorted(vars(each).items())) for each in (a, b)))
    elif isinstance(a, enum.Enum):
        assert a is b
    elif isinstance(a, torch.Tensor):
        assert_identical(vars(a), vars(b))
        assert (a.dtype, a.shape, a.requires_grad) == (b.dtype, b.shape, b.requires_grad)
        assert bits(a) == bits(b)
    elif isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    elif isinstance(a, dict):
        assert_identical(list(a.items()), list(b.items()))
        if isinstance(a, OrderedDict):
            assert_identical(vars(a), vars(b))
        assert getattr(a, "default_factory", None) is getattr(b, "default_factory", None)
    elif isinstance(a, list | tuple | deque):
        assert (len(a), getattr(a, "maxlen", None)) == (len(b), getattr(b, "maxlen", None))
        for x, y in zip(a, b, strict=True):
            assert_identical(x, y)
    elif isinstance(a, set | frozenset):
        assert_identical(sorted(a, key=repr), sorted(b, key=repr))
    elif isinstance(a, Namespace | SimpleNamespace):
        assert_identical(vars(a), vars(b))
    elif type(a).__module__.startswith("tests.") and not isinstance(a, int | float | str):
        assert_identical(attributes(a), attributes(b))
    else:
        assert repr(a) == repr(b)


def xxh3(data):
    return xxhash.xxh3_128_hexdigest(data)


def manifest_text(summary, body):
    """Either part may be given as bytes, for what ``json.dumps`` would not write."""
    table = body if isinstance(body, bytes) else json.dumps(body).encode()
    if isinstance(summary, dict):
        summary = {**summary, "body": {"size": len(table), "xxh3": xxh3(table)}}
    head = summary if isinstance(summary, bytes) else json.dumps(summary).encode()
    return b'{"safeckpt":"%s",\n"summary":%s,\n"body":%s}\n' % (xxh3(head).encode(), head, table)


def read_manifest(directory):
    manifest = json.loads(Path(directory, "manifest.json").read_bytes())
    return manifest["summary"], manifest["body"]


def write_manifest(directory, summary, body):
    Path(directory, "manifest.json").write_bytes(manifest_text(summary, body))


def split_file(data):
    """The header of a safetensors file, and its data."""
    (length,) = struct.unpack("<Q", data[:8])
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def sealed_file(header, data):
    """A single file with any header, and the checksum that makes it pass."""
    header["__metadata__"]["safeckpt.checksum"] = "0" * 32
    text = json.dumps(header, separators=(",", ":")).encode()
    text = struct.pack("<Q", len(text)) + text
    before, _, after = text.partition(b"0" * 32)
    return before + xxh3(before + after).encode() + after + data
