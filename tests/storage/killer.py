"""Kills jobs that save in a loop, and prints what each kill left. They are forks, to start fast."""

import json
import os
import random
import signal
import sys
import time
import traceback
import warnings

import safeckpt
from safeckpt.storage import resolve
from safeckpt.storage.cloud import objects
from tests.storage.contents import SMALL_PART
from tests.storage.jobs import Job


def victim(job, pipe):
    step = job.restore()
    while True:
        step = job.save(step + 1).step
        os.write(pipe, b"%d\n" % step)


def main(root, options, kills, table_bytes):
    warnings.simplefilter("error", safeckpt.CheckpointWarning)
    objects.PART_SIZE = SMALL_PART
    chance, (store, path) = random.Random(0), resolve(root, options)

    def new_job():
        return Job(root, options, keep_last=1, table_bytes=table_bytes)

    first = new_job()
    first.save(1)
    start = time.monotonic()
    acknowledged = first.save(2).step
    save_time = time.monotonic() - start
    first.close()
    for _ in range(kills):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                victim(new_job(), writing)
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(writing)
        with open(reading) as pipe:
            # Most die in their stride, and some while they restore or clear up after the last.
            lines = [pipe.readline()] if chance.random() < 0.75 else []
            time.sleep(chance.uniform(0, 2 * save_time))
            os.kill(pid, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            saved = [int(line) for line in [*lines, *pipe] if line]
        acknowledged = max([acknowledged, *saved])
        report = {"status": status, "saves": len(saved), "acknowledged": acknowledged}
        report["restored"] = first.restore()
        report["directories"] = sum(name.startswith("step-") for name in store.names(path))
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
