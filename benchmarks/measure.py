"""Interleaved timing, peak memory, and tables."""

import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Contender:
    run: Callable[[], object]
    after: Callable[[], object] = lambda: None  # not timed
    seconds: list[float] = field(default_factory=list)
    megabytes: list[int] = field(default_factory=list)

    def median(self):
        return statistics.median(self.seconds)


def _megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def race(contenders, rounds):
    """Each round runs every contender once, starting with another. The first only warms up."""
    order = list(contenders.values())
    for index in range(rounds + 1):
        for contender in order[index % len(order) :] + order[: index % len(order)]:
            os.sync()  # so that nobody pays for another's unflushed pages
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # nor finds memory that another has left mapped
            Path("/proc/self/clear_refs").write_text("5")
            before, start = _megabytes("VmRSS"), time.perf_counter()
            result = contender.run()
            seconds, peak = time.perf_counter() - start, _megabytes("VmHWM") - before
            del result
            contender.after()
            if index:
                contender.seconds.append(seconds)
                contender.megabytes.append(max(peak, 0))
    return contenders


def ratios(ours, peer):
    return [a / b for a, b in zip(ours.seconds, peer.seconds, strict=True)]


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def report(title, contenders):
    ours = contenders["safeckpt"]
    rows = [
        [
            name,
            spread(each.seconds),
            "" if each is ours else spread(ratios(ours, each)),
            max(each.megabytes),
        ]
        for name, each in contenders.items()
    ]
    table(title, ["", "seconds", "safeckpt over it", "peak extra MiB"], rows)
    return contenders
