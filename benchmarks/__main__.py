"""Runs the benchmarks, on Linux: ``make bench``, or ``make bench ARGS="tmpfs small"``."""

import argparse
import os
import shutil
import statistics
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks import chart, lists, races, workloads
from benchmarks.measure import ratios, report, spread, table
from tests import servers

TMPFS = "/dev/shm"
CHART = Path(__file__).parent.parent / "docs" / "speed.svg"
PEERS = ("torch.save", "torch.load")
targets = []


def target(what, values, limit):
    verdict = "met" if statistics.median(values) <= limit else "**missed**"
    targets.append([what, limit, spread(values), verdict])


def against(what, contenders, peer, limit):
    target(f"{what}, over {peer}", ratios(contenders["safeckpt"], contenders[peer]), limit)


def scratch(parent):
    directory = tempfile.TemporaryDirectory(dir=parent, prefix="bench-")
    held.append(directory)
    return Path(directory.name)


held = []


def tmpfs(options):
    big, rounds = workloads.gpt2(), options.rounds
    saves = report("GPT-2, tmpfs: save", races.save(big, scratch(TMPFS), rounds))
    loads = report("GPT-2, tmpfs: restore", races.restore(big, scratch(TMPFS), rounds))
    stalls = report("GPT-2, tmpfs: stall", races.stall(big, scratch(TMPFS), rounds))
    against("durable save, tmpfs", saves, "torch.save", 0.6)
    against("durable save, tmpfs", saves, "DCP", 1)
    against("verified restore, tmpfs", loads, "torch.load", 0.7)
    against("durable save, tmpfs", saves, "torch_checkpointing", 0.6)
    against("verified restore, tmpfs", loads, "torch_checkpointing", 0.3)
    limited = ratios(loads.pop("a limit of a tenth"), loads.pop("no limit"))
    target("a restore under a limit of a tenth, over one that holds all", limited, 1.5)
    against("stall of a background save", stalls, "dcp.async_save", 0.5)
    against("stall of a background save", stalls, "plain copy", 1.2)
    target("extra MiB in a blocking save", [max(saves["safeckpt"].megabytes)], 256)
    size = sum(tensor.nbytes for tensor in big.flat().values()) / 2**20
    target("extra memory in a restore, in copies", [max(loads["safeckpt"].megabytes) / size], 1)
    chart.draw({"Save": saves, "Restore": loads, "Stall of a background save": stalls}, CHART)
    for what, found, race in (("save", saves, races.save), ("restore", loads, races.restore)):
        less = report(f"A tenth, tmpfs: {what}", race(workloads.tenth(), scratch(TMPFS), rounds))
        target(f"ten times the bytes, {what}", ratios(found["safeckpt"], less["safeckpt"]), 12)


def disk(options):
    big, rounds = workloads.gpt2(), options.rounds
    saves = report("GPT-2, disk: save", races.save(big, scratch(options.disk), rounds))
    loads = report("GPT-2, disk: restore", races.restore(big, scratch(options.disk), rounds))
    against("durable save, disk", saves, "write and fsync", 1.15)
    against("verified restore, disk with a warm cache", loads, "torch.load", 0.7)
    report(
        "GPT-2, disk, cold cache: restore", races.restore(big, scratch(options.disk), rounds, True)
    )


def small(options):
    many, few, rounds = workloads.small_tensors(), workloads.small_tensors(1000), options.rounds
    files = races.one_file(many, scratch(TMPFS), rounds)
    for what, peer, race, file in (
        ("save", "torch.save", races.save, files[0]),
        ("restore", "torch.load", races.restore, files[1]),
    ):
        found = report(f"10,000 tensors, tmpfs: {what}", race(many, scratch(TMPFS), rounds))
        against(f"10,000 tensors, manager's {what}", found, peer, 0.8)
        report(f"10,000 tensors, tmpfs: one file beside {peer}", file)
        against("10,000 tensors, one file", file, peer, 0.8)
        less = race(few, scratch(TMPFS), rounds)
        target(f"ten times the tensors, {what}", ratios(found["safeckpt"], less["safeckpt"]), 12)


def long_lists(options):
    found = {}
    for title, make, count in (
        ("100,000 transitions", lists.transitions, 100_000),
        ("a million transitions", lists.transitions, 1_000_000),
        ("a million floats", lists.floats, 1_000_000),
        ("10 million floats", lists.floats, 10_000_000),
    ):
        found[title] = lists.save_and_restore(make(count), scratch(TMPFS), options.rounds)
        for what, peer, each in zip(("save", "restore"), PEERS, found[title], strict=True):
            report(f"{title}, tmpfs: {what}", each)
            if title != "a million floats":
                against(f"{title}, {what}", each, peer, 1)
                ours, theirs = (max(each[name].megabytes) for name in ("safeckpt", peer))
                target(f"{title}, extra memory of a {what} over {peer}'s", [ours / theirs], 1.5)
    for less, more in (list(found)[:2], list(found)[2:]):
        for what, small, large in zip(("save", "restore"), found[less], found[more], strict=True):
            target(f"{more} over a tenth, {what}", ratios(large["safeckpt"], small["safeckpt"]), 12)


def minio(options):
    def empty_trash():  # MinIO would only after minutes, with 20 GB in it
        for each in home.glob("*/data/.minio.sys/tmp/.trash/*"):
            shutil.rmtree(each, ignore_errors=True)

    with servers.minio(home := scratch(TMPFS)) as server:
        saves, loads = races.object_store(workloads.gpt2(), server, options.rounds, empty_trash)
    against("save on MinIO", report("GPT-2, MinIO: save", saves), "torch.save", 0.7)
    against("restore on MinIO", report("GPT-2, MinIO: restore", loads), "torch.load", 0.7)


def incremental(options):
    times, shares = races.incremental(workloads.frozen(), scratch(options.disk), options.rounds)
    report("Frozen GPT-2 with 1% trainable, disk: save", times)
    target("percent of the bytes written by an incremental save", [100 * s for s in shares], 2)


def step(options):
    times = report("A million calls of step()", races.step(scratch(TMPFS), options.rounds))
    against("step() with nothing due", times, "an empty method", 10)


def main():
    parts = {
        part.__name__: part for part in (tmpfs, disk, small, long_lists, minio, incremental, step)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--disk", default=".", help="a directory on the disk to measure")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    warnings.filterwarnings("ignore", module="torch.distributed")
    print(f"torch {torch.__version__} on {workloads.DEVICE}, {os.cpu_count()} cores")
    for name in options.parts or parts:
        try:
            parts[name](options)
        finally:
            while held:
                held.pop().cleanup()
    table("Targets", ["what", "at most", "measured", ""], targets)


if __name__ == "__main__":
    main()
