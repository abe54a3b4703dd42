"""A mirror on MinIO behind a slow link: ``python -m benchmarks.mirror``.

With ``--outage MINUTES`` the link is cut instead, for that long, under two runs that train.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import safeckpt
from benchmarks import workloads
from benchmarks.link import link_to
from benchmarks.measure import Contender, race, report
from benchmarks.races import manager
from tests import servers

TMPFS, RATE = "/dev/shm", 100e6


def speed(server, home, rounds):
    workload = workloads.gpt2()
    with link_to(server, RATE) as (far, _):
        options = {"keep_last": 1, "storage_options": far.options}
        mirrored = manager(workload, home / "mirrored", mirror=far.url("mirror"), **options)
        local = manager(workload, home / "local", keep_last=1)
        direct = manager(workload, far.url("direct"), **options)
        uploads = []

        def upload():
            started = time.perf_counter()
            mirrored.wait()
            uploads.append(time.perf_counter() - started)

        stalls = {"safeckpt": Contender(mirrored.save, upload), "no mirror": Contender(local.save)}
        report("GPT-2: the stall of a save with a mirror", race(stalls, rounds))
        whole = {
            "safeckpt": Contender(lambda: (mirrored.save(), upload())),
            "a direct save": Contender(direct.save),
        }
        race(whole, rounds)["safeckpt"].seconds = uploads[-rounds:]
        report(f"GPT-2: the upload, at {RATE / 1e6:.0f} MB/s", whole)
        mirrored.close()


def outage(server, home, minutes):
    def train(root, **options):
        count = torch.zeros(1)
        with safeckpt.CheckpointManager(
            root,
            objects={"count": count},
            save_every="5s",
            keep_last=2,
            signals=None,
            storage_options=far.options,
            **options,
        ) as ckpt:
            ckpt.restore()
            stalled = 0.0
            while time.monotonic() < end:
                time.sleep(0.1)
                count += 1
                before = time.monotonic()
                ckpt.step()
                stalled += time.monotonic() - before
        last = safeckpt.open_checkpoint(options.get("mirror", root), storage_options=far.options)
        assert last.step == last.load("count").item() == ckpt.global_step
        return f"step {last.step} is stored, and step() took {stalled:.0f} s in all"

    with link_to(server) as (far, cut), ThreadPoolExecutor() as threads:
        end = time.monotonic() + 60 * minutes + 40
        runs = {
            "mirror": threads.submit(train, home / "run", mirror=far.url("mirror")),
            "tolerate_outage": threads.submit(
                train, far.url("root"), tolerate_outage=f"{2 * minutes}min"
            ),
        }
        time.sleep(20)
        cut.set()
        time.sleep(60 * minutes)
        cut.clear()
        for name, run in runs.items():
            print(f"{name}: {run.result()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--outage", type=float, metavar="MINUTES")
    options = parser.parse_args()
    with servers.minio(TMPFS) as server, tempfile.TemporaryDirectory(dir=TMPFS) as home:
        if options.outage:
            outage(server, Path(home), options.outage)
        else:
            speed(server, Path(home), options.rounds)


if __name__ == "__main__":
    main()
