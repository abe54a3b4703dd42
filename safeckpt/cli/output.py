"""What the commands print. Text from a checkpoint never reaches a terminal as control codes."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any, TextIO

from safeckpt.errors import CorruptCheckpointError

GOOD, FINDING, FAILED = 0, 1, 2


def status_of(errors: Iterable[Exception]) -> int:
    """Corruption is a finding. Any other error means that the answer is not known."""
    statuses = (FINDING if isinstance(e, CorruptCheckpointError) else FAILED for e in errors)
    return max(statuses, default=GOOD)


def printable(text: str) -> str:
    """One line that shows as it is: control and formatting characters become escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str = "", file: TextIO | None = None) -> None:
    """Print text, keeping only its line breaks live."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    text = "\n".join(map(printable, text.split("\n")))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def complain(text: str) -> None:
    say(f"safeckpt: {text}", sys.stderr)


def table(rows: Iterable[Sequence[object]], right: Sequence[int] = (), indent: str = "") -> str:
    """Rows in aligned columns, less the empty columns. ``right`` lists those that align right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(width) if at in right else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        )
        for row in cells
    )
    return "\n".join(indent + line.rstrip() for line in lines)


def brief(value: object, most: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say_json(value: Any) -> None:
    say(json.dumps(_strict(value), indent=2, allow_nan=False))


def _strict(value: Any) -> Any:
    """What JSON has no form for, NaN and the infinities included, becomes a string."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_strict, value))
    return value.isoformat() if isinstance(value, date) else str(value)
