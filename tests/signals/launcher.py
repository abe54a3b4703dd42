"""Starts jobs in sessions of their own, and steers them through files.

Importing torch takes seconds, so one server does it and forks each job. A job still ends through
the interpreter's own exit.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PATIENCE = 120


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.02)
    return result


def say(event, value=None):
    """In a job: tell the test something."""
    with open("events", "a") as events:
        events.write(json.dumps([event, value]) + "\n")


def pause(event, value=None):
    """In a job: tell the test something, and wait for it to let the job go on."""
    say(event, value)
    until(Path(f"after-{event}").exists, f"the test to release {event}")


def heard(directory, event):
    """The values that the job in ``directory`` has given with ``event`` so far."""
    events = directory / "events"
    lines = events.read_text().split("\n")[:-1] if events.exists() else []
    return [value for name, value in map(json.loads, lines) if name == event]


def living(session):
    """The processes of a session, without zombies, which nobody may reap in a container."""
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, _, _, owner, *_ = stat.read_text().rpartition(")")[2].split()
            if int(owner) == session and state not in "ZX":
                found.add(int(stat.parent.name))
    return found


def kill_session(session):
    for pid in living(session):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Job:
    def __init__(self, directory):
        self.directory = directory
        self.pid = int(until(lambda: self._read("pid"), "the job to start"))

    def _read(self, name):
        path = self.directory / name
        return path.read_text() if path.exists() else ""

    @property
    def output(self):
        return self._read("output")

    @property
    def has_ended(self):
        return bool(self._read("status"))

    def said(self, event):
        return heard(self.directory, event)

    def wait_for(self, event):
        until(lambda: self.said(event) or self.has_ended, event)
        assert self.said(event), f"the job ended before {event}:\n{self.output}"
        return self.said(event)[0]

    def release(self, event):
        (self.directory / f"after-{event}").touch()

    def signal_at(self, event, *signals):
        """Signal the whole group while the job is paused, then let it go on."""
        value = self.wait_for(event)
        for number in signals:
            os.killpg(self.pid, number)
        self.release(event)
        return value

    def finish(self):
        """The exit status, once no process of the job is left."""
        status = int(until(lambda: self._read("status"), "the job to end"))
        until(lambda: not living(self.pid), "the job's children to end")
        return status


class Launcher:
    def __init__(self):
        self.server = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE)

    def start(self, directory, function, options):
        directory.mkdir()
        request = [str(directory), function.__module__, function.__name__, options]
        self.server.stdin.write(json.dumps(request).encode() + b"\n")
        self.server.stdin.flush()
        return Job(directory)

    def close(self):
        self.server.kill()  # a forked loader worker may still hold the pipe open
        self.server.stdin.close()
        self.server.wait(PATIENCE)


def serve():
    importlib.import_module("tests.signals.jobs").warm_up()
    for line in sys.stdin:
        directory, module, function, options = json.loads(line)
        if pid := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            Path(directory, "status").write_text(str(status))
            continue
        os.setsid()
        os.chdir(directory)
        with open("output", "a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        # A test run under nohup or in the background inherits these as ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        Path("pid").write_text(str(os.getpid()))
        getattr(importlib.import_module(module), function)(**options)
        return


if __name__ == "__main__":
    serve()
