"""Reads what W&B has recorded offline."""

import struct
from pathlib import Path

BLOCK = 32768


def jobs(directory):
    """For each call of ``wandb.init``, oldest first, its records by kind."""
    files = sorted(
        Path(directory).glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime_ns
    )
    return [_by_kind(file.read_bytes()) for file in files]


def _by_kind(data):
    """A header of 7 bytes, and then LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    found, at, pieces = {}, 7, b""
    while at + 7 <= len(data):
        size, place = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if place in (1, 4):  # a whole record, or its last piece
            record, pieces = Record.FromString(pieces), b""
            kind = record.WhichOneof("record_type")
            found.setdefault(kind, []).append(getattr(record, kind))
        at += -at % BLOCK if -at % BLOCK < 7 else 0
    return found
