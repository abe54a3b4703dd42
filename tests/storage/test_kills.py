"""Real SIGKILLs at random moments, with nothing but the last checkpoint kept."""

import json
import signal
import subprocess
import sys

from tests.storage.contents import MIB, SMALL_PART
from tests.storage.jobs import Job, litter, steps
from tests.storage.places import S3, on


@on("disk", S3[-1])
def test_kills_lose_no_acknowledged_checkpoint_and_leave_no_growing_litter(place):
    kills, table_bytes = (20, SMALL_PART + MIB) if place.server else (100, MIB)
    arguments = json.dumps([place.url(), place.options, kills, table_bytes])
    command = [sys.executable, "-m", "tests.storage.killer", arguments]
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(reports) == kills

    since_a_save = 0
    for report in reports:
        assert report["status"] == -signal.SIGKILL, done.stderr
        assert report["restored"] >= report["acknowledged"]
        # A whole save clears everything up, and each kill adds one directory at most.
        since_a_save = 1 if report["saves"] else since_a_save + 1
        assert report["directories"] <= 1 + since_a_save
    assert sum(report["directories"] > 1 for report in reports) >= kills // 10  # they hit saves

    job = Job.at(place, keep_last=1, table_bytes=table_bytes)
    last = job.save(job.restore() + 1).step
    assert (steps(place), litter(place)) == ([last], [])
