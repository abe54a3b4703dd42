"""The part of a script's output that says why it ended."""

import re
from pathlib import Path

_LINES, _BYTES, _RANKS = 24, 1 << 18, 3
_RANK = re.compile(r"\[rank\d+\]:")  # torch puts this before each line of a traceback


def tail(output: Path) -> str:
    with open(output, "rb") as file:
        file.seek(max(0, output.stat().st_size - _BYTES))
        lines = file.read().decode(errors="replace").rstrip().split("\n")
    # Of a line that a progress bar has redrawn, the last state.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
    # torchrun's report of a failed rank is long, and comes after the rank's own error.
    end = next((at for at, line in enumerate(lines) if "failed (exitcode" in line), len(lines))
    lines = lines[: end + 1]
    # The rank that failed first has the cause. The others then fail for want of it.
    by_rank: dict[str, list[str]] = {}
    for line in lines:
        if (rank := _RANK.match(line)) and (rank[0] in by_rank or "Traceback" in line):
            by_rank.setdefault(rank[0], []).append(line)
    parts = list(by_rank.values())[:_RANKS] or [lines]
    return "\n".join(line for part in parts for line in part[-(_LINES // len(parts)) :])
